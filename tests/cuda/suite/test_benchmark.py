"""The benchmark runs only on a real GPU, so check here that its driver calls are sound."""

import runpy
from contextlib import closing
from pathlib import Path

import numpy as np
from foreign import on_gpu, read

from greenroom_runtime.tensors.gpu import GpuPools, borrow, upload

BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "gpu_gather.py"


def test_every_timed_gather_makes_the_same_batch(device, stream, rng):
    driver_gathers = runpy.run_path(str(BENCHMARK))["driver_gathers"]
    array = rng.integers(0, 256, (9, 33), np.uint8)
    sources = [borrow(on_gpu(row)) for row in array]
    batch = upload(array, 0)
    with closing(GpuPools(device, pinned_bytes=4096, device_bytes=4096)) as pools:
        gathers = driver_gathers(stream, pools, sources, batch)
        assert len(gathers) >= 3
        for name, gather in gathers.items():
            stream.fill(batch.address, b"\0", batch.nbytes)
            device.synchronize()
            gather()
            np.testing.assert_array_equal(read(batch), array, name)
