"""A language model whose first rank is the instance's own thread.

Scheduling, sampling and drafting happen there alone. The others follow its calls to the runner.
"""

import dataclasses
import os

import torch

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.hf.families import FAMILIES
from greenroom.backends.llm.adapters import refuse_for_ranks
from greenroom.backends.llm.model import LanguageModel
from greenroom.backends.llm.parallel.driver import DriverRunner, RankDriver
from greenroom.backends.llm.parallel.layout import ParallelLayout
from greenroom.backends.llm.parallel.runner import ParallelState
from greenroom.backends.llm.parallel.worker import RankConfig
from greenroom.backends.llm.runner import ModelRunner
from greenroom_actors.core.errors import ConfigError, InstanceLost
from greenroom_actors.core.model import InstanceInfo
from greenroom_actors.instance.model_copy import MultiRankModel
from greenroom_actors.schedulers.generation.adapters import AdapterReader
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation
from greenroom_runtime.threads import usable_cores

DEFAULT_WAIT_SECONDS = 120.0
"""How long one rank waits for another within a step, unless there is an `execution_timeout`."""


def plan_layout(checkpoint: Checkpoint, tensor: int, pipeline: int, device: str) -> ParallelLayout:
    """Raises ConfigError."""
    config = checkpoint.config
    if checkpoint.family.sharding is None:
        known = sorted(name for name, family in FAMILIES.items() if family.sharding)
        cause = "has an encoder" if config.is_encoder_decoder else "has layers of an unknown form"
        raise ConfigError(
            f"{checkpoint.source!r} is a {config.model_type} model, which {cause}, so it cannot be "
            f"split. tensor_parallel and pipeline_parallel are for {', '.join(known)}."
        )
    if checkpoint.gguf:
        raise ConfigError(
            "A GGUF file cannot be split across ranks. Use its Hugging Face checkpoint, which "
            "quantize also applies to."
        )
    if os.name != "posix" or not torch.distributed.is_available():
        raise ConfigError("Splitting a model needs Linux or macOS, and torch.distributed.")
    layout = ParallelLayout(
        tensor=tensor,
        pipeline=pipeline,
        layer_count=len(checkpoint.spec.windows),
        head_count=config.num_attention_heads,
        kv_head_count=checkpoint.kv_heads,
        vocab_size=checkpoint.spec.vocab_size,
    )
    if device != "cpu" and _gpu(device) + layout.size > (found := torch.cuda.device_count()):
        raise ConfigError(
            f"{layout.size} ranks need a GPU each, from {device} on, and PyTorch finds {found}. "
            "Lower tensor_parallel or pipeline_parallel."
        )
    return layout


class ParallelLanguageModel(LanguageModel, MultiRankModel):
    def __init__(
        self,
        checkpoint: Checkpoint,
        limits: Limits,
        backend: str,
        threads: int | None,
        speculative: Speculation | None,
        layout: ParallelLayout,
    ) -> None:
        threads = threads or max(min(torch.get_num_threads(), usable_cores() // layout.size), 1)
        super().__init__(checkpoint, limits, backend, threads, speculative)
        self._layout = layout
        self._driver: RankDriver | None = None
        self._killed = False

    def adapter_reader(self, device: str) -> AdapterReader:
        return refuse_for_ranks

    def load(self, instance: InstanceInfo) -> None:
        try:
            super().load(instance)
        except BaseException:
            self.unload()
            raise

    def unload(self) -> None:
        if self._driver is not None:
            self._driver.stop()
        super().unload()

    def loss(self) -> InstanceLost:
        assert self._driver is not None
        return InstanceLost(self._driver.explain(ConnectionError()))

    def kill(self) -> None:
        self._killed = True
        if self._driver is not None:
            self._driver.processes.kill()

    def _make_runner(self, instance: InstanceInfo) -> ModelRunner:
        layout, device = self._layout, instance.device
        self._driver = driver = RankDriver(ParallelState.of(layout, 0, device), self.on_exit)
        if self._killed:
            self.kill()
        # The others never see text, and a tokenizer is slow to load.
        checkpoint = dataclasses.replace(self._checkpoint, tokenizer=None)  # type: ignore[arg-type]
        devices = [
            f"cuda:{_gpu(device) + n}" if device != "cpu" else device for n in range(layout.size)
        ]
        driver.start(
            [
                RankConfig(
                    checkpoint, self._limits, self._backend, self._threads, layout, rank, own
                )
                for rank, own in enumerate(devices)
                if rank
            ]
        )
        runner = DriverRunner(self._checkpoint, self._limits, device, self._backend, driver)
        driver.meet()
        driver.limit_waits(instance.config.execution_timeout or DEFAULT_WAIT_SECONDS)
        return runner


def _gpu(device: str) -> int:
    return int(device.partition(":")[2])
