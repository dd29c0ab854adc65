"""The collector of an instance that runs on a GPU.

Inputs go up on one stream, so that they can overlap the batch before. The model runs on a second,
which also carries its outputs away. Only worker threads ever wait for the device.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import greenroom_kernels as cuda
from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.collector.gather import Copier
from greenroom_actors.collector.gpu.inputs import MEMORY_TYPES, DeviceInputs, Supplier
from greenroom_actors.collector.gpu.outputs import DeviceOutputs
from greenroom_actors.collector.layout import BatchLayout
from greenroom_actors.collector.splitting import split_returned
from greenroom_actors.core.batch import make_batch
from greenroom_actors.core.errors import ConfigError, DeviceLost, Error
from greenroom_actors.core.job import Job
from greenroom_actors.core.model import InstanceInfo, Model, is_async, overrides
from greenroom_actors.core.response import Response
from greenroom_runtime.tensors.gpu import DeviceTensor, GpuPools, Transfer
from greenroom_runtime.tensors.gpu.framework import Framework, PyTorch
from greenroom_runtime.tensors.gpu.tensor import reading_on
from greenroom_runtime.tensors.gpu.transfer import copy_kernels

PINNED_POOL_BYTES = 256 * 2**20
DEVICE_POOL_BYTES = 256 * 2**20

framework: Framework = PyTorch()

# PyTorch keeps memory and workspaces for each stream that it has seen, so a model's stream is never
# destroyed. The next instance takes it over, and there are never more than once ran together.
_idle_streams: defaultdict[cuda.Device, list[cuda.CudaStream]] = defaultdict(list)


def resolve_devices(device: str) -> list[str]:
    """The devices that "cuda:N", "cuda:all" or "auto" stands for. Raises ConfigError."""
    if device == "auto" and (not cuda.device_count() or framework.problem()):
        return ["cpu"]
    every = device in ("auto", "cuda:all")
    try:
        indices = range(max(cuda.device_count(), 1)) if every else [int(device.partition(":")[2])]
        found = [cuda.get_device(index) for index in indices]
    except cuda.CudaError as error:
        raise ConfigError(
            f"An instance group asks for {device!r}. {error} To run without one, use "
            "device='cpu' or 'auto'."
        ) from error
    for gpu in found:
        if gpu.fault:
            raise ConfigError(
                f"An instance group asks for {device!r}, but it was lost. {gpu.fault}"
            )
    return [str(gpu) for gpu in found]


class _Resources:
    """What an instance holds on its GPU. Slow to make, so it is made on a worker thread."""

    def __init__(self, device: cuda.Device) -> None:
        copy_kernels(device)  # Compile now, not in the middle of some later batch.
        self.pools = GpuPools(
            device, pinned_bytes=PINNED_POOL_BYTES, device_bytes=DEVICE_POOL_BYTES
        )
        self.uploads = cuda.CudaStream(device)
        try:
            self.compute = _idle_streams[device].pop()
        except IndexError:
            self.compute = cuda.CudaStream(device)
        # The model's `load` ran on the default stream, and its weights may still be on their way.
        self.compute.wait(cuda.Event(device, cuda.DEFAULT_STREAM))

    def close(self) -> None:
        self.pools.close()
        self.uploads.close()
        if not self.compute.device.fault:
            _idle_streams[self.compute.device].append(self.compute)


class DeviceCollector(Collector):
    waits = True

    def __init__(self, layout: BatchLayout, model: Model, instance: InstanceInfo) -> None:
        self._memory = _allowed_memory(model)
        if "device" in self._memory and (problem := framework.problem()):
            raise ConfigError(f"A model on {instance.device} gets torch tensors, but {problem}")
        self._layout = layout
        self._device = cuda.get_device(int(instance.device.partition(":")[2]))
        self._supplier: Supplier | None = (
            model.destination if overrides(model, "destination") else None
        )
        # The loop's thread is shared, so such a model computes on the default stream.
        self._on_loop = is_async(model.execute)
        self._copier = Copier()
        self._made: _Resources | None = None
        self._lock = threading.Lock()
        self._spent: list[Transfer] = []

    def collect(self, job: Job) -> Collected:
        # A staged batch is collected while the model is running, which must then be left alone.
        early = job.claim is not None
        if not early:
            self._reclaim()
        transfer = Transfer(self._resources.pools, self._resources.uploads)
        inputs = DeviceInputs(self._layout, self._memory, self._copier, transfer)
        try:
            inputs.gather(job.payloads, None if early else self._supplier)
            inputs.awaits_destinations = early and self._supplier is not None
            if self._on_loop:
                transfer.finish()
            batch = make_batch(job, inputs.for_model(self._wrap))
        except BaseException:
            inputs.drop()
            transfer.close()
            raise
        return Collected(batch, inputs.failures(), inputs)

    def call(self, execute: Callable[[Any], Any], collected: Collected) -> Any:
        self._reclaim()
        inputs: DeviceInputs = collected.leases
        if inputs.awaits_destinations and self._supplier is not None:
            inputs.move_to_destinations(self._supplier)
            collected.batch.update(inputs.for_model(self._wrap))
        self._resources.compute.wait(inputs.ready)
        with self._computing():
            return execute(collected.batch)

    def split(
        self, job: Job, collected: Collected, returned: Any, partial: bool
    ) -> tuple[list[Any], bool]:
        with closing(Transfer(self._resources.pools, self._resources.compute)) as transfer:
            outputs = DeviceOutputs(transfer)
            if self._on_loop:
                self._follow_default_stream()
            with self._computing():
                results, _ = split_returned(self._layout, job, returned, partial, outputs.cut)
            outputs.deliver(results)
        return results, all(type(result) is Response for result in results)

    def diagnose(self, error: Error) -> Error:
        # PyTorch raises a plain RuntimeError for a sticky error, so ask the driver.
        with suppress(cuda.CudaError):
            self._wait_for_model()
        if self._device.fault is None:
            return error
        lost = DeviceLost(f"{self._device} was lost. {self._device.fault}")
        lost.__cause__ = error.__cause__ or error
        return lost

    def release(self, collected: Collected) -> None:
        inputs: DeviceInputs = collected.leases
        collected.batch = collected.leases = None
        with suppress(cuda.ContextLost):
            self._wait_for_model()
        inputs.drop()
        inputs.transfer.settle()
        self._spent.append(inputs.transfer)

    def close(self) -> None:
        self._reclaim()
        self._copier.close()
        if self._made is not None:
            self._made.close()
            self._made = None

    @property
    def _resources(self) -> _Resources:
        with self._lock:
            if self._made is None:
                self._made = _Resources(self._device)
            return self._made

    @contextmanager
    def _computing(self) -> Iterator[None]:
        stream = self._resources.compute
        with self._device, framework.use(stream), reading_on(stream):
            yield

    def _wrap(self, tensor: DeviceTensor) -> object:
        with self._device:
            return framework.wrap(tensor)

    def _follow_default_stream(self) -> None:
        self._resources.compute.wait(cuda.Event(self._device, cuda.DEFAULT_STREAM))

    def _wait_for_model(self) -> None:
        if self._on_loop:
            self._follow_default_stream()
        self._resources.compute.synchronize()

    def _reclaim(self) -> None:
        """Take back the blocks that were still viewed at `release`, by what the model returned.

        This must come before the model runs again. After that, a block with no view left could
        still be in use by a kernel.
        """
        while self._spent:
            self._spent.pop().close()


def _allowed_memory(model: Model) -> tuple[str, ...]:
    allowed = model.input_memory
    if isinstance(allowed, str) or not allowed or not set(allowed) <= set(MEMORY_TYPES):
        raise ConfigError(
            f"input_memory must list one or more of {list(MEMORY_TYPES)}, not {allowed!r}."
        )
    return tuple(allowed)
