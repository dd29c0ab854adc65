"""One rank's part of a model. All ranks make the same calls, and the first gets the results."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from greenroom.backends.hf.checkpoint import Checkpoint, load_model
from greenroom.backends.hf.layers.replace import tune_for_cpu
from greenroom.backends.hf.native.llama import FusedLlamaLayer
from greenroom.backends.llm.handover import identify
from greenroom.backends.llm.paging import KVMemory
from greenroom.backends.llm.parallel.fused import SharedLlamaLayer
from greenroom.backends.llm.parallel.groups import Group
from greenroom.backends.llm.parallel.layout import Layout
from greenroom.backends.llm.parallel.sharding import ANATOMIES, cut
from greenroom.backends.llm.parallel.stage import Stage
from greenroom.backends.llm.runner import Network
from greenroom.backends.llm.tensors import StepTensors
from greenroom_actors.schedulers.generation.buffers import StepBuffers
from greenroom_actors.schedulers.generation.handover.payload import PromptSlots
from greenroom_actors.schedulers.generation.limits import Limits


@dataclass(frozen=True)
class Links:
    """A rank's way to the others. The model's hooks hold this, and not the network."""

    layout: Layout
    world: Group
    stage: Group

    @classmethod
    def of(cls, layout: Layout, rank: int, device: str) -> "Links":
        stage = Group(rank % layout.tensor, layout.tensor, device)
        return cls(layout, Group(rank, layout.size, device), stage)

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
        words = self.layout.words(self.world.rank)
        known = token_ids.clamp(words.start, words.stop - 1)
        rows = own_rows(known - words.start).masked_fill_((known != token_ids)[..., None], 0)
        return self.world.sum(rows.contiguous())

    def join_logits(self, own: Tensor) -> Tensor:
        widths = [len(self.layout.words(rank)) for rank in range(self.layout.size)]
        return self.world.gather(own, widths, -1)


class _SharedEmbedding(nn.Module):
    def __init__(self, own_rows: nn.Module, links: Links) -> None:
        super().__init__()
        self.own_rows = own_rows
        self._links = links

    def forward(self, token_ids: Tensor) -> Tensor:
        return self._links.embed(self.own_rows, token_ids)


class RankNetwork(Network):
    """It loads alone. `links` must be connected before anything else is called."""

    def __init__(
        self, checkpoint: Checkpoint, limits: Limits, device: str, backend: str, links: Links
    ) -> None:
        self._links = links
        self._layout, self._rank = links.layout, links.world.rank
        self._own_layers = self._layout.layers(self._rank)
        super().__init__(checkpoint, limits, device, backend)
        self._tapped: Sequence[int] = ()
        self._taps: dict[int, list[Tensor]] = {}  # For each micro-batch, what a layer read.
        model, anatomy = self._model, ANATOMIES[self._model.config.model_type]
        self._stack = getattr(model.get_decoder(), anatomy.layers)
        model.set_input_embeddings(_SharedEmbedding(model.get_input_embeddings(), links))
        fused = isinstance(self._stack[0], FusedLlamaLayer)
        if self._layout.tensor > 1 and not fused:
            for layer in self._stack:
                for name in anatomy.summed:
                    layer.get_submodule(name).register_forward_hook(
                        lambda _, inputs, part: links.stage.sum(part.contiguous())
                    )
        if self._layout.pipeline > 1:
            work_in = torch.float32 if fused else checkpoint.dtype
            stage = Stage(self._stack, self._layout, links.world, work_in)
            setattr(model.get_decoder(), anatomy.layers, nn.ModuleList([stage]))

    def logits(self, buffers: StepBuffers, tensors: StepTensors) -> Tensor:
        self._taps.clear()
        logits = self._links.join_logits(super().logits(buffers, tensors))
        self._collect_taps(len(buffers.token_ids))
        return logits

    def head(self, states: Tensor) -> Tensor:
        return self._links.join_logits(super().head(states))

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

    def send_slots(self, slots: PromptSlots) -> None:
        """A follower's side of `fill`."""
        for layer in self._memory.read(slots):
            self._links.world.send(layer, 0)

    def receive_slots(self, slots: PromptSlots) -> None:
        """A follower's side of `unpack`."""
        layers = (self._receive_layer(slots, self._rank, n, 0) for n in self._own_layers)
        self._memory.write(slots, layers)

    def _receive_layer(self, slots: PromptSlots, holder: int, layer: int, sender: int) -> Tensor:
        heads = len(self._layout.heads(holder, layer).keys)
        into = self._spare_row.new_empty(
            2, heads, len(slots.layers[layer]), self._packing.head_size
        )
        return self._links.world.receive(into, sender)

    def _collect_taps(self, tokens: int) -> None:
        for layer in sorted(set(self._tapped)):
            if not (holder := self._layout.holders(layer)[0]):
                continue
            if self._rank == holder:
                self._links.world.send(torch.cat(self._taps[layer]), 0)
            elif self._rank == 0:
                into = self._spare_row.new_empty(tokens, self._spare_row.shape[-1])
                self._taps[layer] = [self._links.world.receive(into, holder)]

    def _load(self, checkpoint: Checkpoint) -> Any:
        # In the files' own dtype the weights are mapped, not read, so no rank ever holds them all.
        config = deepcopy(checkpoint.config)
        config.dtype = None
        dtype = checkpoint.dtype if checkpoint.adapted else "auto"  # Merging rounds to it.
        model = load_model(checkpoint.family.loader, checkpoint.source, dtype, config=config)
        self.identity = identify(checkpoint, model)
        cut(model, self._layout, self._rank, checkpoint.dtype)
        return model

    def _tune(self, model: Any, backend: str) -> None:
        stage, ends = self._links.stage, self._own_layers.stop == self._layout.layer_count
        kind = partial(SharedLlamaLayer, stage=stage) if stage.size > 1 else FusedLlamaLayer
        tune_for_cpu(
            model, self._family, backend, lambda layer, last: kind(layer, last=last and ends)
        )

    def _allocate(self, checkpoint: Checkpoint, limits: Limits, device: str) -> KVMemory:
        heads = {n: len(self._layout.heads(self._rank, n).keys) for n in self._own_layers}
        return KVMemory(limits, heads, checkpoint.head_size, checkpoint.dtype, device)
