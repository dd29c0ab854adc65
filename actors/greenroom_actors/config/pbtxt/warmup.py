"""`model_warmup`, turned into arrays."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom_actors.config.model import Warmup
from greenroom_actors.config.pbtxt.block import Block, quote, suggest
from greenroom_actors.config.pbtxt.files import find_data_file
from greenroom_actors.config.sequences import fits
from greenroom_actors.config.tensors import Input
from greenroom_runtime.tensors.dtypes import numpy_type

MAX_WARMUP_BYTES = 2**30


class WarmupReader:
    """Makes the samples of one config, which share one size limit."""

    def __init__(self, max_batch_size: int, inputs: Sequence[Input], supplied: Collection[str]):
        self._max_batch_size = max_batch_size
        self._specs = {spec.name: spec for spec in inputs}
        self._supplied = supplied
        self._bytes = 0

    def read(self, root: Block) -> list[Warmup]:
        samples = []
        for block in root.blocks("model_warmup"):
            block.take("name")  # Only a label.
            if block.values.batch_size:
                samples.append(self._read_sample(block))
            else:
                block.drop("Triton skips a sample with no batch_size")
        return samples

    def _read_sample(self, block: Block) -> Warmup:
        rows = block.take("batch_size")
        if rows > (most := max(self._max_batch_size, 1)):
            block.refuse(
                f"batch_size is {rows}, but max_batch_size {self._max_batch_size} allows {most}",
                "batch_size",
            )
        given = block.entries("inputs")
        for name, spec in self._specs.items():
            if name not in given and not spec.optional:
                close = suggest(name, given.keys() - self._specs.keys())
                block.refuse(
                    f"there is no data for the input {quote(name)}"
                    + close.replace("did you mean", "is it misspelt as")
                )
        arrays = {}
        for name, tensor in given.items():
            if name in self._supplied:
                tensor.drop(f"the scheduler supplies {quote(name)}")
            elif self._specs and name not in self._specs:
                tensor.drop(f"{quote(name)} is not an input")
            else:
                arrays[name] = self._read_array(tensor, self._specs.get(name), rows)
        return Warmup(arrays, count=max(block.take("count"), 1))

    def _read_array(self, block: Block, spec: Input | None, rows: int) -> NDArray[Any]:
        data_type, dims = block.data_type(), list(block.take("dims"))
        if min(dims, default=0) < 0:
            block.refuse(f"warm-up data needs fixed sizes, not dims {dims}", "dims")
        if spec and (data_type != spec.data_type or not fits(dims, spec.dims)):
            block.refuse(
                f"the input {quote(spec.name)} is {spec.data_type} {list(spec.dims)}, but its "
                f"warm-up data is {data_type} {dims}",
                "dims" if data_type == spec.data_type else "data_type",
            )
        batched = self._max_batch_size and not (spec and spec.is_shape_tensor)
        dtype = numpy_type(data_type)
        self._spend(block, prod(dims) * dtype.itemsize * (rows if batched else 1))
        row = block.make(self._read_row(block, dtype, prod(dims)).reshape, dims)
        if not batched:
            return row
        return block.make(lambda: np.repeat(row[np.newaxis], rows, axis=0))

    def _read_row(self, block: Block, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        if (source := block.values.WhichOneof("input_data_type")) is None:
            block.refuse("give zero_data: true, random_data: true or an input_data_file")
        block.take(source)  # Triton goes by its presence, whatever its value.
        if source == "input_data_file":
            return self._read_file(block, dtype, count)
        if dtype.hasobject:
            return np.full(count, b"", dtype)
        if source == "zero_data":
            return np.zeros(count, dtype)
        # Random bits would make NaNs, and indices outside any embedding table.
        random = np.random.default_rng(0)
        if dtype.kind in "biu":
            return random.integers(2, size=count, dtype=np.uint8).astype(dtype)
        return random.random(count, np.float32).astype(dtype, copy=False)

    def _read_file(self, block: Block, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        least_bytes = count * (4 if dtype.hasobject else dtype.itemsize)
        path = find_data_file(block, "input_data_file", "warmup", least_bytes)
        try:
            if not dtype.hasobject:
                return np.fromfile(path, np.uint8, least_bytes).view(dtype)
            self._spend(block, path.stat().st_size)
            data = path.read_bytes()
        except OSError as error:
            block.refuse(f"input_data_file cannot be read ({error.strerror})", "input_data_file")
        strings, end = np.empty(count, dtype), 0
        for index in range(count):
            start = end + 4
            end = start + int.from_bytes(data[end:start], "little")
            if end > len(data):
                block.refuse(
                    f"input_data_file ends inside string {index + 1} of {count}; each must be a "
                    "4-byte little-endian length and then that many bytes",
                    "input_data_file",
                )
            strings[index] = data[start:end]
        return strings

    def _spend(self, block: Block, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_WARMUP_BYTES:
            block.refuse(
                f"this takes the warm-up data past its limit of {MAX_WARMUP_BYTES:,} bytes; lower "
                "batch_size or dims, or keep fewer samples",
                "dims",
            )
