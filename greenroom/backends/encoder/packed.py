"""Runs transformers' BERT and its kin on a GPU with texts end to end, through varlen attention."""

from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from greenroom_runtime.tensors.host import Array

_IMPLEMENTATION = "greenroom_packed"
# For each architecture: its stack of layers, and whether positions start after the padding token.
_FAMILIES = {
    "bert": ("encoder", False),
    "roberta": ("encoder", True),
    "xlm-roberta": ("encoder", True),
    "camembert": ("encoder", True),
    "distilbert": ("transformer", False),
}

# Where each text starts, the longest one's length, and the tokens to give back, as [texts, most].
_BATCH: ContextVar[tuple[Tensor, int, Tensor]] = ContextVar("packed_batch")


def cannot_pack(config: Any) -> str | None:
    packs = config.model_type in _FAMILIES and not getattr(config, "is_decoder", False)
    return None if packs else f"it is only for encoders of the kinds {', '.join(_FAMILIES)}"


class PackedModel:
    """Takes the model over until `undo`. What follows its layers sees padded states, as before."""

    def __init__(self, model: Any) -> None:
        stack, self._offsets_positions = _FAMILIES[model.config.model_type]
        self._model = model
        self._hook = model.base_model.get_submodule(stack).register_forward_hook(_unpack)
        model.set_attn_implementation(_IMPLEMENTATION)

    def undo(self) -> None:
        self._hook.remove()
        self._model.set_attn_implementation("sdpa")

    def __call__(self, ids: Array, types: Array, lengths: Array, kept: Array) -> Any:
        """The model's output, for the tokens that `kept` names."""
        starts, device = np.cumsum([0, *lengths]), self._model.device
        positions = np.arange(len(ids)) - np.repeat(starts[:-1], lengths)
        if self._offsets_positions:  # A padding token in a text has no position of its own.
            pad_id = self._model.config.pad_token_id
            counts = np.cumsum(np.insert(ids != pad_id, 0, 0))
            positions = counts[1:] - np.repeat(counts[starts[:-1]], lengths)
            positions = positions * (ids != pad_id) + pad_id
        rows = torch.from_numpy(np.stack([ids, positions, types])[:, None]).to(device).long()
        inputs = {"input_ids": rows[0], "position_ids": rows[1]}
        if hasattr(self._model.config, "type_vocab_size"):
            inputs["token_type_ids"] = rows[2]
        placed = (torch.from_numpy(array).to(device) for array in (starts.astype(np.int32), kept))
        token = _BATCH.set((next(placed), int(lengths.max()), next(placed)))
        try:
            return self._model(**inputs)
        finally:
            _BATCH.reset(token)


def _unpack(module: Any, inputs: Any, output: Any) -> None:
    output.last_hidden_state = output.last_hidden_state[0][_BATCH.get()[2]]


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    starts, longest, _kept = _BATCH.get()
    queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
    out = varlen_attn(
        queries, keys, values, starts, starts, longest, longest, scale=options["scaling"]
    )
    assert isinstance(out, Tensor)
    return out[None], None


transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)
