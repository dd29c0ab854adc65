"""Puts each of a batch's inputs where a GPU model wants it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import greenroom_kernels as cuda
from greenroom_actors.collector.gather import Copier, coalesced, make_batch_input, pad_into
from greenroom_actors.collector.host import copy_failed
from greenroom_actors.collector.layout import BatchLayout, Shape
from greenroom_actors.core.errors import Error, WrongReturn
from greenroom_runtime.tensors.gpu import DeviceTensor, Transfer
from greenroom_runtime.tensors.gpu.transfer import EVERY_REQUEST, buffers_of
from greenroom_runtime.tensors.host import Array, Tensor, as_tensor

MEMORY_TYPES = ("device", "pinned", "host")

Supplier = Callable[[str, Shape, np.dtype[Any]], Any]
Place = DeviceTensor | Array


class _InputParts:
    """One input's parts, a request each unless it is `shared`, and the shape that they make."""

    def __init__(
        self, parts: Sequence[Tensor], shape: Shape, pad_value: object = None, shared: bool = False
    ) -> None:
        self.parts, self.shape, self.dtype = parts, shape, parts[0].dtype
        self.shared = shared
        uneven = pad_value is not None and any(part.shape[1:] != shape[1:] for part in parts)
        self.pad_value = pad_value if uneven else None

    def request(self, position: int) -> int:
        return EVERY_REQUEST if self.shared else position

    def windows(self, destination: DeviceTensor) -> list[DeviceTensor]:
        """Where each part goes."""
        windows, start = [], 0
        flat = destination.reshape((destination.nbytes // self.dtype.itemsize,))
        for part in self.parts:
            if self.pad_value is None:
                stop = start + part.nbytes // self.dtype.itemsize
                windows.append(flat[start:stop])
            else:
                stop = start + part.shape[0]
                windows.append(destination[(slice(start, stop), *map(slice, part.shape[1:]))])
            start = stop
        return windows


class DeviceInputs:
    """One batch's inputs. They are complete when `ready` fires."""

    ready: cuda.Event

    def __init__(
        self, layout: BatchLayout, memory: tuple[str, ...], copier: Copier, transfer: Transfer
    ) -> None:
        self.transfer = transfer
        self.awaits_destinations = False
        self._layout = layout
        self._memory = memory
        self._copier = copier
        self._placed: dict[str, Place] = {}
        self._supplied: dict[str, object] = {}  # The model's own objects, which it gets back.
        self._by_request: list[tuple[_InputParts, DeviceTensor]] = []

    def gather(self, payloads: Sequence[Mapping[str, Tensor]], supplier: Supplier | None) -> None:
        layout = self._layout
        for name in payloads[0]:
            shared = not layout.has_rows(name)
            parts = [payload[name] for payload in (payloads[:1] if shared else payloads)]
            shape = layout.gathered_shape(name, [part.shape for part in parts])
            given = _InputParts(parts, shape, layout.padded.get(name), shared)
            self._place(name, given, layout.model_shape(name, shape), supplier)
        for spec in layout.batch_inputs:
            made = make_batch_input(spec, payloads)
            self._place(
                spec.target_name, _InputParts([made], made.shape, None, True), made.shape, supplier
            )
        self._submit()
        if self.transfer.failed:
            self._zero_failed_rows()

    def move_to_destinations(self, supplier: Supplier) -> None:
        """For a batch that was gathered before the model could be asked for its buffers."""
        self.awaits_destinations = False
        for name, placed in self._placed.items():
            whole = _InputParts([placed], placed.shape, shared=True)
            if (destination := self._ask(supplier, name, whole, placed.shape)) is not None:
                self._write(destination, whole)
                self._placed[name] = destination
        self._submit()

    def for_model(self, wrap: Callable[[DeviceTensor], object]) -> dict[str, object]:
        return {
            name: self._supplied[name]
            if name in self._supplied
            else (wrap(placed) if isinstance(placed, DeviceTensor) else placed)
            for name, placed in self._placed.items()
        }

    def failures(self) -> dict[int, Error] | None:
        failed = self.transfer.failed
        return {position: copy_failed("An input", failed[position]) for position in failed} or None

    def drop(self) -> None:
        """Let go of every view, so that the transfer can tell which blocks the model has kept."""
        self._placed, self._supplied, self._by_request = {}, {}, []

    def _submit(self) -> None:
        self.ready = self.transfer.submit()
        if error := self.transfer.failed.get(EVERY_REQUEST):
            raise error

    def _place(
        self, name: str, given: _InputParts, seen_as: Shape, supplier: Supplier | None
    ) -> None:
        # A GPU cannot hold Python objects, and it is the host that reads a shape tensor.
        host_only = given.dtype.hasobject or name in self._layout.shape_tensors
        memory = ("host",) if host_only else self._memory
        placed = self._ask(supplier, name, given, seen_as) if supplier else None
        if placed is not None:
            self._write(placed.reshape(given.shape), given)
        elif (placed := self._in_place(given, memory)) is None:
            placed = self._allocate(given, memory)
            self._write(placed, given)
        self._placed[name] = placed.reshape(seen_as)

    def _ask(self, supplier: Supplier, name: str, given: _InputParts, shape: Shape) -> Place | None:
        """The model's own buffer for this input, if it has one. Later copies wait for its event."""
        if given.dtype.hasobject or (answer := supplier(name, shape, given.dtype)) is None:
            return None
        buffer, event = answer if isinstance(answer, tuple) else (answer, None)
        destination = _as_destination(name, buffer, given.dtype, shape, self.transfer.stream.device)
        # A torch event has no handle until it is first recorded.
        if event := getattr(event, "cuda_event", event):
            self.transfer.stream.wait(event)
            if not isinstance(destination, DeviceTensor):
                self.transfer.stream.synchronize()
        self._supplied[name] = buffer
        return destination

    def _in_place(self, given: _InputParts, memory: tuple[str, ...]) -> Place | None:
        """A view of the callers' own memory, if it is already just what the model may have."""
        if not self._layout.read_only or given.pad_value is not None:
            return None
        device = self.transfer.stream.device
        arrays = [part for part in given.parts if isinstance(part, np.ndarray)]
        if len(arrays) < len(given.parts):
            return self._in_place_on_device(given) if "device" in memory else None
        if memory == ("device",) or (view := coalesced(arrays, given.shape)) is None:
            return None
        allowed = "host" in memory or cuda.is_pinned(device, view.ctypes.data, view.nbytes)
        return view if allowed else None

    def _in_place_on_device(self, given: _InputParts) -> DeviceTensor | None:
        device = self.transfer.stream.device
        run: list[DeviceTensor] = []
        for buffer in (b for part in given.parts for b in buffers_of(part) if b.nbytes):
            if not isinstance(buffer, DeviceTensor) or buffer.device is not device:
                return None
            if not buffer.contiguous or (
                run and buffer.address != run[-1].address + run[-1].nbytes
            ):
                return None
            run.append(buffer)
        if not run or run[0].address % given.dtype.itemsize:
            return None
        view = DeviceTensor.dense(device, run[0].address, given.dtype, given.shape, run)
        if len(run) > 1 and not cuda.within_one_allocation(device, view.address, view.nbytes):
            return None
        for buffer in run:
            self.transfer.wait_for(buffer)
        return view

    def _allocate(self, given: _InputParts, memory: tuple[str, ...]) -> Place:
        allocators: dict[str, Callable[[np.dtype[Any], Shape], Place]] = {
            "device": self.transfer.on_device,
            "pinned": self.transfer.pinned,
            "host": lambda dtype, shape: np.empty(shape, dtype),
        }
        for kind in memory[:-1]:
            try:
                return allocators[kind](given.dtype, given.shape)
            except MemoryError:
                continue
        return allocators[memory[-1]](given.dtype, given.shape)

    def _write(self, destination: Place, given: _InputParts) -> None:
        transfer = self.transfer
        if not destination.nbytes:
            return
        if not isinstance(destination, DeviceTensor):
            self._assemble(destination, given, self._download(given))
        elif (staging := self._staging(given)) is not None:
            self._assemble(staging, given, given.parts)
            transfer.copy_pinned(destination, staging)
        elif given.shared:
            transfer.copy(destination, given.parts[0])
        else:
            self._by_request.append((given, destination))
            if given.pad_value is None:
                transfer.join(destination, given.parts)
                return
            transfer.fill(destination, given.pad_value)
            for position, window in enumerate(given.windows(destination)):
                transfer.copy(window, given.parts[position], position)

    def _staging(self, given: _InputParts) -> Array | None:
        """Pinned memory in which to build the whole input, if it all comes from pageable memory."""
        for part in given.parts:
            for buffer in (part,) if isinstance(part, np.ndarray) else buffers_of(part):
                if isinstance(buffer, DeviceTensor) or self.transfer.needs_no_staging(buffer):
                    return None
        try:
            return self.transfer.pinned(given.dtype, given.shape)
        except cuda.OutOfMemory:
            return None

    def _assemble(self, destination: Array, given: _InputParts, parts: Sequence[Tensor]) -> None:
        if given.pad_value is None:
            self._copier.copy(destination, parts)
        else:
            pad_into(destination, parts, given.pad_value)

    def _download(self, given: _InputParts) -> list[Tensor]:
        """The parts on the host. Those that were on a GPU come down together."""
        parts = list(given.parts)
        fetched: dict[int, Array] = {}
        for position, part in enumerate(parts):
            if any(isinstance(buffer, DeviceTensor) for buffer in buffers_of(part)):
                parts[position] = fetched[position] = np.empty(part.shape, part.dtype)
                self.transfer.copy(fetched[position], part, given.request(position))
        if fetched:
            self._submit()
            self.transfer.finish()
        for position in fetched.keys() & self.transfer.failed.keys():
            fetched[position][...] = 0
        return parts

    def _zero_failed_rows(self) -> None:
        """What a failed copy leaves behind is some earlier request's data."""
        for given, destination in self._by_request:
            windows = given.windows(destination)
            for window in (windows[position] for position in self.transfer.failed):
                self.transfer.copy(window, np.zeros(window.nbytes, np.uint8))
        self._submit()


def _as_destination(
    name: str, buffer: Any, dtype: np.dtype[Any], shape: Shape, device: cuda.Device
) -> Place:
    tensor: Tensor | None = None
    # Borrowing a strided torch tensor would copy it, and the model would never see what we wrote.
    if hasattr(buffer, "__dlpack__") and getattr(buffer, "is_contiguous", lambda: True)():
        tensor = as_tensor(buffer)
    if tensor is not None and (tensor.dtype, tensor.shape) == (dtype, shape):
        if isinstance(tensor, DeviceTensor) and tensor.contiguous and tensor.device is device:
            return tensor
        if isinstance(tensor, np.ndarray) and tensor.flags.c_contiguous and tensor.flags.writeable:
            return tensor
    got = f"{tensor.dtype} {list(tensor.shape)}" if tensor is not None else type(buffer).__name__
    raise WrongReturn(
        f"The model's destination for input {name!r} cannot be used ({got}). Return a contiguous, "
        f"writable {dtype} tensor of shape {list(shape)}, on {device} or the host."
    )
