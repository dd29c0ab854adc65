"""Matrices that stay in their file until their layer is packed, so that one is in memory at a time.

Meanwhile the model has a stand-in for each: a parameter of the right shape and dtype, with no
memory of its own, that knows how to read the real one.
"""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from greenroom.backends.hf.layers.quantization import Weight


@dataclass(frozen=True)
class StoredWeight:
    shape: tuple[int, ...]
    mapped: Callable[[], Tensor]  # As the file has it. Its pages go when the tensor does.
    read: Callable[[], Weight]
    quantized: bool = False

    def stand_in(self, dtype: torch.dtype) -> Tensor:
        """All NaN, so that it cannot pass for the real one."""
        return torch.full((), torch.nan, dtype=dtype).expand(self.shape)

    def attach(self, parameter: Tensor) -> None:
        vars(parameter)["stored"] = self


def stored_weight(parameter: Tensor) -> StoredWeight | None:
    return vars(parameter).get("stored")


def read_weight(parameter: Tensor) -> Weight:
    """Its values. Where it is float32, they may come in a dtype that widens to that exactly."""
    weight = parameter if (stored := stored_weight(parameter)) is None else stored.read()
    if not isinstance(weight, Tensor) or weight.itemsize < parameter.itemsize:
        return weight
    return weight.to(parameter.dtype)


def read_remaining(model: nn.Module) -> None:
    """Give each stand-in that is left its values."""
    for parameter in model.parameters():
        if stored_weight(parameter) is not None:
            weight = read_weight(parameter)
            floats = weight if isinstance(weight, Tensor) else weight.float()
            parameter.data = floats.to(parameter.dtype, copy=True)
            del vars(parameter)["stored"]


def return_freed_memory() -> None:
    """Left to itself, glibc keeps the space of the weights that were repacked or unloaded."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
