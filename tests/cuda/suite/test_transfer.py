"""The byte mover: its routes, how few calls it makes, and what it does when one fails."""

from contextlib import closing

import numpy as np
import pytest
from foreign import on_gpu, read
from raw_memory import host_view
from standin import INVALID_VALUE, LAUNCH_OUT_OF_RESOURCES

import greenroom_kernels as gk
from greenroom_runtime.tensors.gpu import GpuPools, Transfer, borrow
from greenroom_runtime.tensors.gpu.transfer import KERNEL_THRESHOLD, LARGE_BYTES
from greenroom_runtime.tensors.host import Buffers

U8 = np.dtype(np.uint8)


@pytest.fixture
def pools(device):
    """With no pooling, each buffer is its own allocation, so an overrun cannot hide."""
    with closing(GpuPools(device, pinned_bytes=0, device_bytes=0)) as made:
        yield made


@pytest.fixture
def transfer(pools, stream):
    with closing(Transfer(pools, stream)) as made:
        yield made


def pinned(array):
    view = host_view(gk.allocate_pinned(gk.get_device(0), array.nbytes))
    view[:] = array
    return view


def rows(rng, count, size=40):
    return [rng.integers(0, 256, size, np.uint8) for _ in range(count)]


def gather(transfer, sources):
    batch, start = transfer.on_device(U8, (sum(source.nbytes for source in sources),)), 0
    for request, source in enumerate(sources):
        transfer.copy(batch[start : start + source.nbytes], source, request)
        start += source.nbytes
    batch.ready = transfer.submit()
    return batch


class Calls:
    """Counts copies and launches from here on."""

    NAMES = ("cuMemcpyAsync", "cuLaunchKernel")

    def __init__(self, standin):
        self._count = lambda: [standin.count(name) for name in self.NAMES]
        self._before = self._count()

    def __call__(self):
        return tuple(now - before for now, before in zip(self._count(), self._before))


@pytest.mark.parametrize("threshold", [0, 1, KERNEL_THRESHOLD])
@pytest.mark.parametrize("round_", range(4))
def test_any_mix_of_sources_fills_a_padded_batch_and_comes_back(
    pools, stream, rng, threshold, round_
):
    def place(array):
        gpu = int(rng.integers(min(gk.device_count(), 2)))
        return array if rng.random() < 0.4 else borrow(on_gpu(array, gpu))

    arrays = [rng.integers(0, 999, (3, rng.integers(0, 12)), np.int16) for _ in range(9)]
    expected = np.full((27, 11), -7, np.int16)
    with closing(Transfer(pools, stream, threshold)) as transfer:
        batch = transfer.on_device(expected.dtype, expected.shape)
        transfer.fill(batch, -7)
        windows = [np.s_[3 * i : 3 * i + 3, : array.shape[1]] for i, array in enumerate(arrays)]
        for window, array in zip(windows, arrays):
            expected[window] = array
            cuts = np.sort(rng.integers(0, array.nbytes + 1, 2))
            parts = [place(part) for part in np.split(array.ravel().view(U8), cuts)]
            source = Buffers(parts, "INT16", array.shape) if rng.random() < 0.5 else place(array)
            transfer.copy(batch[window], source)
        batch.ready = transfer.submit()
        np.testing.assert_array_equal(read(batch), expected)

        back = [np.empty_like(array) for array in arrays]
        for window, array in zip(windows, back):
            transfer.copy(array, batch[window])
        transfer.submit()
        transfer.finish()
    assert [array.tolist() for array in back] == [array.tolist() for array in arrays]
    assert not transfer.failed


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("bool", 1), ("float16", -2), ("float32", 0.1), ("int64", -1), ("int64", 7), ("float64", 0.1)],
)
@pytest.mark.parametrize("count", [0, 1, 13])
def test_fill_takes_any_type(transfer, dtype, value, count):
    tensor = transfer.on_device(np.dtype(dtype), (count,))
    transfer.fill(tensor, value)
    tensor.ready = transfer.submit()
    np.testing.assert_array_equal(read(tensor), np.full(count, value, dtype))


def test_host_buffers_go_up_and_come_down_in_one_pinned_copy(standin, transfer, rng):
    arrays, calls = rows(rng, 30), Calls(standin)
    batch = gather(transfer, arrays)
    assert calls() == (1, 0)
    back = np.empty((30, 40), U8)
    for index, row in enumerate(back):
        transfer.copy(row, batch[index * 40 : index * 40 + 40], index)
    transfer.submit()
    transfer.finish()
    assert calls() == (2, 0)
    assert standin.count("pageable_copies") == 0
    np.testing.assert_array_equal(back, arrays)


def test_adjacent_device_buffers_are_one_copy(standin, transfer, rng):
    array = rng.integers(0, 256, 400, np.uint8)
    whole, calls = borrow(on_gpu(array)), Calls(standin)
    batch = gather(transfer, [whole[start : start + 20] for start in range(0, 400, 20)])
    assert calls() == (1, 0)
    np.testing.assert_array_equal(read(batch), array)


