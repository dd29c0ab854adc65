"""Moves a batch's bytes to, from and between GPUs, with as few driver calls as it can."""

import functools
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from greenroom_kernels import (
    Allocation,
    ContextLost,
    CopyKernels,
    CudaError,
    CudaStream,
    Device,
    Event,
    OutOfMemory,
    is_pinned,
)
from greenroom_runtime.tensors.gpu.dlpack import StridedView, array_at, dense_strides
from greenroom_runtime.tensors.gpu.pools import GpuPools
from greenroom_runtime.tensors.gpu.tensor import DeviceTensor
from greenroom_runtime.tensors.host import Array, Buffers, Tensor, as_bytes, on_host
from greenroom_runtime.tensors.memory import BufferPool, PooledBuffer

KERNEL_THRESHOLD = 8
"""From this many copies up, one launch and its table replace a driver call for each."""

LARGE_BYTES = 64 * 1024
"""From this size up, a host buffer is worth a call of its own: to ask whether it is pinned, and
to send it by the copy engine, which leaves the cores to the model."""

EVERY_REQUEST = -1

_log = logging.getLogger("greenroom")

# A kernel can take the first two routes. A pair is (to, from), where one is another GPU.
_Route = Literal["device", "pinned", "pageable"] | tuple[Device, Device]


@functools.cache
def copy_kernels(device: Device) -> CopyKernels | None:
    """Compiled on the first call. None where that fails, since plain copies still work."""
    try:
        return CopyKernels(device)
    except (ContextLost, OutOfMemory):
        raise
    except CudaError as error:
        # As text, since a handler that kept the exception would keep a batch alive.
        _log.warning("Batches on %s will be gathered buffer by buffer. %s", device, str(error))
        return None


Column = NDArray[np.int64]
Place = DeviceTensor | int
"""A tensor, or the address of contiguous memory."""


