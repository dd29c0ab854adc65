"""The driver wrapper: devices, streams, allocations and the sorting of errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from raw_memory import download, host_view, upload

import greenroom_kernels as gk
from greenroom_kernels import bindings


def test_bytes_go_through_pinned_and_device_memory_and_back(device, stream, rng):
    there, back = gk.allocate_pinned(device, 1000), gk.allocate_pinned(device, 1000)
    memory = gk.allocate_device(device, 1000)
    host_view(there)[:] = rng.integers(0, 256, 1000)
    stream.copy(memory.address, there.address, 1000)
    other = gk.CudaStream(device)
    other.wait(stream.record())
    other.copy(back.address, memory.address, 1000)
    other.synchronize()
    assert (host_view(back) == host_view(there)).all()


@pytest.mark.parametrize("pattern", [b"a", b"ab", b"abcd"])
def test_fill_repeats_its_pattern(device, stream, pattern):
    memory = gk.allocate_device(device, 5 * len(pattern))
    stream.fill(memory.address, pattern, 5)
    assert download(stream, memory.address, memory.nbytes).tobytes() == pattern * 5


@pytest.mark.two_gpus
def test_peer_copy(device, stream):
    other = gk.get_device(1)
    source = upload(gk.CudaStream(other), np.arange(50, dtype=np.uint8))
    target = gk.allocate_device(device, 50)
    stream.copy_peer(target.address, device, source.address, other, 50)
    assert download(stream, target.address, 50).tolist() == list(range(50))


def test_any_thread_can_call_and_keeps_its_own_context(stream):
    def use():
        memory = upload(stream, np.arange(4, dtype=np.uint8))
        return download(stream, memory.address, 4).tolist(), int(bindings.call("cuCtxGetCurrent"))

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(use).result() == ([0, 1, 2, 3], 0)


def test_pinned_memory_is_told_from_other_memory(device):
    pinned, memory = gk.allocate_pinned(device, 100), gk.allocate_device(device, 100)
    pageable = np.zeros(100, np.uint8)
    assert gk.is_pinned(device, pinned.address + 10, 90)
    assert not gk.is_pinned(device, pageable.ctypes.data, 100)
    assert not gk.is_pinned(device, memory.address, 100)


def test_an_empty_allocation_has_an_address(device):
    assert gk.allocate_device(device, 0).address
    assert gk.allocate_pinned(device, 0).address


def test_ordered_memory_outlives_its_allocator(device, stream):
    memory = gk.OrderedAllocator(device, 1 << 20).allocate(3, stream)
    stream.fill(memory.address, b"x", 3)
    assert download(stream, memory.address, 3).tobytes() == b"xxx"


def test_ordered_memory_never_blocks(standin, device, stream):
    memory = gk.OrderedAllocator(device, 0).allocate(3, stream)
    standin.problems()
    memory.free()
    assert standin.count("blocked_main_thread") == 0


def test_a_missing_device_is_named():
    with pytest.raises(gk.CudaUnavailable, match=rf"no cuda:99.*sees {gk.device_count()} GPU"):
        gk.get_device(99)


def test_out_of_memory_gives_the_size_and_spares_the_device(loaded_standin, device):
    if loaded_standin:
        loaded_standin.limit_memory(pinned=False, more_bytes=1 << 20)
    with pytest.raises(gk.OutOfMemory, match="1,125,899,906,842,624 bytes of device memory"):
        gk.allocate_device(device, 1 << 50)
    assert gk.allocate_device(device, 64).address
    assert device.fault is None


def test_a_sticky_error_is_remembered_and_spares_other_devices(standin, device, stream):
    memory = gk.allocate_device(device, 8)
    standin.crash(stream.handle)
    with pytest.raises(gk.ContextLost, match=r"cuda:0.*ILLEGAL_ADDRESS.*restart"):
        stream.synchronize()
    with pytest.raises(gk.ContextLost):
        gk.allocate_device(device, 8)
    memory.free()
    assert "ILLEGAL_ADDRESS" in device.fault
    assert gk.allocate_device(gk.get_device(1), 8).address


def test_waiting_for_the_whole_device_waits_for_a_capture_to_end(device):
    with ThreadPoolExecutor(1) as pool:
        with device.capturing:
            waiting = pool.submit(device.synchronize)
            with pytest.raises(TimeoutError):
                waiting.result(0.05)
        waiting.result(10)
