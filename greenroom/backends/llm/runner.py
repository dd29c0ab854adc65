"""Transformers' own model code, run on packed tokens with our attention plugged in."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from greenroom.backends.hf.checkpoint import Checkpoint, load_model
from greenroom.backends.hf.layers.replace import ATTENTION, tune_for_cpu
from greenroom.backends.llm.handover import PayloadLayout, identify
from greenroom.backends.llm.paging import KVMemory, PagedStep
from greenroom.backends.llm.tensors import StepTensors
from greenroom_actors.schedulers.generation.buffers import (
    CrossBuffers,
    StepBuffers,
)
from greenroom_actors.schedulers.generation.handover.payload import KVPayload
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.speculation.verification import Moves

_PLUG = "greenroom"
_ATTENTION_INTERFACE: Any = transformers.AttentionInterface()  # type: ignore[no-untyped-call]


def _attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    *,
    paged: PagedStep | None = None,
    **options: Any,
) -> Any:
    if paged is None:  # An encoder that shares its decoder's config.
        return _ATTENTION_INTERFACE["sdpa"](module, queries, keys, values, mask, **options)
    attend = paged.attend if module.is_causal else paged.attend_source
    queries, keys, values = (part[0].transpose(0, 1) for part in (queries, keys, values))
    return attend(module.layer_idx, queries, keys, values, options["scaling"])[None], None


_ATTENTION_INTERFACE.register(_PLUG, _attend)


class Network:
    """The weights and the cache of one instance."""

    identity: dict[str, str]  # Found while it loads.

    def __init__(self, checkpoint: Checkpoint, limits: Limits, device: str, backend: str) -> None:
        self.attention = ATTENTION[backend]
        self._family = family = checkpoint.family
        self._packing = PayloadLayout(checkpoint.kv_heads, checkpoint.head_size, checkpoint.dtype)
        self._model = model = self._load(checkpoint).eval().requires_grad_(False).to(device)
        decoder = model.get_decoder()
        decoder.set_attn_implementation(_PLUG)
        self._bias = family.distance_bias and family.distance_bias(decoder, limits.max_seq_len)
        # Some decoders reject an encoder's output with no rows, so each step passes one more.
        self._spare_row = torch.zeros(
            1, 1, model.config.hidden_size, dtype=checkpoint.dtype, device=device
        )
        if device == "cpu":
            self._tune(model, backend)
        self._memory = self._allocate(checkpoint, limits, device)
        self._states: list[Tensor] = []
        self._watched: list[int] = []  # For each layer that was named, its place in `_states`.
        self._every_token = False
        # The hooks hold this and not `self`, so that unloading frees the memory at once.
        self._current: dict[str, Tensor] = {}
        current = self._current
        model.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: inputs[0][:, current["logit_rows"]]
        )
        if family.position_module is not None:
            decoder.get_submodule(family.position_module).register_forward_pre_hook(
                lambda _, inputs, options: (inputs, {"position_ids": current["position_ids"]}),
                with_kwargs=True,
            )

    def logits(self, buffers: StepBuffers, tensors: StepTensors) -> Tensor:
        """Run a step, given its buffers on the host and on the device."""
        paged = PagedStep(self._memory, self.attention, buffers, tensors, self._bias)
        if self._every_token:
            paged.logit_rows = torch.arange(len(buffers.token_ids), device=paged.logit_rows.device)
        self._states.clear()
        inputs: dict[str, Any] = {"input_ids": tensors.token_ids[None]}
        if buffers.cross is not None:
            inputs = {
                "decoder_input_ids": inputs["input_ids"],
                **self._encode(buffers.cross, tensors),
            }
        if self._family.positions is not None:
            inputs[self._family.positions] = tensors.position_ids[None]
        self._current.update(logit_rows=tensors.logit_rows, position_ids=tensors.position_ids)
        try:
            logits: Tensor = self._model(**inputs, use_cache=False, paged=paged).logits
        finally:
            self._current.clear()
        return logits[0]

    def move(self, moves: Moves) -> None:
        """Copy keys and values between slots, before the next step."""
        self._memory.move(moves)

    def fill(self, payload: KVPayload) -> None:
        """Copy its slots' keys and values into the payload."""
        for into, layer in zip(self._packing.views(payload), self._memory.read(payload.slots)):
            into.copy_(layer)

    def unpack(self, payload: KVPayload) -> None:
        self._memory.write(payload.slots, self._packing.copies(payload))

    def watch(self, layers: Sequence[int], *, every_token: bool) -> None:
        """Keep hidden states. Without `every_token`, only the rows with logits are finished."""
        self._every_token = every_token
        states, decoder = self._states, self._model.get_decoder()
        stack = next(getattr(decoder, n) for n in ("layers", "h", "block") if hasattr(decoder, n))
        dtype = self._spare_row.dtype
        self._watched = [sorted(set(layers)).index(layer) for layer in layers]
        for layer in set(layers):  # A copy, since a layer may work in place.
            stack[layer].register_forward_pre_hook(
                lambda _, inputs: states.append(inputs[0][0].to(dtype, copy=True))
            )
        self._model.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: states.append(inputs[0][0]), prepend=True
        )

    def states(self) -> list[Tensor]:
        """Of the last step, if watched: what the head read, then what each named layer read."""
        return self._states and [self._states[-1], *(self._states[n] for n in self._watched)]

    def embed(self, token_ids: Tensor) -> Tensor:
        embeddings: Tensor = self._model.get_input_embeddings()(token_ids)
        return embeddings

    def head(self, states: Tensor) -> Tensor:
        logits: Tensor = self._model.get_output_embeddings().forward(states)  # Past the hooks.
        return logits

    def _load(self, checkpoint: Checkpoint) -> Any:
        model = load_model(checkpoint.family.loader, checkpoint.source, checkpoint.dtype)
        self.identity = identify(checkpoint, model)
        return model

    def _tune(self, model: Any, backend: str) -> None:
        tune_for_cpu(model, self._family, backend)

    def _allocate(self, checkpoint: Checkpoint, limits: Limits, device: str) -> KVMemory:
        return KVMemory(limits, checkpoint.kv_heads, checkpoint.head_size, checkpoint.dtype, device)

    def _encode(self, cross: CrossBuffers, tensors: StepTensors) -> dict[str, Any]:
        """Only requests that have just joined are encoded: the others' keys are in the cache."""
        states = []
        for given in tensors.sources:
            source = given[None]
            source = source.to(self._spare_row.dtype) if self._family.audio else source
            states.append(self._model.get_encoder()(source)[0])
        inputs: dict[str, Any] = {"encoder_outputs": (torch.cat([*states, self._spare_row], 1),)}
        if self._family.skip_keyword is not None:
            inputs[self._family.skip_keyword] = cross.skip
        return inputs
