"""Swaps a model's layers for quicker ones on a CPU, and picks its attention."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from greenroom.backends.hf.attention.metadata import Attention
from greenroom.backends.hf.attention.native import NativeAttention
from greenroom.backends.hf.attention.pytorch import TorchAttention
from greenroom.backends.hf.families import Family, decoder_layers
from greenroom.backends.hf.layers.linear import (
    DENSE_LAYERS,
    Linear,
    PackedTable,
    PrepackedLinear,
    TorchLinear,
    TorchQuantizedLinear,
    dense_weights,
)
from greenroom.backends.hf.layers.llama import FusedLlamaLayer, TensorParallelGroup
from greenroom.backends.hf.layers.panels import Arena, PanelLinear, check_kernels
from greenroom.backends.hf.layers.quantization import QuantizedWeight, Weight
from greenroom.backends.hf.layers.stored import read_remaining, return_freed_memory, stored_weight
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
        check_kernels(DECODER_KERNELS.load())
    except NoKernels as why:
        if asked == "native":
            raise ConfigError(f"LLM: the native kernels cannot be used, since {why}.") from None
        if suits:
            _log.warning("Generating in plain PyTorch. The native kernels are quicker, but %s", why)
        return "torch"
    return "native"


class LinearFactory:
    """Makes the quickest linear layers that a device has. Some weights may come `quantized`."""

    def __init__(
        self, dtype: torch.dtype, backend: str, device: str = "cpu", *, quantized: bool = False
    ) -> None:
        self.arena = Arena()
        self._prepacks = device == "cpu" and PrepackedLinear.works(dtype)
        # Panels of floats are multiplied in float32, which AMX's tiles would outrun.
        outrun = self._prepacks and dtype == torch.bfloat16 and _has_amx()
        self.panels = device == "cpu" and backend == "native" and (quantized or not outrun)

    def __call__(self, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Linear:
        if self.panels:
            return PanelLinear(weight, bias, self.arena)
        if isinstance(weight, QuantizedWeight):
            return TorchQuantizedLinear(weight, bias)
        return (PrepackedLinear if self._prepacks else TorchLinear)(weight.to(dtype), bias)


def replace_layers(
    model: Any,
    family: Family,
    backend: str,
    *,
    bits: int | None = None,
    group: TensorParallelGroup | None = None,
    last_stage: bool = True,
) -> None:
    """For a model on a CPU. A rank may share its layers with a `group`, or lack the last."""
    stored = filter(None, map(stored_weight, model.parameters()))
    quantized = bits is not None or any(weight.quantized for weight in stored)
    make = LinearFactory(model.dtype, backend, quantized=quantized)
    # The largest go first, while the rest are still in their files. At 4 bits these two would
    # cost more quality than any others.
    _replace_ends(model, make, None if bits is None else 8)
    if make.panels and family.llama_layers and model.config.hidden_act == "silu":
        _, layers = decoder_layers(model)
        for index in range(len(layers)):
            last = last_stage and index == len(layers) - 1
            layers[index] = FusedLlamaLayer(
                layers[index], last=last, group=group, bits=bits, arena=make.arena
            )
            return_freed_memory()
    # By name, so that each original is freed before the next is packed.
    for name in [name for name, part in model.named_modules() if type(part) in DENSE_LAYERS]:
        layer = model.get_submodule(name)
        model.set_submodule(name, make(*dense_weights(layer, bits), layer.weight.dtype))
    read_remaining(model)


def _replace_ends(model: Any, make: LinearFactory, bits: int | None) -> None:
    """The output layer, and the embedding of tokens."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    table = embedding.weight
    linear = make(*dense_weights(head, bits), head.weight.dtype)
    model.set_output_embeddings(linear)
    if not isinstance(linear, PanelLinear | TorchQuantizedLinear):
        return  # A packed copy of a weight that an embedding shares is the price of a quick head.
    if table is not head.weight:
        linear = make(*dense_weights(embedding, bits), table.dtype)
    if isinstance(linear, PanelLinear | TorchQuantizedLinear):
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.weight is table:
                del module.weight
                vars(module)["weight"] = PackedTable(linear, table.dtype)


def _has_amx() -> bool:
    return bool(getattr(torch.cpu, "_is_amx_tile_supported", bool)())
