"""Times the gather of scattered GPU buffers into one batch, against the other ways to do it.

    python3 benchmarks/gpu_gather.py

A time is the median, in microseconds, from the first call on the host until the batch is complete
on the device. So it includes our planning and our table's upload, and each peer's argument lists.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

import greenroom_kernels as gk
from greenroom_kernels.bindings import driver
from greenroom_runtime.tensors.gpu import DeviceTensor, GpuPools, Transfer, borrow

CASES = [(4, 4096), (8, 4096), (32, 256), (32, 4096), (32, 602_112), (256, 4096), (1024, 1021)]
"""Buffers, and the bytes in each."""
WARM_UPS, ROUNDS = 20, 200

Gather = Callable[[], object]


def driver_gathers(
    stream: gk.CudaStream, pools: GpuPools, sources: list[DeviceTensor], batch: DeviceTensor
) -> dict[str, Gather]:
    """Each way to fill `batch` that needs no PyTorch. Each returns when the device is done."""
    api, size, count = driver(), sources[0].nbytes, len(sources)

    def ours(threshold: int) -> None:
        with closing(Transfer(pools, stream, threshold)) as transfer:
            transfer.join(batch, sources)
            transfer.submit()

    def one_by_one() -> None:
        with stream.device:
            for index, source in enumerate(sources):
                api.cuMemcpyAsync(batch.address + index * size, source.address, size, stream.handle)
        stream.synchronize()

    def batched() -> None:
        attributes = api.CUmemcpyAttributes()
        attributes.srcAccessOrder = api.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        to = [api.CUdeviceptr(batch.address + index * size) for index in range(count)]
        origins = [api.CUdeviceptr(source.address) for source in sources]
        arguments = to, origins, [size] * count, count, [attributes], [0], 1, stream.handle
        stream.device.call("cuMemcpyBatchAsync", *arguments)
        stream.synchronize()

    gathers: dict[str, Gather] = {
        "our kernel": lambda: ours(1),
        "our plain copies": lambda: ours(0),
        "cuMemcpyAsync each": one_by_one,
    }
    if api.CUDA_VERSION >= 13000:  # In CUDA 12 it is missing, or takes other arguments.
        gathers["cuMemcpyBatchAsync"] = batched
    return gathers


def median_microseconds(gather: Gather) -> float:
    times = []
    for _ in range(WARM_UPS + ROUNDS):
        start = time.perf_counter_ns()
        gather()
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times[WARM_UPS:]) / 1000


def measure(
    torch: Any, stream: gk.CudaStream, pools: GpuPools, count: int, size: int
) -> dict[str, float]:
    data = torch.from_numpy(
        np.random.default_rng(0).integers(0, 256, (count, size + 512), np.uint8)
    )
    parts = [row.cuda()[:size] for row in data]  # With gaps, so that none can be coalesced.
    expected = torch.cat(parts)
    batch = torch.empty_like(expected)
    *sources, destination = borrowed = [borrow(tensor) for tensor in (*parts, batch)]
    for tensor in borrowed:
        tensor.ready = None  # The device is idle before each run, and no peer waits for events.
    gathers = driver_gathers(stream, pools, sources, destination)
    gathers["torch.cat"] = lambda: (torch.cat(parts, out=batch), torch.cuda.synchronize())
    times = {}
    for name, gather in gathers.items():
        batch.zero_()
        torch.cuda.synchronize()
        times[name] = median_microseconds(gather)
        if not torch.equal(batch, expected):
            raise SystemExit(f"{name} gave the wrong bytes for {count} buffers of {size}.")
    return times


def main() -> None:
    try:
        device = gk.get_device(0)
    except gk.CudaUnavailable as error:
        raise SystemExit(str(error)) from None
    import torch

    stream = gk.CudaStream(device)
    pools = GpuPools(device, pinned_bytes=2**24, device_bytes=2**24)
    print(f"{device.name}, PyTorch {torch.__version__}: median microseconds for one batch")
    for case, (count, size) in enumerate(CASES):
        times = measure(torch, stream, pools, count, size)
        if case == 0:
            print(f"{'buffers':>8}{'bytes':>9}" + "".join(f"{name:>20}" for name in times))
        print(f"{count:>8}{size:>9}" + "".join(f"{value:>20.1f}" for value in times.values()))


if __name__ == "__main__":
    main()
