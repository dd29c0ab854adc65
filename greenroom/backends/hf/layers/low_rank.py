"""LoRA adapters that stay apart from the model, so that each token of a step may have its own.

An adapter adds `x @ A.T @ B` to the output of some linear layers, in float32 as peft does. The
model's own weights are read once for the whole step, whatever form they have.
"""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, float32, nn
from transformers.pytorch_utils import Conv1D

from greenroom.backends.hf.attention.interface import current_context
from greenroom.backends.hf.families import Family, decoder_layers
from greenroom.backends.hf.layers.linear import DENSE_LAYERS
from greenroom.backends.hf.layers.panels import Arena
from greenroom.backends.hf.native import DECODER_KERNELS
from greenroom.backends.hf.native.library import address

_GROUP_ROWS, _PADDING, _RANK_STEP = 4, 32, 4  # As in low_rank.h.
# In the order of `Projection` in llama.h.
_LLAMA_LINEARS = [f"self_attn.{name}_proj" for name in "qkvo"]
_LLAMA_LINEARS += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


class AdapterTarget(NamedTuple):
    """A linear layer that an adapter may change. Its place in the model's list is its number."""

    name: str
    inputs: int
    outputs: int


def adapter_targets(model: Any, family: Family) -> list[AdapterTarget]:
    """Before the model's layers are replaced."""
    names = {module: name for name, module in model.named_modules()}
    linears: list[Any]
    if family.llama_layers:
        _, layers = decoder_layers(model)
        linears = [layer.get_submodule(name) for layer in layers for name in _LLAMA_LINEARS]
    else:
        linears = [part for part in model.get_decoder().modules() if isinstance(part, DENSE_LAYERS)]
    return [
        AdapterTarget(
            names[linear], *linear.weight.shape[:: 1 if isinstance(linear, Conv1D) else -1]
        )
        for linear in linears
        # These see only some of a step's tokens.
        if linear is not model.get_output_embeddings() and ".experts." not in names[linear]
    ]


class LoraWeights:
    """`factors` has A as [rank, inputs] and B as [rank, outputs], by the name of their layer."""

    def __init__(
        self,
        targets: list[AdapterTarget],
        factors: Mapping[str, tuple[Tensor, Tensor]],
        device: str,
        *,
        native: bool,
    ) -> None:
        self.targets = targets
        self.widest = _padded(max(max(target.inputs, target.outputs) for target in targets))
        self.table = np.zeros((len(targets), 3), np.int64)  # For each target, a `LowRank` of C's.
        self.factors: dict[int, tuple[Tensor, Tensor]] = {}
        arena = Arena()  # End to end, in the order in which a step reads them.
        for number, target in enumerate(targets):
            if target.name not in factors:
                continue
            a, b = factors[target.name]
            if native:
                a, b = _pack(a, b, arena)
                self.table[number] = a.data_ptr(), b.data_ptr(), b.shape[1]
            self.factors[number] = a.to(device), b.to(device)
        self.most_rank = int(self.table[:, 2].max())


class _CAdapters(ctypes.Structure):
    _fields_ = (
        ("groups", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("scratch", ctypes.c_void_p),
        ("scratch_floats", ctypes.c_int64),
        ("halves", ctypes.c_void_p),
    )


class StepAdapters:
    """`chosen` has each token's place in `weights`, or -1 for the base model."""

    def __init__(self, weights: Sequence[LoraWeights], chosen: NDArray[np.int64]) -> None:
        self.tokens = len(chosen)
        self._weights, self._chosen = weights, chosen
        self._rows = [np.flatnonzero(chosen == place) for place in range(len(weights))]
        self._changed = set().union(*(own.factors for own in weights))

    def only(self, rows: Tensor) -> "StepAdapters":
        """For these tokens, once they have been taken out of the step."""
        return StepAdapters(self._weights, self._chosen[rows.numpy()])

    def add(self, target: int, x: Tensor, out: Tensor, *, native: bool) -> Tensor:
        """The layer's output `out`, with each token's change. Tokens are the last axis but one."""
        if target not in self._changed:
            return out
        _, inputs, outputs = self._weights[0].targets[target]
        changed = out.float().contiguous()
        rows = x.float().reshape(-1, self.tokens, inputs).contiguous()
        for part, into in zip(rows, changed.view(len(rows), self.tokens, outputs)):
            if native:
                DECODER_KERNELS.load().add_adapters(
                    self.address,
                    target,
                    address(part, float32, self.tokens, inputs),
                    inputs,
                    address(into, float32, self.tokens, outputs),
                    outputs,
                    torch.get_num_threads(),
                )
                continue
            for own, tokens in zip(self._weights, self._row_tensors):
                if target in own.factors:
                    a, b = own.factors[target]
                    into.index_add_(0, tokens, part[tokens] @ a.T @ b)
        return changed.to(out.dtype)

    @cached_property
    def address(self) -> int:
        """Of an `Adapters` of C's, for the calling thread's team."""
        groups = []
        for own, rows in zip(self._weights, self._rows):
            table, tokens = own.table.ctypes.data, rows.tolist()
            for first in range(0, len(tokens), _GROUP_ROWS):
                some = tokens[first : first + _GROUP_ROWS]
                groups.append([table, len(some), *some, *[0] * (_GROUP_ROWS - len(some))])
        self._groups = np.array(groups, np.int64)
        widest = self._weights[0].widest
        floats = _GROUP_ROWS * (widest + _padded(max(own.most_rank for own in self._weights)))
        self._scratch = torch.empty(torch.get_num_threads(), floats, dtype=float32, device="cpu")
        self._halves = torch.empty(self.tokens, 2 * widest, dtype=float32, device="cpu")
        self._described = _CAdapters(
            self._groups.ctypes.data,
            len(groups),
            self._scratch.data_ptr(),
            floats,
            self._halves.data_ptr(),
        )
        return ctypes.addressof(self._described)

    @cached_property
    def _row_tensors(self) -> list[Tensor]:
        device = next(a.device for own in self._weights for a, _ in own.factors.values())
        return [torch.from_numpy(rows).to(device) for rows in self._rows]


def hook_targets(model: nn.Module, targets: Sequence[AdapterTarget], *, native: bool) -> None:
    """Have each layer add the running step's adapters. A fused layer does that itself."""
    modules = dict(model.named_modules())
    for number, target in enumerate(targets):
        if target.name in modules:
            modules[target.name].register_forward_hook(partial(_add, number, native))


def _add(target: int, native: bool, _: nn.Module, inputs: tuple[Tensor], out: Tensor) -> Tensor:
    adapters: StepAdapters | None = current_context().adapters
    return out if adapters is None else adapters.add(target, inputs[0], out, native=native)


def _pack(a: Tensor, b: Tensor, arena: Arena) -> list[Tensor]:
    """As `LowRank` in low_rank.h has them."""
    a, b = (
        nn.functional.pad(factor, (0, -factor.shape[1] % _PADDING, 0, -len(factor) % _RANK_STEP))
        for factor in (a, b)
    )
    a = a.view(len(a) // _RANK_STEP, _RANK_STEP, -1, _PADDING).transpose(1, 2)
    b = b.view(len(b), -1, _PADDING).transpose(0, 1)
    return [arena.take(f.nbytes).view(float32).view(f.shape).copy_(f) for f in (a, b)]


def _padded(count: int) -> int:
    return count + -count % _PADDING
