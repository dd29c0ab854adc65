"""The model that a generation scheduler's instance runs. `execute` shows a whole step."""

from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from greenroom.backends.hf.attention.cuda import PAGED, checked_attention
from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.hf.fast_paths import USED, FastPaths
from greenroom.backends.hf.layers.stored import return_freed_memory
from greenroom.backends.llm.adapters import read_adapter
from greenroom.backends.llm.graphs import GRAPHS, DecodeGraphs
from greenroom.backends.llm.runner import ModelRunner, load_runner
from greenroom.backends.llm.sampler import sample_step
from greenroom.backends.llm.speculation.speculator import Modes, Speculator, describe_target
from greenroom.backends.llm.tensors import StepTensors
from greenroom_actors.core.errors import Error
from greenroom_actors.core.model import FastModel, InstanceInfo
from greenroom_actors.schedulers.generation.adapters import AdapterReader
from greenroom_actors.schedulers.generation.buffers import Buffer, StepBuffers
from greenroom_actors.schedulers.generation.collector import StepInput
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation
from greenroom_actors.schedulers.generation.step import StepOutput
from greenroom_kernels import AttentionShape
from greenroom_runtime.threads import usable_cores

if TYPE_CHECKING:
    from greenroom.backends.llm.upload import Uploader


class LanguageModel(FastModel):
    def __init__(
        self,
        checkpoint: Checkpoint,
        limits: Limits,
        backend: str,
        threads: int | None,
        speculative: Speculation | None = None,
    ) -> None:
        self.drafters = Modes(speculative, checkpoint)
        self.identity: dict[str, str] = {}  # Its copies share it, and fill it as they load.
        self.fast_paths: FastPaths = FastPaths(checkpoint.source)
        self._graphs: DecodeGraphs | None = None
        self._checkpoint = checkpoint
        self._limits = limits
        self._backend = backend
        self._threads = threads
        self._uploader: Uploader | None = None
        self._runner: ModelRunner | None = None
        self._speculator: Speculator | None = None

    def adapter_reader(self, device: str) -> AdapterReader:
        """It holds nothing of the model's, whose memory goes when it unloads."""
        return partial(read_adapter, self._checkpoint, device, self._backend)

    def load(self, instance: InstanceInfo) -> None:
        default = torch.get_num_threads()  # It knows nothing of a container's limit.
        if (threads := self._threads or min(default, usable_cores())) != default:
            torch.set_num_threads(threads)
        if instance.device != "cpu":
            from greenroom.backends.llm.upload import Uploader

            torch.cuda.set_device(instance.device)
            self._uploader = Uploader(torch.cuda.current_device())
        return_freed_memory()  # What reading the tokenizer left would add to the peak.
        self._runner = runner = self._make_runner(instance)
        self.identity.update(runner.identity)
        if self._limits.runs_ahead:
            self._take_fast_paths(runner, instance.device)
        target = describe_target(
            runner, self._checkpoint, self._limits, instance.device, self._backend
        )
        self._speculator = Speculator(self.drafters, runner, target)
        return_freed_memory()

    def execute(self, batch: Any) -> list[StepOutput | Error]:
        """One step: an output for each request that the policy scheduled."""
        step: StepInput = batch
        assert self._speculator is not None
        began = perf_counter()
        try:
            with torch.inference_mode():
                graphs = self._graphs
                if graphs is None or (logits := graphs.forward(step)) is None:
                    logits = self.forward(step, self.prepare(step.buffers))
                sampled = sample_step(step, logits)
                if graphs is not None:
                    graphs.run_ahead(step)
                if step.speculates:
                    self._speculator.propose(sampled, logits, perf_counter() - began)
                return [request.output() for request in sampled]
        except Exception:
            if self._uploader is not None:
                self._uploader.check_device()
            raise

    def prepare(self, buffers: StepBuffers) -> StepTensors:
        assert self._runner is not None
        return self._runner.prepare(buffers, None if self._uploader is None else self._upload)

    def forward(self, step: StepInput, tensors: StepTensors) -> Tensor:
        """Run the model, which writes the new keys and values. Gives logits for `logit_rows`."""
        runner = self._runner
        assert runner is not None
        for payload in step.arriving:
            runner.kv_cache.unpack(payload)
        logits = runner.forward(tensors)
        for payload in step.departing.values():
            runner.kv_cache.fill(payload)
        return logits

    def unload(self) -> None:
        self._runner = self._speculator = self._graphs = None
        return_freed_memory()
        if self._uploader is not None:
            self._uploader.close()
            torch.cuda.empty_cache()

    def _make_runner(self, instance: InstanceInfo) -> ModelRunner:
        return load_runner(self._checkpoint, self._limits, instance.device, self._backend)

    def _take_fast_paths(self, runner: ModelRunner, device: str) -> None:
        checkpoint, paths = self._checkpoint, self.fast_paths
        heads = getattr(checkpoint.config, "num_attention_heads", checkpoint.kv_heads)
        shape = AttentionShape(
            dtype=str(checkpoint.dtype).removeprefix("torch."),
            heads=heads,
            kv_heads=checkpoint.kv_heads,
            channels=checkpoint.head_size,
        )
        runner.attention = checked_attention(shape, device, paths)
        unsuited = None if paths[PAGED] == USED else f"they need {PAGED}"
        if checkpoint.spec.encoder or checkpoint.spec.glm_positions:
            unsuited = "they are only for plain decoders"
        graphs = DecodeGraphs(runner, paths)
        if paths.check(GRAPHS, partial(graphs.compare, checkpoint.dtype), unsuited):
            self._graphs = graphs

    def _upload(self, buffers: Mapping[str, Buffer]) -> dict[str, Tensor]:
        assert self._uploader is not None
        uploaded = self._uploader.upload(buffers)
        return {name: from_dlpack(tensor) for name, tensor in uploaded.items()}
