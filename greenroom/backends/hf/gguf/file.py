"""Reads a GGUF file's header, and its tensors one at a time.

The `gguf` package decodes the tensors. Its reader makes arrays of each token of the vocabulary,
which takes longer than all the rest of a load, so the header is read here.
"""

import math
import mmap
import os
import re
import struct
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType, dequantize
from gguf import GGMLQuantizationType as TensorType
from torch import Tensor

from greenroom.backends.hf.layers.quantization import QuantizedWeight, Weight, quantize_rows
from greenroom_actors.core.errors import ConfigError

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # By GGUFValueType.
_FLOATS = {
    TensorType.F32: torch.float32,
    TensorType.F16: torch.float16,
    TensorType.BF16: torch.bfloat16,
}
_FIRST_PART = re.compile(r"-00001(-of-\d{5}\.gguf)$", re.IGNORECASE)


@dataclass(frozen=True)
class GgufTensor:
    path: str
    offset: int
    shape: tuple[int, ...]
    kind: TensorType

    @property
    def size(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // weights * size

    @property
    def quantized(self) -> bool:
        return self.kind not in _FLOATS

    def mapped(self) -> Tensor:
        """Its floats, or else the bytes of each row."""
        data = torch.from_numpy(np.memmap(self.path, np.uint8, "c", self.offset, self.size))
        return data.view(_FLOATS.get(self.kind, torch.uint8)).view(*self.shape[:-1], -1)

    def read(self) -> Weight:
        """Q8_0 and Q4_0 keep their values. Other quantised matrices are rounded to 8 bits."""
        data = self.mapped()
        if not self.quantized:
            return data.clone() if data.ndim == 1 else data

        def floats(rows: slice) -> Tensor:
            try:
                return torch.from_numpy(dequantize(data[rows].numpy(), self.kind))
            except NotImplementedError:
                refuse_file(self.path, f"tensors of the type {self.kind.name} cannot be read")

        if data.ndim != 2:
            return floats(slice(None))
        outputs, inputs = self.shape
        if self.kind not in (TensorType.Q8_0, TensorType.Q4_0):
            return quantize_rows(floats, outputs, inputs, bits=8)
        blocks = data.view(outputs, -1, GGML_QUANT_SIZES[self.kind][1])
        scales = blocks.view(torch.float16)[..., 0].clone()
        if self.kind == TensorType.Q8_0:
            return QuantizedWeight(blocks[..., 2:].view(torch.int8).flatten(1), scales, 8, inputs)
        values = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1).view(torch.int8)
        return QuantizedWeight(values.sub_(8).flatten(1), scales, 4, inputs)


def read_gguf(path: str) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    """Its metadata and tensors, with those of the parts that follow it. Raises ConfigError."""
    metadata, tensors = _read_part(path)
    if (parts := metadata.get("split.count", 1)) > 1 and not _FIRST_PART.search(path):
        refuse_file(path, f"it is one of {parts} parts. Name the first, *-00001-of-{parts:05}.gguf")
    for part in range(2, parts + 1):
        tensors |= _read_part(_FIRST_PART.sub(rf"-{part:05}\1", path))[1]
    return metadata, tensors


def refuse_file(path: str, cause: str) -> NoReturn:
    raise ConfigError(f"{path!r} cannot be loaded: {cause}.") from None


def _read_part(path: str) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    try:
        with open(path, "rb") as file:
            _check_start(path, file.read(8))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                metadata, tensors = _Header(data).read(path)
    except ConfigError:
        raise
    except OSError as error:
        refuse_file(path, error.strerror or str(error))
    except (struct.error, ArithmeticError, LookupError, TypeError, ValueError) as error:
        refuse_file(path, f"its header is cut off or damaged ({error}). Download it again")
    needed = max((tensor.offset + tensor.size for tensor in tensors.values()), default=0)
    if (size := os.path.getsize(path)) < needed:
        refuse_file(path, f"it is cut off at {size:,} of {needed:,} bytes. Download it again")
    return metadata, tensors


def _check_start(path: str, start: bytes) -> None:
    if start == b"version ":
        refuse_file(path, "it is a Git LFS pointer to the real file. Fetch that with git lfs pull")
    if not start.startswith(b"GGUF"):
        refuse_file(
            path,
            f"it is no GGUF file, since it starts with {start!r}. For a Hugging Face checkpoint, "
            "name its folder",
        )
    if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        refuse_file(path, f"its GGUF version is {version}. Use a little-endian file of 2 or 3")


class _Header:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, 8

    def read(self, path: str) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
        tensor_count, key_count = self._numbers("QQ")
        metadata = {self._text(): self._value(*self._numbers("I")) for _ in range(key_count)}
        table = []
        for _ in range(tensor_count):
            name, (rank,) = self._text(), self._numbers("I")
            *sizes, kind, offset = self._numbers(f"{rank}QIQ")
            if kind not in GGML_QUANT_SIZES:
                refuse_file(path, f"{name} has the type {kind}, which the gguf package lacks")
            if 0 in sizes or sizes[0] % GGML_QUANT_SIZES[kind][0]:
                raise ValueError(f"{name} has the sizes {sizes}")
            table.append((name, offset, tuple(reversed(sizes)), TensorType(kind)))
        start = self._at + -self._at % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        return metadata, {
            name: GgufTensor(path, start + at, shape, kind) for name, at, shape, kind in table
        }

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._text()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(_NUMBERS[kind])[0]
        kind, count = self._numbers("IQ")
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        return self._numbers(f"{count}{_NUMBERS[kind]}")

    def _text(self) -> str:
        (length,) = self._numbers("Q")
        if (end := self._at + length) > len(self._data):
            raise ValueError("a text runs past the end")
        text, self._at = self._data[self._at : end].decode(), end
        return text

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        numbers = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return numbers
