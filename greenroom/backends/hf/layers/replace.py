"""Swaps a model's layers for quicker ones on a CPU, and picks its attention."""

import logging
from typing import Any

import torch
from torch import nn

from greenroom.backends.hf.attention.metadata import Attention
from greenroom.backends.hf.attention.native import NativeAttention
from greenroom.backends.hf.attention.pytorch import TorchAttention
from greenroom.backends.hf.families import Family, decoder_layers
from greenroom.backends.hf.layers.linear import (
    DENSE_LAYERS,
    Linear,
    PrepackedLinear,
    TorchLinear,
    dense_weights,
)
from greenroom.backends.hf.layers.llama import FusedLlamaLayer, TensorParallelGroup
from greenroom.backends.hf.layers.panels import PanelLinear, TiedEmbedding
from greenroom.backends.hf.native import DECODER_KERNELS
from greenroom.backends.hf.native.library import NoKernels
from greenroom_actors.core.errors import ConfigError

ATTENTION: dict[str, type[Attention]] = {"native": NativeAttention, "torch": TorchAttention}
"""By the name that `LLM(backend=...)` takes."""

_log = logging.getLogger("greenroom")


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


def linear_kind(dtype: torch.dtype, backend: str, device: str = "cpu") -> type[Linear]:
    """The quickest that this device has."""
    if device != "cpu":
        return TorchLinear
    prepacks = PrepackedLinear.works(dtype)
    # The native kernels multiply in float32, which instructions made for bfloat16 would outrun.
    if backend != "native" or (prepacks and dtype == torch.bfloat16 and _has_bf16_instructions()):
        return PrepackedLinear if prepacks else TorchLinear
    return PanelLinear


def replace_layers(
    model: Any,
    family: Family,
    backend: str,
    *,
    group: TensorParallelGroup | None = None,
    last_stage: bool = True,
) -> None:
    """For a model on a CPU. A rank may share its layers with a `group`, or lack the last."""
    dtype = model.dtype
    if (kind := linear_kind(dtype, backend)) is TorchLinear:
        return
    if kind is not PanelLinear:
        # A packed copy of a weight that an embedding shares is the price of a quick head.
        _replace_linears(model, kind)
        return
    if family.llama_layers and model.config.hidden_act == "silu":
        _, layers = decoder_layers(model)
        for index in range(len(layers)):
            last = last_stage and index == len(layers) - 1
            layers[index] = FusedLlamaLayer(layers[index], last=last, group=group)
    shared = model.get_output_embeddings().weight
    _replace_linears(model, PanelLinear)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) is nn.Embedding and module.weight is shared:
            model.set_submodule(name, TiedEmbedding(model.get_output_embeddings(), dtype))


def _replace_linears(model: Any, kind: type[Linear]) -> None:
    # By name, so that each original is freed before the next is packed.
    for name in [name for name, part in model.named_modules() if type(part) in DENSE_LAYERS]:
        model.set_submodule(name, kind(*dense_weights(model.get_submodule(name))))


def _has_bf16_instructions() -> bool:
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
