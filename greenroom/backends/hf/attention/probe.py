"""Runs a model once as it loads, to see that its attention asks only for what ours does.

A config does not tell: each architecture reads it in its own way. The calls that it makes do.
Attention here gives one token NaN. If that reaches another token, the model mixes tokens elsewhere,
as a convolution does, and would mix the requests of a step.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from greenroom.backends.hf.attention.interface import attends_to_source
from greenroom.backends.hf.checkpoint import Checkpoint, refuse_architecture

_PROBE = "greenroom_probe"
_TOKENS = 3
_MARKED = 1  # The token that gets NaN.
_APPLIED = {"scaling", "softcap", "s_aux"}
# These cannot change what eager attention gives: the mask holds the window, and dropout is off.
_INERT = {"dropout", "sliding_window", "position_ids", "use_cache", "cache_position"}
_INERT |= {"output_attentions", "output_hidden_states", "output_router_logits", "return_dict"}
_INERT |= {"logits_to_keep"}

_MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # Batch, head, query and key.


@dataclass(frozen=True)
class _Call:
    module: Any
    keys: torch.Size  # [batch, heads, tokens, channels]
    values: torch.Size
    mask: Tensor | None
    options: dict[str, Any]
    marked: Tensor  # For each token, whether NaN has reached it.


@dataclass
class _Recording:
    calls: list[_Call] = field(default_factory=list)
    masks: list[tuple[Tensor, _MaskRule]] = field(default_factory=list)
    marked_logits: Tensor = field(default_factory=lambda: torch.zeros(_TOKENS, dtype=torch.bool))


class _WithoutWeights(TorchFunctionMode):
    """Layers give zeros, or NaN for a token that has it. Their weights may still be in files."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and len(args) > 1:
            return 0 * args[0].sum(-1, keepdim=True).expand(*args[0].shape[:-1], len(args[1]))
        if function is torch.addmm:  # GPT-2's linear layers.
            return 0 * args[1].sum(-1, keepdim=True).expand(-1, args[2].shape[1])
        if function is torch.nn.functional.embedding:
            return args[1].new_zeros(*args[0].shape, args[1].shape[1])
        return function(*args, **kwargs or {})


_RECORDING: ContextVar[_Recording] = ContextVar("recording")


def check_attention(model: Any, checkpoint: Checkpoint, max_seq_len: int) -> None:
    """Raises ConfigError."""

    def refuse(cause: str) -> NoReturn:
        refuse_architecture(checkpoint.source, type(model).__name__, cause)

    recording, windows = _record(model, checkpoint), checkpoint.spec.windows
    if not recording.calls:
        refuse("its attention does not go through transformers' AttentionInterface")
    own = [call for call in recording.calls if not attends_to_source(call.module)]
    if len(own) < len(recording.calls) and checkpoint.spec.encoder is None:
        refuse("its attention is not causal")
    if [getattr(call.module, "layer_idx", None) for call in own] != list(range(len(windows))):
        refuse("its layers do not each attend once")
    # If not even the first token is spared, the weights hold NaN, which the warm-up reports.
    reached = [call.marked for call in own] + [recording.marked_logits]
    if any(marked[-1] and not marked[0] for marked in reached):
        refuse("it mixes tokens outside its attention, as a convolution or a recurrence does")
    allowed = _APPLIED | _INERT | ({"position_bias"} if checkpoint.family.distance_bias else set())
    for call in recording.calls:
        options = {name for name, value in call.options.items() if value is not None}
        if unknown := sorted(options - allowed):
            refuse(f"its attention takes the option {unknown[0]}, which ours does not apply")
        heads, size = checkpoint.kv_heads, checkpoint.head_size
        if call.keys != (1, heads, _TOKENS, size) or call.values[3] > size:
            refuse(
                f"its config gives {heads} KV heads of {size} channels, and a layer has "
                f"{call.keys[1]} of {max(call.keys[3], call.values[3])}"
            )
    checked = set()
    for call, window in zip(own, windows):
        rule = next((rule for mask, rule in recording.masks if mask is call.mask), None)
        if rule is None:
            refuse("it builds an attention mask of its own")
        if (rule, window) not in checked and not _is_causal(rule, window, max_seq_len):
            kind = f"a window of {window} tokens" if window else "a causal one"
            refuse(f"the attention mask of layer {call.module.layer_idx} is not {kind}")
        checked.add((rule, window))


def _record(model: Any, checkpoint: Checkpoint) -> _Recording:
    family, recording = checkpoint.family, _Recording()
    model.get_decoder().set_attn_implementation(_PROBE)
    positions = torch.arange(_TOKENS)
    encoded = None
    if checkpoint.spec.encoder is not None:
        encoded = torch.zeros(1, _TOKENS, checkpoint.config.hidden_size, dtype=checkpoint.dtype)
    inputs = family.model_inputs(
        positions, positions.expand(2, -1) if family.glm_positions else positions, encoded
    )
    token = _RECORDING.set(recording)
    try:
        with torch.inference_mode(), _WithoutWeights():
            recording.marked_logits = model(**inputs).logits[0].isnan().any(-1)
    finally:
        _RECORDING.reset(token)
    return recording


def _is_causal(rule: _MaskRule, window: int | None, length: int) -> bool:
    first, keys = torch.tensor(0), torch.arange(length)
    queries = torch.tensor([[0], [length // 2], [length - 1]])
    expected = (keys <= queries) & (keys > queries - (window or length))
    try:
        return bool((rule(first, first, queries, keys) == expected).all())
    except IndexError:  # It looks up something about each token.
        return False


def _record_call(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    marked = query.isnan().any((0, 1, 3))
    call = _Call(module, key.shape, value.shape, attention_mask, options, marked)
    _RECORDING.get().calls.append(call)
    attended = query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3])
    attended[:, _MARKED] = torch.nan
    return attended, None


def _record_mask(*, mask_function: _MaskRule, dtype: torch.dtype, **_: Any) -> Tensor:
    mask = torch.zeros(1, 1, _TOKENS, _TOKENS, dtype=dtype)
    _RECORDING.get().masks.append((mask, mask_function))
    return mask


transformers.AttentionInterface.register(_PROBE, _record_call)
transformers.AttentionMaskInterface.register(_PROBE, _record_mask)
