"""Runs a step: transformers' own model code, on packed tokens, with our attention plugged in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from greenroom.backends.hf.attention.interface import IMPLEMENTATION, forward_context
from greenroom.backends.hf.attention.probe import check_attention
from greenroom.backends.hf.checkpoint import Checkpoint, load_for_packing, load_model
from greenroom.backends.hf.families import decoder_layers
from greenroom.backends.hf.layers.llama import FusedLlamaDecoder
from greenroom.backends.hf.layers.low_rank import (
    AdapterTarget,
    StepAdapters,
    adapter_targets,
    hook_targets,
)
from greenroom.backends.hf.layers.replace import ATTENTION, replace_layers
from greenroom.backends.hf.rope import rotate_by_token
from greenroom.backends.llm.handover import identify
from greenroom.backends.llm.paging import KVMemory, PagedContext
from greenroom.backends.llm.tensors import StepTensors, Upload, copy_to, step_tensors
from greenroom_actors.schedulers.generation.buffers import AdapterBuffers, StepBuffers
from greenroom_actors.schedulers.generation.limits import Limits


class ModelRunner:
    """Takes a step from its buffers to its logits: `prepare`, then `forward`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        kv_cache: KVMemory,
        backend: str,
        identity: dict[str, str],
        fused: FusedLlamaDecoder | None = None,
        targets: Sequence[AdapterTarget] = (),
    ) -> None:
        self.kv_cache = kv_cache
        self.identity = identity
        self._model = model
        self._fused = fused
        self._targets, self._hooked = list(targets), False
        self._native = backend == "native"
        self._fused_taps: list[int] | None = None  # The layers that are watched, if any states are.
        self.attention = ATTENTION[backend]
        self._family = family = checkpoint.family
        decoder, length = model.get_decoder(), kv_cache.limits.max_seq_len
        decoder.set_attn_implementation(IMPLEMENTATION)
        self._bias = family.distance_bias and family.distance_bias(decoder, length)
        # Some decoders reject an encoder's output with no rows, so each step passes one more.
        self._spare_row = torch.zeros(
            1, 1, checkpoint.config.hidden_size, dtype=checkpoint.dtype, device=kv_cache.device
        )
        self._states: list[Tensor] = []
        self._watched: list[int] = []  # For each layer that was named, its place in `_states`.
        self._every_token = False
        # The hooks hold this and not `self`, so that unloading frees the memory at once.
        self._running: list[StepTensors] = []
        running = self._running
        model.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: inputs[0][:, running[0].logit_rows]
        )
        if (short_length := checkpoint.spec.short_rope_length) is not None:
            rotate_by_token(model, short_length, lambda: running[0].long_rope)
        if family.position_module is not None:
            decoder.get_submodule(family.position_module).register_forward_pre_hook(
                lambda _, inputs, options: (inputs, {"position_ids": running[0].position_ids}),
                with_kwargs=True,
            )

    @property
    def watched(self) -> bool:
        return self._fused_taps is not None

    def prepare(self, buffers: StepBuffers, upload: Upload | None = None) -> StepTensors:
        """Put a step's buffers on the device, by default with plain copies."""
        upload = upload or copy_to(self.kv_cache.device)
        return step_tensors(buffers, upload, packed_mask=self.attention.reads_packed_mask)

    def forward(self, step: StepTensors) -> Tensor:
        """The logits of the step's `logit_rows`. Its keys and values go into the cache."""
        context = PagedContext(self.kv_cache, self.attention, step, self._bias)
        if self._every_token:
            context.logit_rows = torch.arange(len(step.token_ids), device=step.token_ids.device)
        self._states.clear()
        if (adapters := step.host.adapters) is not None:
            context.adapters = self._step_adapters(adapters)
        if self._fused is not None:
            return self._forward_fused(self._fused, step, context)
        cross = step.host.cross
        inputs = self._family.model_inputs(
            step.token_ids,
            step.position_ids,
            None if cross is None else self._encode(step.sources),
            skip=cross is not None and cross.skip,
        )
        self._running.append(step)
        try:
            with forward_context(context):
                logits: Tensor = self._model(**inputs).logits
        finally:
            self._running.clear()
        return logits[0]

    def watch(self, layers: Sequence[int], *, every_token: bool) -> None:
        """Keep hidden states. Without `every_token`, only the rows with logits are finished."""
        self._every_token = every_token
        states, dtype = self._states, self._spare_row.dtype
        self._watched = [sorted(set(layers)).index(layer) for layer in layers]
        self._fused_taps = sorted(set(layers))
        for layer in set(layers):  # A copy, since a layer may work in place.
            decoder_layers(self._model)[1][layer].register_forward_pre_hook(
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

    def _forward_fused(
        self, decoder: FusedLlamaDecoder, step: StepTensors, context: PagedContext
    ) -> Tensor:
        """In place of the model's own code, and of the hooks on it."""
        inputs = (
            step.token_ids,
            step.position_ids,
            context.pools,
            context.logit_rows,
            context.adapters,
        )
        if self._fused_taps is None:
            return decoder.logits(*inputs)
        *taps, last = decoder.states(*inputs, self._fused_taps)
        states = last.new_zeros(len(step.token_ids), last.shape[1])
        states[context.logit_rows] = last
        self._states.extend(part.to(self._spare_row.dtype) for part in (*taps, states))
        return self.head(states[step.logit_rows])

    def _step_adapters(self, buffers: AdapterBuffers) -> StepAdapters:
        if any(weights.targets != self._targets for weights in buffers.weights):
            raise ValueError("An adapter was read for a model with other layers.")
        if not self._hooked:  # Only now, since hooks cost every step some time.
            hook_targets(self._model, self._targets, native=self._native)
            self._hooked = True
        return StepAdapters(buffers.weights, buffers.chosen)

    def _encode(self, sources: Sequence[Tensor]) -> Tensor:
        """Only requests that have just joined are encoded: the others' keys are in the cache."""
        if self._family.audio:
            sources = [source.to(self._spare_row.dtype) for source in sources]
        states = [self._model.get_encoder()(source[None])[0] for source in sources]
        return torch.cat([*states, self._spare_row], 1)


def load_runner(checkpoint: Checkpoint, limits: Limits, device: str, backend: str) -> ModelRunner:
    """Raises ConfigError."""
    family = checkpoint.family
    if device == "cpu":
        model = load_for_packing(checkpoint)
    else:
        model = load_model(family.loader, checkpoint.source, checkpoint.dtype, unused=family.unused)
    for name in family.unused:
        setattr(model.base_model, name, None)
    identity = identify(checkpoint, model)
    check_attention(model, checkpoint, limits.max_seq_len)
    targets = adapter_targets(model, family)
    if device == "cpu":
        replace_layers(model, family, backend, bits=checkpoint.bits)
    else:
        model.to(device)
    kv_cache = KVMemory(limits, checkpoint.kv_heads, checkpoint.head_size, checkpoint.dtype, device)
    # It rotates every token by one set of frequencies.
    fuses = family.llama_layers and checkpoint.spec.short_rope_length is None
    fused = None
    if fuses and FusedLlamaDecoder.suits(model):
        fused = FusedLlamaDecoder(model, kv_cache.layers)
    return ModelRunner(checkpoint, model, kv_cache, backend, identity, fused, targets)
