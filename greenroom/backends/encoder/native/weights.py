"""Reads a checkpoint's weights, and lays them out as `products.h` describes."""

import ctypes
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from safetensors import safe_open

from greenroom.backends.encoder.checkpoint import EncoderCheckpoint
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.extras import require
from greenroom_runtime.tensors.host import Array

_CACHE_LINE = 64
_LONGEST_ROW, _LARGEST_WEIGHT = 46_000, 10_700


class CheckpointWeights:
    """Gives each weight as float32, by its name within the base model.

    One plain safetensors file is read a weight at a time, with no need of PyTorch. Any other form
    goes through transformers.
    """

    def __init__(self, checkpoint: EncoderCheckpoint, prefix: str) -> None:
        self._source = checkpoint.files.source
        self._read: Callable[[str], Any]
        path = checkpoint.files.weights("model.safetensors", checkpoint.folder)
        if path is not None and not checkpoint.adapted:
            require("ml_dtypes", extra="encoders", needed_for="Weights in bfloat16")
            with safe_open(path, "numpy") as file:
                names = file.keys()
            self._read = partial(_read_one, str(path))
        else:
            require("torch", extra="encoders", needed_for=f"The checkpoint {self._source!r}")
            from greenroom.backends.encoder.padded import load_transformer

            tensors = load_transformer(checkpoint, "float32").state_dict()
            names, self._read = list(tensors), lambda name: tensors[name].numpy()
        self._names = {_plain_name(name, prefix): name for name in names}
        self._unread = dict.fromkeys(self._names)

    def __call__(self, name: str, *shape: int) -> Array:
        """C trusts the shapes, so a weight with another raises ConfigError."""
        if name not in self._names:
            raise ConfigError(f"{self._source!r} lacks the weight {name}.")
        self._unread.pop(name, None)
        weight = self._read(self._names[name])
        if weight.shape != shape or weight.dtype.kind in "iub":
            raise ConfigError(
                f"{self._source!r} has {name} as {weight.dtype} {list(weight.shape)}, and its "
                f"config.json calls for floats of the shape {list(shape)}."
            )
        return np.asarray(weight, np.float32)

    def check_all_read(self, *modules: str) -> None:
        """A weight left over in these belongs to an architecture that only looks like BERT."""
        for name in self._unread:
            if name.startswith(modules) and not name.endswith("_ids"):
                raise ConfigError(
                    f"{self._source!r} has the weight {name}, which its config.json has no place "
                    "for. It may need code of its own, which greenroom does not run."
                )


def _read_one(path: str, name: str) -> Any:
    """Opened each time, since the pages of a mapped file count as memory until it is closed."""
    with safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def _plain_name(name: str, prefix: str) -> str:
    name = name.removeprefix(f"{prefix}.")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


class Matrix(ctypes.Structure):
    _fields_ = (
        ("panels", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("units", ctypes.c_void_p),
        ("excesses", ctypes.c_void_p),
        ("inputs", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
    )


class MatrixPacker:
    """Puts matrices end to end, so that fetching ahead runs on from one into the next."""

    def __init__(self, weights: int, panel: int, integer: bool) -> None:
        self.matrices: list[Matrix] = []
        self._panel = panel
        self._integer = integer
        self._free = aligned(weights // 2 if integer else weights)
        self._kept = [self._free]

    def add(self, weight: Array, bias: Array) -> None:
        """`weight` is [outputs, inputs], both in whole pairs of panels."""
        (outputs, inputs), panel = weight.shape, self._panel
        matrix = Matrix(bias=self.keep(bias), inputs=inputs, outputs=outputs)
        if self._integer:
            lengths = np.sqrt(np.einsum("oi,oi->o", weight, weight))
            units = np.maximum(lengths / _LONGEST_ROW, abs(weight).max(axis=1) / _LARGEST_WEIGHT)
            units += 1e-30
            integers = np.rint(weight / units[:, None]).astype(np.int16)
            excesses = (integers[:, ::2].astype(np.int32) * integers[:, 1::2]).sum(1, np.int32)
            matrix.units, matrix.excesses = self.keep(units), self.keep(excesses.view(np.float32))
            halves = integers.reshape(outputs, -1, 2, panel)
            weight = np.stack([halves[:, :, 0], halves[:, :, 1]], axis=-1)
        words = weight.view(np.uint32).reshape(outputs // panel, panel, -1).transpose(0, 2, 1)
        panels, self._free = self._free[: words.size], self._free[words.size :]
        panels.view(np.uint32).reshape(words.shape)[...] = words
        matrix.panels = panels.ctypes.data
        self.matrices.append(matrix)

    def keep(self, array: Array) -> int:
        """The address of these values as float32, which stays good as long as the packer lives."""
        self._kept.append(np.ascontiguousarray(array, np.float32))
        return self._kept[-1].ctypes.data


def aligned(size: int) -> Array:
    """Floats that start on a line of the cache."""
    spare = np.empty(size + _CACHE_LINE // 4, np.float32)
    return spare[-spare.ctypes.data % _CACHE_LINE // 4 :][:size]


def padded(array: Array, *shape: int) -> Array:
    if array.shape == shape:
        return array
    return np.pad(array, [(0, size - own) for size, own in zip(shape, array.shape)])


def round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