class CopyList:
    """Copies that go by the same route. Each has the number of the request that it serves."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, int, int, int]] = []
        """Destination, source, size and request."""

    def add(
        self, destination: Place, offset: int, source: Place, nbytes: int, request: int
    ) -> None:
        """All of `source`, to `offset` bytes into `destination`, both in row-major order."""
        to, origin = _start_if_contiguous(destination), _start_if_contiguous(source)
        if to is not None and origin is not None:
            self.rows.append((to + offset, origin, nbytes, request))
            return
        to_runs, to_bytes = _runs(destination, offset + nbytes)
        from_runs, from_bytes = _runs(source, nbytes)
        cuts = np.union1d(
            np.arange(0, nbytes, from_bytes), np.arange(-offset % to_bytes, nbytes, to_bytes)
        )
        self.rows += zip(
            (to_runs[(cuts + offset) // to_bytes] + (cuts + offset) % to_bytes).tolist(),
            (from_runs[cuts // from_bytes] + cuts % from_bytes).tolist(),
            np.diff(cuts, append=nbytes).tolist(),
            [request] * len(cuts),
        )

    def coalesced(self) -> tuple[Column, Column, Column, Column]:
        """Destinations, sources and sizes, and the index in `rows` at which each copy starts."""
        destinations, sources, sizes, _ = np.array(self.rows, np.int64).T
        apart = (destinations[1:] != destinations[:-1] + sizes[:-1]) | (
            sources[1:] != sources[:-1] + sizes[:-1]
        )
        starts = np.flatnonzero(np.concatenate(([True], apart)))
        return destinations[starts], sources[starts], np.add.reduceat(sizes, starts), starts


class Transfer:
    """A set of copies on one stream, and the owner of all that they need until they are done.

    Call `copy` for each, then `submit`, then `finish` if any goes to the host; and always `close`.
    Copies in one submission must not overlap. One that the driver refuses is noted in `failed`
    under its request's number, and the others go ahead. `ContextLost` is always raised.
    """

    def __init__(
        self, pools: GpuPools, stream: CudaStream, kernel_threshold: int = KERNEL_THRESHOLD
    ) -> None:
        self.stream = stream
        self.failed: dict[int, CudaError] = {}
        self._pools = pools
        self._kernel_threshold = kernel_threshold
        self._routes: defaultdict[_Route, CopyList] = defaultdict(CopyList)
        self._uploads: list[tuple[DeviceTensor, int, Array, int]] = []
        self._downloads: list[tuple[Array, DeviceTensor, int]] = []
        self._unstage: list[tuple[Array, Array]] = []
        self._awaited: set[Event] = set()
        self._held: list[object] = []
        self._loans: list[
            tuple[BufferPool[Allocation], PooledBuffer[Allocation], Callable[[], object]]
        ] = []
        self._done: Event | None = None
        self._unrecorded = False

    def on_device(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> DeviceTensor:
        """An unset tensor from the pool. Raises OutOfMemory."""
        loan = self._borrow(self._pools.on_device, prod(shape) * dtype.itemsize)
        return DeviceTensor.dense(self.stream.device, loan.address, dtype, shape, loan)

    def pinned(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        """An unset pinned array from the pool. Raises OutOfMemory."""
        loan = self._borrow(self._pools.pinned, prod(shape) * dtype.itemsize)
        return array_at(
            StridedView(loan.address, dtype, shape, dense_strides(shape, dtype.itemsize)), loan
        )

    def new_tensor(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> DeviceTensor:
        """An unset tensor that owns its memory, to give away after `close`. Raises OutOfMemory."""
        memory = self._pools.ordered.allocate(prod(shape) * dtype.itemsize, self.stream)
        tensor = DeviceTensor.dense(self.stream.device, memory.address, dtype, shape, memory)
        self.wait_for(tensor)
        return tensor

    def wait_for(self, tensor: DeviceTensor) -> None:
        """Order the stream after the work that sets `tensor`, and hold it until `close`."""
        self._held.append(tensor)
        self._unrecorded = True
        if tensor.ready is not None and tensor.ready not in self._awaited:
            self._awaited.add(tensor.ready)
            self.stream.wait(tensor.ready)

    def fill(self, destination: DeviceTensor, value: object) -> None:
        """Set every element of a contiguous tensor, ahead of the copies not yet submitted."""
        if not destination.nbytes:
            return
        self.wait_for(destination)
        pattern = np.full(1, value, destination.dtype).tobytes()
        if len(pattern) == 8 and pattern[:4] == pattern[4:]:
            pattern = pattern[:4]
        if len(pattern) <= 4:
            self.stream.fill(destination.address, pattern, destination.nbytes // len(pattern))
            return
        # The driver has no eight-byte fill, so write one element and keep doubling it.
        staged, _ = self._staging(len(pattern))
        staged[:] = np.frombuffer(pattern, np.uint8)
        self.stream.copy(destination.address, _address(staged), len(pattern))
        done = len(pattern)
        while done < destination.nbytes:
            more = min(done, destination.nbytes - done)
            self.stream.copy(destination.address + done, destination.address, more)
            done += more

    def copy(
        self, destination: DeviceTensor | Array, source: Tensor, request: int = EVERY_REQUEST
    ) -> None:
        """Plan a copy of all the bytes, in row-major order. A host destination is contiguous."""
        if destination.nbytes != source.nbytes:
            raise ValueError(f"Cannot copy {source.nbytes} bytes into {destination.nbytes}.")
        offset = 0
        for part in buffers_of(source):
            if part.nbytes:
                self._plan(destination, offset, part, request)
                offset += part.nbytes

    def join(self, destination: DeviceTensor, sources: Sequence[Tensor]) -> None:
        """Plan to put `sources` end to end in `destination`. The nth serves request n."""
        if (total := sum([source.nbytes for source in sources])) != destination.nbytes:
            raise ValueError(f"Cannot copy {total} bytes into {destination.nbytes}.")
        self.wait_for(destination)
        local = destination.contiguous and destination.device is self.stream.device
        rows, offset = self._routes["device"].rows, 0
        for request, source in enumerate(sources):
            for part in (source,) if type(source) is DeviceTensor else buffers_of(source):
                if not (size := part.nbytes):
                    continue
                # The first case is only a short cut through the second.
                if (
                    local
                    and type(part) is DeviceTensor
                    and part.contiguous
                    and part.device is destination.device
                ):
                    self.wait_for(part)
                    rows.append((destination.address + offset, part.address, size, request))
                else:
                    self._plan(destination, offset, part, request)
                offset += size

    def needs_no_staging(self, array: Array) -> bool:
        """Whether it is pinned, and large enough that this was worth finding out."""
        return (
            array.nbytes >= LARGE_BYTES
            and array.flags.c_contiguous
            and is_pinned(self.stream.device, _address(array), array.nbytes)
        )

    def copy_pinned(self, destination: DeviceTensor, source: Array) -> None:
        """As `copy`, for an array from `pinned`, which needs no staging."""
        if source.nbytes:
            self.wait_for(destination)
            self._held.append(source)
            self._routes["pinned"].add(
                destination, 0, _address(source), source.nbytes, EVERY_REQUEST
            )

    def submit(self) -> Event:
        """Queue the planned copies. The event fires when they are done."""
        self._stage_uploads()
        self._stage_downloads()
        routes, self._routes = self._routes, defaultdict(CopyList)
        for route, pieces in routes.items():
            if pieces.rows:
                self._issue(route, pieces)
        self._done, self._unrecorded = self.stream.record(), False
        return self._done

    def finish(self) -> None:
        """Block until the submitted copies are done, and those to the host have arrived."""
        self._wait()
        for destination, staged in self._unstage:
            destination[:] = staged
        self._unstage.clear()

    def settle(self) -> None:
        """Wait for the stream, let go of the tensors, and return the blocks that nothing views.

        Work on other streams that uses memory from `on_device` or `pinned` must be over.
        """
        with suppress(ContextLost):  # Nothing runs on a lost device, so its memory is idle.
            self._wait()
        self._uploads, self._downloads, self._unstage, self._held = [], [], [], []
        self._awaited.clear()
        self._routes.clear()
        loans, self._loans = self._loans, []
        for pool, lease, still_viewed in loans:
            if still_viewed() is None:
                pool.give_back(lease)
            else:
                self._loans.append((pool, lease, still_viewed))

    def close(self) -> None:
        """As `settle`, and a block that is still viewed leaves its pool for good."""
        self.settle()
        while self._loans:
            pool, lease, still_viewed = self._loans.pop()
            if (loan := still_viewed()) is None:
                pool.give_back(lease)
            else:
                self._pools.disown(pool, lease, loan)

    def _wait(self) -> None:
        if self._unrecorded:
            self._done, self._unrecorded = self.stream.record(), False
        if self._done is not None:
            self._done.synchronize()
            self._done = None

    def _borrow(self, pool: BufferPool[Allocation], nbytes: int) -> "_Loan":
        lease = self._pools.take(pool, nbytes)
        loan = _Loan(lease.block)
        self._loans.append((pool, lease, weakref.ref(loan)))
        return loan

    def _plan(
        self,
        destination: DeviceTensor | Array,
        offset: int,
        source: DeviceTensor | Array,
        request: int,
    ) -> None:
        if isinstance(source, DeviceTensor):
            self.wait_for(source)
        if not isinstance(destination, DeviceTensor):
            target = destination.reshape(-1).view(np.uint8)[offset : offset + source.nbytes]
            if isinstance(source, DeviceTensor):
                self._downloads.append((target, source, request))
            else:
                target[:] = as_bytes(source)
            return
        self.wait_for(destination)
        device = self.stream.device
        if isinstance(source, DeviceTensor):
            local = destination.device is source.device is device
            route: _Route = "device" if local else (destination.device, source.device)
            self._routes[route].add(destination, offset, source, source.nbytes, request)
        elif self.needs_no_staging(source):
            self._held.append(source)
            pieces = self._host_route(destination, "pinned")
            pieces.add(destination, offset, _address(source), source.nbytes, request)
        else:
            self._uploads.append((destination, offset, source, request))

    def _host_route(self, tensor: DeviceTensor, route: _Route) -> CopyList:
        # Our kernels cannot reach another GPU, but a plain copy can.
        return self._routes[route if tensor.device is self.stream.device else "pageable"]

    def _staging(self, nbytes: int) -> tuple[Array, _Route]:
        """Pinned bytes, or with none to be had ordinary ones, which the driver stages itself."""
        route: _Route
        try:
            staging, route = self.pinned(np.dtype(np.uint8), (nbytes,)), "pinned"
        except OutOfMemory:
            staging, route = np.empty(nbytes, np.uint8), "pageable"
        self._held.append(staging)
        return staging, route

    def _stage_uploads(self) -> None:
        uploads, self._uploads = self._uploads, []
        if not uploads:
            return
        staging, route = self._staging(sum(source.nbytes for _, _, source, _ in uploads))
        base, start = _address(staging), 0
        for destination, offset, source, request in uploads:
            staging[start : start + source.nbytes] = as_bytes(source)
            pieces = self._host_route(destination, route)
            pieces.add(destination, offset, base + start, source.nbytes, request)
            start += source.nbytes

    def _stage_downloads(self) -> None:
        downloads, self._downloads = self._downloads, []
        if not downloads:
            return
        staging, route = self._staging(sum(source.nbytes for _, source, _ in downloads))
        base, start = _address(staging), 0
        for target, source, request in downloads:
            self._host_route(source, route).add(base + start, 0, source, source.nbytes, request)
            self._unstage.append((target, staging[start : start + source.nbytes]))
            start += source.nbytes

    def _issue(self, route: _Route, pieces: CopyList) -> None:
        destinations, sources, sizes, starts = pieces.coalesced()
        suits_kernel = route == "device" or (route == "pinned" and sizes.mean() < LARGE_BYTES)
        many = 0 < self._kernel_threshold <= len(sizes)
        if many and suits_kernel and self._launch(destinations, sources, sizes):
            return
        bounds = [*starts.tolist(), len(pieces.rows)]
        for index, joined in enumerate(
            zip(destinations.tolist(), sources.tolist(), sizes.tolist())
        ):
            if self._try_copy(route, *joined) is None:
                continue
            # Take it apart again, to find out whose fault that was.
            for destination, source, size, request in pieces.rows[
                bounds[index] : bounds[index + 1]
            ]:
                if error := self._try_copy(route, destination, source, size):
                    self.failed.setdefault(request, error)

    def _try_copy(
        self, route: _Route, destination: int, source: int, size: int
    ) -> CudaError | None:
        try:
            if isinstance(route, tuple):
                self.stream.copy_peer(destination, route[0], source, route[1], size)
            else:
                self.stream.copy(destination, source, size)
        except ContextLost:
            raise
        except CudaError as error:
            return error.with_traceback(None)  # Its frames would keep our loans alive.
        return None

    def _launch(self, destinations: Column, sources: Column, sizes: Column) -> bool:
        """False if the kernel cannot be used this time."""
        try:
            if (kernels := copy_kernels(self.stream.device)) is None:
                return False
            launch = kernels.plan(destinations, sources, sizes)
            staged, _ = self._staging(launch.table.nbytes)
            staged[:] = launch.table.view(np.uint8)
            table = self.on_device(staged.dtype, staged.shape)
            self.stream.copy(table.address, _address(staged), staged.nbytes)
            launch.run(self.stream, table.address)
        except ContextLost:
            raise
        except CudaError as error:
            _log.debug("Falling back to plain copies. %s", str(error))
            return False
        return True


class _Loan:
    """What every view of a pooled block refers to, so that we can tell when none is left."""

    def __init__(self, block: Allocation) -> None:
        self.block = block
        self.address = block.address


def buffers_of(source: Tensor) -> list[DeviceTensor | Array]:
    """The buffers that hold a tensor's bytes, in order."""
    if isinstance(source, Buffers):
        return [part for given in source.parts for part in buffers_of(given)]
    return [source if isinstance(source, DeviceTensor) else on_host(source)]


def _address(array: Array) -> int:
    return array.ctypes.data


def _start_if_contiguous(place: Place) -> int | None:
    if isinstance(place, int):
        return place
    return place.address if place.contiguous else None


def _runs(place: Place, nbytes: int) -> tuple[Column, int]:
    return (np.array([place], np.int64), nbytes) if isinstance(place, int) else place.runs()
