"""Reads what a caller passes: a prompt in any of its forms, a bias and a mask."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.chat import ChatRequest
from greenroom_actors.schedulers.generation.sampling import Bias
from greenroom_actors.schedulers.generation.spec import ModelSpec, Tokenizer
from greenroom_runtime.tensors.host import as_tensor, on_host

_ENTRY_BYTES = 64  # About what a dict spends on an entry.


def byte_size(value: object) -> int:
    """About how much a part of a request holds, found without reading it."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return _ENTRY_BYTES * len(value)
    return 8 * len(value) if isinstance(value, Sequence) else int(getattr(value, "nbytes", 0))


def read_tokens(
    what: str, prompt: Any, spec: ModelSpec, tokenizer: Tokenizer, *, special_tokens: bool = False
) -> list[int]:
    if isinstance(prompt, str):
        prompt = tokenizer.encode(prompt, special_tokens=special_tokens)
    elif isinstance(prompt, ChatRequest):
        prompt = tokenizer.encode_chat(prompt)
    ids = _host_array(what, prompt)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidRequest(
            f"{what} must be text, a flat list of token ids or a list of chat messages, not "
            f"{ids.dtype} values of shape {list(ids.shape)}."
        )
    _check_in_vocabulary(what, ids, spec)
    return list(ids.tolist())


def read_audio(audio: Any, tokenizer: Tokenizer) -> tuple[NDArray[np.float32], int]:
    samples = None if isinstance(audio, str | ChatRequest) else _host_array("The prompt", audio)
    if samples is None or samples.dtype.kind != "f" or not np.isfinite(samples).all():
        raise InvalidRequest("This model's prompt is sound: an array of finite floats.")
    return tokenizer.features(samples.astype(np.float32, copy=samples.ndim > 1))


def read_bias(bias: Any, spec: ModelSpec) -> Bias | None:
    """From a mapping of token id to bias, or from one value for each token."""
    if bias is None:
        return None
    if isinstance(bias, Mapping):
        tokens = _host_array("logit_bias", list(bias) or np.empty(0, np.int64))
        values = _host_array("logit_bias", list(bias.values()))
    else:
        tokens, values = np.arange(spec.vocab_size), _host_array("logit_bias", bias)
        if values.shape not in ((spec.vocab_size,), (1, spec.vocab_size)):
            raise InvalidRequest(
                f"logit_bias has the shape {list(values.shape)}, but the vocabulary has "
                f"{spec.vocab_size} tokens. Give one value for each, or a dict of id to bias."
            )
    numeric = np.can_cast(values.dtype, np.float64, "same_kind") and values.size == tokens.size
    if tokens.dtype.kind not in "iu" or tokens.ndim != 1 or not numeric:
        raise InvalidRequest("logit_bias must map whole token ids to numbers.")
    _check_in_vocabulary("logit_bias", tokens, spec)
    values = values.astype(np.float64).ravel()
    if not ((np.abs(values) <= spec.largest_number) | np.isneginf(values)).all():
        raise InvalidRequest(
            f"Each logit_bias must be within ±{spec.largest_number:g}, which is what the model's "
            "dtype holds, or -inf to ban a token."
        )
    return Bias(tokens.astype(np.int64), values.astype(np.float32))


def read_mask(mask: Any, source_length: int) -> NDArray[np.bool_]:
    rows = _host_array("cross_attention_mask", mask)
    if rows.ndim != 2 or not len(rows) or rows.shape[1] != source_length or not source_length:
        raise InvalidRequest(
            f"cross_attention_mask has the shape {list(rows.shape)}. It needs one or more rows, "
            f"each with a value for the {source_length} positions that the encoder gives."
        )
    if rows.dtype.kind not in "biu":
        raise InvalidRequest(f"cross_attention_mask must hold booleans, not {rows.dtype}.")
    if not rows.any(axis=1).all():
        raise InvalidRequest("Each row of cross_attention_mask must let a position be seen.")
    return np.array(rows, bool, order="C")


def _host_array(what: str, value: Any) -> NDArray[Any]:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return on_host(as_tensor(value))
        return np.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"{what} cannot be read as an array: {error}") from None


def _check_in_vocabulary(what: str, ids: NDArray[Any], spec: ModelSpec) -> None:
    if (outside := ids[(ids < 0) | (ids >= spec.vocab_size)]).size:
        raise InvalidRequest(
            f"{what} has the token id {outside[0]}, but the model's ids run from 0 to "
            f"{spec.vocab_size - 1}."
        )
