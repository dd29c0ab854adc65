"""Plugs our attention into transformers' models, which find it through the forward context."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import transformers
from torch import Tensor
from torch.nn.functional import pad

from greenroom.backends.hf.attention.metadata import Scoring

IMPLEMENTATION = "greenroom"
"""The name to give to `set_attn_implementation`."""

_INTERFACE: Any = transformers.AttentionInterface()  # type: ignore[no-untyped-call]


class ForwardContext(Protocol):
    """What the layers of one forward pass share. Tensors are [tokens, heads, channels]."""

    logit_rows: Tensor  # The last layer need finish no others.
    scratch: Any  # For layers that share their working memory.
    adapters: Any  # The `StepAdapters`, if any token has an adapter.

    def attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor: ...

    def cross_attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor: ...


# Not a keyword of the model's, since some models do not pass those on to their attention.
_CURRENT: ContextVar[ForwardContext] = ContextVar("forward_context")
current_context = _CURRENT.get


@contextmanager
def forward_context(context: ForwardContext) -> Iterator[None]:
    token = _CURRENT.set(context)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def attends_to_source(module: Any) -> bool:
    return not getattr(module, "is_causal", True)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    """The probe has refused any model that passes a mask or an option which is not read here."""
    if (context := current_context(None)) is None:  # An encoder that shares its decoder's config.
        return _INTERFACE["sdpa"](module, query, key, value, attention_mask, **options)
    queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
    key_size, value_size, scale = keys.shape[2], values.shape[2], options.get("scaling")
    scoring = Scoring(
        key_size**-0.5 if scale is None else scale, options.get("softcap"), options.get("s_aux")
    )
    attend = context.cross_attend if attends_to_source(module) else context.attend
    if value_size == key_size:
        return attend(module.layer_idx, queries, keys, values, scoring)[None], None
    values = pad(values, (0, key_size - value_size))  # The cache has one size for both.
    return attend(module.layer_idx, queries, keys, values, scoring)[None, ..., :value_size], None


_INTERFACE.register(IMPLEMENTATION, _attend)
