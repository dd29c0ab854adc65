"""Swaps a model's layers for quicker ones on a CPU, and picks its attention."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from greenroom.backends.hf.attention.metadata import Attention
from greenroom.backends.hf.attention.pytorch import TorchAttention
from greenroom.backends.hf.families import Family
from greenroom.backends.hf.native import DECODER_KERNELS
from greenroom.backends.hf.native.attention import NativeAttention
from greenroom.backends.hf.native.library import NoKernels
from greenroom.backends.hf.native.linear import PanelLinear, TiedEmbedding
from greenroom.backends.hf.native.llama import FusedLlamaLayer
from greenroom_actors.core.errors import ConfigError

ATTENTION: dict[str, type[Attention]] = {"native": NativeAttention, "torch": TorchAttention}
"""By the name that `LLM(backend=...)` takes."""

_TYPICAL_ROWS = 32

_log = logging.getLogger("greenroom")


class PrepackedLinear(nn.Module):
    """Its weight is put into oneDNN's order once, not on every call."""

    weight = None  # Some models look at their layers' weights, and accept this.

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self._bias = bias
        self._outputs, self._dtype = len(weight), weight.dtype

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self._dtype)  # In float16, T5 keeps some layers in float32.
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self._outputs)
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            x, self._packed, self._bias, "none", [], ""
        )
        return out


def choose_backend(asked: str, dtype: torch.dtype, *, on_cpu: bool) -> str:
    """Raises ConfigError."""
    if asked not in ("auto", *ATTENTION):
        raise ConfigError(f"LLM: backend must be auto, {' or '.join(ATTENTION)}, not {asked!r}.")
    if asked not in ("auto", "native"):
        return asked
    suits = on_cpu and dtype in (torch.float32, torch.bfloat16)
    try:
        if not suits:
            raise NoKernels("they are for float32 and bfloat16 on a CPU")
        DECODER_KERNELS.load()
    except NoKernels as why:
        if asked == "native":
            raise ConfigError(f"LLM: the native kernels cannot be used, since {why}.") from None
        if suits:
            _log.warning("Generating in plain PyTorch. The native kernels are quicker, but %s", why)
        return "torch"
    return "native"


def quick_linear(dtype: torch.dtype, backend: str) -> type[PanelLinear | PrepackedLinear] | None:
    """The kind of linear layer that is quicker than PyTorch's own on this CPU, if any is."""
    prepacks = _can_prepack(dtype)
    # The native kernels multiply in float32, which instructions made for bfloat16 would outrun.
    if backend != "native" or (prepacks and dtype == torch.bfloat16 and _has_bf16_instructions()):
        return PrepackedLinear if prepacks else None
    return PanelLinear


def tune_for_cpu(
    model: Any, family: Family, backend: str, fuse: Callable[..., nn.Module] = FusedLlamaLayer
) -> None:
    dtype = model.dtype
    if (linear := quick_linear(dtype, backend)) is not PanelLinear:
        if linear is not None:
            # A packed copy of a weight that an embedding shares is the price of a quick head.
            _replace_linears(model, linear)
        return
    if family.llama_layers and model.config.hidden_act == "silu":
        layers = model.get_decoder().layers
        for index in range(len(layers)):
            layers[index] = fuse(layers[index], last=index == len(layers) - 1)
    shared = model.get_output_embeddings().weight
    _replace_linears(model, PanelLinear)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) is nn.Embedding and module.weight is shared:
            model.set_submodule(name, TiedEmbedding(model.get_output_embeddings(), dtype))


def _replace_linears(model: Any, make: Callable[[Tensor, Tensor | None], nn.Module]) -> None:
    # By name, so that each original is freed before the next is packed.
    for name in [name for name, part in model.named_modules() if type(part) in (nn.Linear, Conv1D)]:
        linear = model.get_submodule(name)
        weight = linear.weight.T if isinstance(linear, Conv1D) else linear.weight
        model.set_submodule(name, make(weight, linear.bias))


def _can_prepack(dtype: torch.dtype) -> bool:
    """The operators are private to PyTorch, and not every build or CPU has them."""
    try:
        ones = torch.ones(2, 2, dtype=dtype)
        return torch.equal(PrepackedLinear(ones, None)(ones), 2 * ones)
    except (AttributeError, RuntimeError):
        return False


def _has_bf16_instructions() -> bool:
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
