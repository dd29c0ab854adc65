"""One rank's part of a model. All ranks make the same calls, and the first gets the results."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from greenroom.backends.hf.checkpoint import Checkpoint, load_model
from greenroom.backends.hf.families import decoder_layers
from greenroom.backends.hf.layers.llama import FusedLlamaLayer
from greenroom.backends.hf.layers.replace import replace_layers
from greenroom.backends.llm.handover import identify
from greenroom.backends.llm.paging import KVMemory
from greenroom.backends.llm.parallel.communicator import Communicator
from greenroom.backends.llm.parallel.layout import ParallelLayout
from greenroom.backends.llm.parallel.pipeline import PipelineStage
from greenroom.backends.llm.parallel.sharding import shard
from greenroom.backends.llm.runner import ModelRunner
from greenroom.backends.llm.tensors import StepTensors
from greenroom_actors.schedulers.generation.handover.payload import PromptSlots
from greenroom_actors.schedulers.generation.limits import Limits


@dataclass(frozen=True)
class ParallelState:
    """A rank's way to the others. The model's hooks hold this, and not the runner."""

    layout: ParallelLayout
    world: Communicator
    stage: Communicator

    @classmethod
    def of(cls, layout: ParallelLayout, rank: int, device: str) -> "ParallelState":
        stage = Communicator(rank % layout.tensor, layout.tensor, device)
        return cls(layout, Communicator(rank, layout.size, device), stage)

    def connect(self, folder: str) -> None:
        self.world.connect(f"{folder}/world")
        self.stage.connect(f"{folder}/stage-{self.world.rank // self.layout.tensor}")

    def limit_waits(self, seconds: float) -> None:
        self.stage.limit_waits(seconds)
        self.world.limit_waits(seconds)

    def check(self) -> None:
        self.stage.check()
        self.world.check()

    def abort(self) -> None:
        self.stage.abort()
        self.world.abort()

    def close(self) -> None:
        self.stage.close()
        self.world.close()

    def embed(self, own_rows: nn.Module, token_ids: Tensor) -> Tensor:
        ids = self.layout.vocabulary(self.world.rank)
        known = token_ids.clamp(ids.start, ids.stop - 1)
        rows = own_rows(known - ids.start).masked_fill_((known != token_ids)[..., None], 0)
        return self.world.all_reduce(rows.contiguous())

    def join_logits(self, own: Tensor) -> Tensor:
        widths = [len(self.layout.vocabulary(rank)) for rank in range(self.layout.size)]
        return self.world.gather(own, widths, -1)


class _VocabParallelEmbedding(nn.Module):
    def __init__(self, own_rows: nn.Module, parallel: ParallelState) -> None:
        super().__init__()
        self.own_rows = own_rows
        self._parallel = parallel

    def forward(self, token_ids: Tensor) -> Tensor:
        return self._parallel.embed(self.own_rows, token_ids)


class RankKVMemory(KVMemory):
    """The layers and heads of the cache that one rank holds."""

    def __init__(
        self, checkpoint: Checkpoint, limits: Limits, device: str, parallel: ParallelState
    ) -> None:
        self._world, self._layout = world, layout = parallel.world, parallel.layout
        held = {n: len(layout.heads(world.rank, n).keys) for n in layout.layers(world.rank)}
        super().__init__(
            limits, checkpoint.kv_heads, checkpoint.head_size, checkpoint.dtype, device, held
        )

    def send_slots(self, slots: PromptSlots) -> None:
        """A worker's side of `fill`."""
        for layer in self._read(slots):
            self._world.send(layer, 0)

    def receive_slots(self, slots: PromptSlots) -> None:
        """A worker's side of `unpack`."""
        rank = self._world.rank
        layers = (self._receive_layer(slots, rank, n, 0) for n in self._layout.layers(rank))
        self._write(slots, layers)

    def _receive_layer(self, slots: PromptSlots, holder: int, layer: int, sender: int) -> Tensor:
        heads = len(self._layout.heads(holder, layer).keys)
        shape = 2, heads, len(slots.layers[layer]), self._payload.head_size
        into = torch.empty(shape, dtype=self._payload.dtype, device=self.device)
        return self._world.receive(into, sender)


