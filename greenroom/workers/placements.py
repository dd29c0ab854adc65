"""The public choices of where an instance runs. This module stays light to import."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from greenroom_actors.config.checks import Fields, is_seconds
from greenroom_actors.config.instances import Worker
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.instance.executors.base import WorkerExecutor, WorkerTerms
from greenroom_runtime.extras import require

MAX_BATCHES_IN_FLIGHT = 64


@dataclass(frozen=True)
class WorkerProcess(Worker):
    """Runs each instance in a child process, which is replaced if it crashes or hangs.

    For a model that holds the GIL, or cannot be trusted with this process. The model is pickled,
    and large tensors cross in shared memory. Needs the `process` extra; see docs/guide/workers.md.
    """

    def device_problem(self, device: str) -> str | None:
        return None

    def make_executor(self, terms: WorkerTerms) -> WorkerExecutor:
        if os.name != "posix":
            raise ConfigError("gr.WorkerProcess needs Linux or macOS. Use gr.RayActor, or threads.")
        require("cloudpickle", extra="process", needed_for="gr.WorkerProcess")
        from greenroom.workers.executor import RemoteExecutor
        from greenroom.workers.process import ProcessTransport

        return RemoteExecutor(terms, ProcessTransport(), depth=2)


@dataclass(frozen=True, kw_only=True)
class RayActor(Worker):
    """Runs each instance in an actor of the Ray cluster that this process has joined.

    `num_cpus`, `num_gpus` and `resources` are what Ray reserves for each; `num_gpus` is 1 by
    default for `device="cuda"`. Up to `batches_in_flight` are with an actor at once, to hide the
    network. An actor that Ray has not started within `start_timeout` seconds fails the load. Needs
    the `ray` extra; see docs/guide/workers.md.
    """

    num_cpus: float = 1
    num_gpus: float | None = None
    resources: Mapping[str, float] = field(default_factory=dict)
    batches_in_flight: int = 4
    start_timeout: float = 60

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.mapping("resources")
        fields.whole("batches_in_flight", 1)
        fields.positive("start_timeout")
        fields.seconds("start_timeout")
        if self.batches_in_flight > MAX_BATCHES_IN_FLIGHT:
            fields.refuse(
                f"batches_in_flight is {self.batches_in_flight}, and the limit is "
                f"{MAX_BATCHES_IN_FLIGHT}"
            )
        gpus = 0 if self.num_gpus is None else self.num_gpus
        for name, amount in (
            ("num_cpus", self.num_cpus),
            ("num_gpus", gpus),
            *self.resources.items(),
        ):
            if not isinstance(name, str) or not is_seconds(amount):
                fields.refuse(f"a resource needs a name and a number, not {name!r}: {amount!r}")
        if given := sorted({"CPU", "GPU"} & self.resources.keys()):
            fields.refuse(f"write num_{given[0].lower()}s=, not resources={{{given[0]!r}: ...}}")

    def device_problem(self, device: str) -> str | None:
        if device not in ("cpu", "cuda:0"):
            return f"Ray chooses the GPU, so device must be 'cpu' or 'cuda', not {device!r}"
        if device != "cpu" and self.num_gpus == 0:
            return "device is 'cuda', but its RayActor has num_gpus=0"
        return None

    def make_executor(self, terms: WorkerTerms) -> WorkerExecutor:
        require("cloudpickle", extra="ray", needed_for="gr.RayActor")
        from greenroom.workers.executor import RemoteExecutor
        from greenroom.workers.ray_actor import RayTransport

        gpus = int(terms.info.device != "cpu") if self.num_gpus is None else self.num_gpus
        needs = {"CPU": self.num_cpus, "GPU": gpus, **self.resources}
        return RemoteExecutor(
            terms, RayTransport(needs, self.start_timeout), self.batches_in_flight
        )
