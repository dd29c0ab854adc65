"""Joins host arrays by the fastest way for their size, and makes Triton's batch inputs."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from greenroom_actors.config import BatchInput
from greenroom_runtime.tensors.dtypes import numpy_type
from greenroom_runtime.tensors.host import Array, Buffers, Tensor, on_host
from greenroom_runtime.threads import WorkerThread, usable_cores

# Measured with benchmarks/gather.py: below these, the other way is faster.
POOLED_BYTES = 2**20
THREADED_BYTES = 4 * 2**20
_MAX_COPY_THREADS = 4


def join_small(parts: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Join as raw bytes, which for small rows is several times faster than concatenating."""
    dtype = parts[0].dtype
    if not dtype.hasobject:
        try:
            return np.ndarray(shape, dtype, bytearray().join(parts))  # type: ignore[arg-type]
        except (TypeError, ValueError, BufferError):  # A part is not contiguous.
            pass
    return np.concatenate(parts, axis=None).reshape(shape)


def pad_into(destination: Array, parts: Sequence[Tensor], value: object) -> None:
    destination[...] = value
    row = 0
    for part in parts:
        rows, *sizes = part.shape
        destination[(slice(row, row + rows), *map(slice, sizes))] = on_host(part)
        row += rows


def coalesced(parts: Sequence[Array], shape: tuple[int, ...]) -> Array | None:
    """A read-only view of all the parts, if they already lie in order in one block of memory."""
    first = parts[0]
    if not first.flags.c_contiguous or not first.flags.aligned or not first.size:
        return None
    if len(parts) == 1:
        view = first.reshape(shape)
        view.flags.writeable = False
        return view
    if first.base is None or first.dtype.hasobject:
        return None
    address = first.ctypes.data
    for part in parts:
        if part.base is not first.base or not part.flags.c_contiguous:
            return None
        if part.size and part.ctypes.data != address:
            return None
        address += part.nbytes
    flat = first.reshape(-1)
    count = sum(part.size for part in parts)
    return np.lib.stride_tricks.as_strided(
        flat, (count,), (flat.itemsize,), writeable=False
    ).reshape(shape)


class Copier:
    """Copies parts one after another into a contiguous array, on several threads if it is large."""

    def __init__(self, threads: int | None = None) -> None:
        self._width = threads or min(usable_cores(), _MAX_COPY_THREADS)
        self._helpers: list[WorkerThread] = []
        self._lock = threading.Lock()

    def copy(self, destination: Array, parts: Sequence[Tensor]) -> None:
        if destination.nbytes < THREADED_BYTES and _concatenate(destination, parts):
            return
        flat = destination.reshape(-1)
        ends = list(accumulate(part.nbytes // flat.itemsize for part in parts))
        moves = list(zip([0, *ends], ends, parts))
        if destination.nbytes < THREADED_BYTES or flat.dtype.hasobject or self._width == 1:
            _move(flat, moves)
            return
        shares = _share_out(moves, len(flat), self._width)
        with self._lock:
            while len(self._helpers) < self._width - 1:
                self._helpers.append(WorkerThread("greenroom copier"))
        pending = [h.start(partial(_move, flat, s)) for h, s in zip(self._helpers, shares[1:])]
        try:
            _move(flat, shares[0])
        finally:
            errors = [copying.exception() for copying in pending]  # None may outlive the buffer.
        for error in filter(None, errors):
            raise error

    def close(self) -> None:
        for helper in self._helpers:
            helper.stop()
        for helper in self._helpers:
            helper.join(1)
        self._helpers.clear()


Move = tuple[int, int, Tensor]


def _concatenate(destination: Array, parts: Sequence[Tensor]) -> bool:
    """One call for all the parts, if they are host arrays that differ only in their rows."""
    if set(map(type, parts)) != {np.ndarray}:
        return False
    try:
        np.concatenate(parts, out=destination)  # type: ignore[arg-type]
    except ValueError:
        return False
    return True


def _move(flat: Array, moves: list[Move]) -> None:
    for start, stop, part in moves:
        if isinstance(part, Buffers):
            part.copy_into(flat[start:stop])
        else:
            flat[start:stop].reshape(part.shape)[...] = on_host(part)


def _share_out(moves: list[Move], size: int, width: int) -> list[list[Move]]:
    """Equal shares by bytes. A contiguous part that spans two shares is cut between them."""
    share = -(-size // width)
    shares: list[list[Move]] = [[] for _ in range(width)]
    for start, stop, part in moves:
        if isinstance(part, np.ndarray) and part.flags.c_contiguous:
            part = part.reshape(-1)
            while start < stop and (edge := (start // share + 1) * share) < stop:
                shares[start // share].append((start, edge, part[: edge - start]))
                start, part = edge, part[edge - start :]
        if start < stop:
            shares[start // share].append((start, stop, part))
    return shares


def make_batch_input(spec: BatchInput, payloads: Sequence[Mapping[str, Tensor]]) -> Array:
    """Element counts have an entry for each request, and item shapes one for each row."""
    dtype, source = numpy_type(spec.data_type), spec.source_input
    shapes = [payload[source].shape if source in payload else (0,) for payload in payloads]
    counts = [prod(shape) for shape in shapes]
    match spec.kind:
        case "BATCH_ELEMENT_COUNT":
            return np.array(counts, dtype)
        case "BATCH_ACCUMULATED_ELEMENT_COUNT":
            return np.cumsum(counts).astype(dtype)
        case "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
            return np.cumsum([0, *counts]).astype(dtype)
        case "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
            return np.zeros(max(counts), dtype)
    items = np.repeat(np.array([s[1:] for s in shapes], dtype), [s[0] for s in shapes], axis=0)
    return items if spec.kind == "BATCH_ITEM_SHAPE" else items.reshape(-1)