class RankRunner(ModelRunner):
    """It loads alone. `parallel` must be connected before anything else is called."""

    def __init__(
        self, checkpoint: Checkpoint, kv_cache: RankKVMemory, backend: str, parallel: ParallelState
    ) -> None:
        model, identity = _load_shard(checkpoint, kv_cache.device, backend, parallel)
        super().__init__(checkpoint, model, kv_cache, backend, identity)
        self._parallel = parallel
        self._layout, self._rank = parallel.layout, parallel.world.rank
        self._own_layers = self._layout.layers(self._rank)
        self._tapped: Sequence[int] = ()
        self._taps: dict[int, list[Tensor]] = {}  # For each micro-batch, what a layer read.
        plan = checkpoint.family.sharding
        assert plan is not None
        stack_name, self._stack = decoder_layers(model)
        model.set_input_embeddings(_VocabParallelEmbedding(model.get_input_embeddings(), parallel))
        fused = isinstance(self._stack[0], FusedLlamaLayer)
        if self._layout.tensor > 1 and not fused:
            for layer in self._stack:
                for name in plan.attention_out, plan.mlp_out:
                    layer.get_submodule(name).register_forward_hook(
                        lambda _, inputs, part: parallel.stage.all_reduce(part.contiguous())
                    )
        if self._layout.pipeline > 1:
            work_in = torch.float32 if fused else checkpoint.dtype
            stage = PipelineStage(self._stack, self._layout, parallel.world, work_in)
            setattr(model.get_decoder(), stack_name, nn.ModuleList([stage]))

    def forward(self, step: StepTensors) -> Tensor:
        self._taps.clear()
        logits = self._parallel.join_logits(super().forward(step))
        self._collect_taps(len(step.token_ids))
        return logits

    def head(self, states: Tensor) -> Tensor:
        return self._parallel.join_logits(super().head(states))

    def watch(self, layers: Sequence[int], *, every_token: bool) -> None:
        super().watch((), every_token=every_token)
        self._tapped, taps, dtype = layers, self._taps, self._spare_row.dtype

        def tap(layer: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            taps.setdefault(layer, []).append(inputs[0][0].to(dtype, copy=True))

        for layer in set(layers).intersection(self._own_layers):
            self._stack[layer - self._own_layers.start].register_forward_pre_hook(
                partial(tap, layer)
            )

    def states(self) -> list[Tensor]:
        return [*super().states(), *(torch.cat(self._taps[layer]) for layer in self._tapped)]

    def _collect_taps(self, tokens: int) -> None:
        for layer in sorted(set(self._tapped)):
            if not (holder := self._layout.holders(layer)[0]):
                continue
            if self._rank == holder:
                self._parallel.world.send(torch.cat(self._taps[layer]), 0)
            elif self._rank == 0:
                into = self._spare_row.new_empty(tokens, self._spare_row.shape[-1])
                self._taps[layer] = [self._parallel.world.receive(into, holder)]


def _load_shard(
    checkpoint: Checkpoint, device: str, backend: str, parallel: ParallelState
) -> tuple[Any, dict[str, str]]:
    """The rank's part of the model, and the identity of the whole."""
    layout, rank, stage = parallel.layout, parallel.world.rank, parallel.stage
    # In the files' own dtype the weights are mapped, not read, so no rank ever holds them all.
    config = deepcopy(checkpoint.config)
    config.dtype = None
    dtype = checkpoint.dtype if checkpoint.adapted else "auto"  # Merging rounds to it.
    model = load_model(checkpoint.family.loader, checkpoint.source, dtype, config=config)
    identity = identify(checkpoint, model)
    shard(model, checkpoint, layout, rank)
    model.to(device)
    if device == "cpu":
        group, last = stage if stage.size > 1 else None, layout.layers(rank).stop
        replace_layers(
            model,
            checkpoint.family,
            backend,
            bits=checkpoint.bits,
            group=group,
            last_stage=last == layout.layer_count,
        )
    return model, identity
