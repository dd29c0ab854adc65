"""Transformers' own model code, run on packed tokens with our attention plugged in."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from greenroom.backends.llm.checkpoint import Checkpoint
from greenroom.backends.llm.paging import KVMemory, PagedStep
from greenroom.backends.llm.tuning import ATTENTION, tune_for_cpu
from greenroom_actors.generation.buffers import CrossBuffers, StepBuffers
from greenroom_actors.generation.limits import Limits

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

    def __init__(self, checkpoint: Checkpoint, limits: Limits, device: str, backend: str) -> None:
        self.attention = ATTENTION[backend]
        self._family = family = checkpoint.family
        loader = getattr(transformers, family.loader)
        model, report = loader.from_pretrained(
            checkpoint.source, dtype=checkpoint.dtype, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):  # Transformers would leave them random.
            raise ValueError(
                f"{checkpoint.source!r} lacks {len(missing)} of its weights, such as {missing[0]}."
            )
        self._model = model = model.eval().requires_grad_(False).to(device)
        decoder = model.get_decoder()
        decoder.set_attn_implementation(_PLUG)
        self._bias = family.distance_bias and family.distance_bias(decoder, limits.max_seq_len)
        # Some decoders reject an encoder's output with no rows, so each step passes one more.
        self._spare_row = torch.zeros(
            1, 1, model.config.hidden_size, dtype=checkpoint.dtype, device=device
        )
        if device == "cpu":
            tune_for_cpu(model, family, backend)
        self._memory = KVMemory(
            limits, checkpoint.kv_heads, checkpoint.head_size, checkpoint.dtype, device
        )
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

    def logits(self, buffers: StepBuffers, tensors: Mapping[str, Tensor]) -> Tensor:
        """Run a step, given its buffers on the host and on the device."""
        paged = PagedStep(self._memory, self.attention, buffers, tensors, self._bias)
        inputs: dict[str, Any] = {"input_ids": tensors["token_ids"][None]}
        if buffers.cross is not None:
            inputs = {
                "decoder_input_ids": inputs["input_ids"],
                **self._encode(buffers.cross, tensors),
            }
        if self._family.positions is not None:
            inputs[self._family.positions] = tensors["position_ids"][None]
        self._current.update(tensors)
        try:
            logits: Tensor = self._model(**inputs, use_cache=False, paged=paged).logits
        finally:
            self._current.clear()
        return logits[0]

    def _encode(self, cross: CrossBuffers, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Only requests that have just joined are encoded: the others' keys are in the cache."""
        states = []
        for sequence, _ in cross.sources:
            source = tensors[f"source {sequence}"][None]
            source = source.to(self._spare_row.dtype) if self._family.audio else source
            states.append(self._model.get_encoder()(source)[0])
        inputs: dict[str, Any] = {"encoder_outputs": (torch.cat([*states, self._spare_row], 1),)}
        if self._family.skip_keyword is not None:
            inputs[self._family.skip_keyword] = cross.skip
        return inputs