@pytest.mark.parametrize(
    ("count", "expected"),
    [(KERNEL_THRESHOLD - 1, (KERNEL_THRESHOLD - 1, 0)), (KERNEL_THRESHOLD, (1, 1))],
)
def test_the_kernel_takes_over_at_the_threshold(standin, transfer, rng, count, expected):
    arrays = rows(rng, count)
    sources, calls = [borrow(on_gpu(array)) for array in arrays], Calls(standin)
    batch = gather(transfer, sources)
    assert calls() == expected
    np.testing.assert_array_equal(read(batch), np.concatenate(arrays))


def test_a_large_pinned_buffer_is_not_staged(standin, transfer, pools, rng):
    arrays = rows(rng, 2, LARGE_BYTES)
    batch = gather(transfer, [pinned(array) for array in arrays])
    assert pools.pinned.lent_bytes == 0
    np.testing.assert_array_equal(read(batch), np.concatenate(arrays))


@pytest.mark.parametrize(
    ("function", "status"),
    [("cuLaunchKernel", LAUNCH_OUT_OF_RESOURCES), ("cuModuleLoadData", INVALID_VALUE)],
)
def test_plain_copies_stand_in_for_a_kernel_that_fails(standin, transfer, rng, function, status):
    arrays = rows(rng, 12)
    standin.fail(function, status)
    batch = gather(transfer, [borrow(on_gpu(array)) for array in arrays])
    assert standin.count(function) == 1
    assert not transfer.failed
    np.testing.assert_array_equal(read(batch), np.concatenate(arrays))


def test_with_no_pinned_memory_copies_go_direct(standin, transfer, rng):
    standin.limit_memory(pinned=True, more_bytes=0)
    arrays = rows(rng, 12)
    batch, back = gather(transfer, arrays), np.empty(480, U8)
    transfer.copy(back, batch)
    transfer.submit()
    transfer.finish()
    assert standin.count("pageable_copies") == 2
    np.testing.assert_array_equal(back, np.concatenate(arrays))


def test_a_failed_copy_fails_only_its_request_even_when_coalesced(standin, transfer, rng):
    array = rng.integers(0, 256, 60, np.uint8)
    whole = borrow(on_gpu(array))
    standin.fail_copies_from(whole.address + 25, 1)
    batch = gather(transfer, [whole[:20], whole[20:40], whole[40:]])
    assert list(transfer.failed) == [1]
    np.testing.assert_array_equal(read(batch[:20]), array[:20])
    np.testing.assert_array_equal(read(batch[40:]), array[40:])


def test_a_wrong_size_is_refused_before_anything_is_written(transfer):
    with pytest.raises(ValueError, match="5 bytes into 4"):
        transfer.copy(transfer.on_device(U8, (4,)), np.zeros(5, U8))


def test_pooled_memory_is_reused_within_its_limit(standin, device, stream, rng):
    pools = GpuPools(device, pinned_bytes=4096, device_bytes=4096)
    for size in (40, 40, 40, 1000, 40):
        arrays = rows(rng, 10, size)
        with closing(Transfer(pools, stream)) as transfer:
            np.testing.assert_array_equal(read(gather(transfer, arrays)), np.concatenate(arrays))
        for pool in (pools.pinned, pools.on_device):
            assert (pool.pooled_bytes, pool.lent_bytes) == (512, 0)
    assert standin.count("cuMemHostAlloc") == 2  # One for the pool, and one past its limit.


def test_idle_blocks_are_given_up_when_the_device_is_full(standin, device, stream):
    pools = GpuPools(device, pinned_bytes=0, device_bytes=1 << 20)
    standin.limit_memory(pinned=False, more_bytes=5000)
    for size in (4096, 2048):
        with closing(Transfer(pools, stream)) as transfer:
            transfer.on_device(U8, (size,))
    assert pools.on_device.pooled_bytes == 2048


def test_a_block_that_someone_still_views_is_never_lent_again(device, stream):
    pools = GpuPools(device, pinned_bytes=4096, device_bytes=4096)
    kept = []
    for value in range(3):
        with closing(Transfer(pools, stream)) as transfer:
            kept.append(gather(transfer, [np.full(8, value, U8)]))
    assert [read(tensor)[0] for tensor in kept] == [0, 1, 2]
    assert pools.on_device.lent_bytes == 0


def test_a_lost_device_raises_and_still_returns_the_memory(standin, transfer, pools, stream, rng):
    gather(transfer, rows(rng, 3))
    standin.crash(stream.handle)
    with pytest.raises(gk.ContextLost):
        gather(transfer, rows(rng, 3))
        transfer.finish()
    transfer.close()
    assert pools.pinned.lent_bytes == pools.on_device.lent_bytes == 0
