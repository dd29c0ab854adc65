"""The stand-in catches planted faults. Without this, its silence elsewhere would mean nothing."""

import numpy as np
import pytest
from raw_memory import build_kernel, download, host_view, upload
from standin import INVALID_VALUE, ptx

import greenroom_kernels as gk
from greenroom_kernels import bindings

MOVE = """
extern "C" __global__ void move(uint4* to, const uint4* from, unsigned step) {
  to[threadIdx.x * step] = from[threadIdx.x];
}
"""
SEEDS = range(12)


@pytest.fixture
def move(device):
    kernel = build_kernel(device, "move", "QQI", MOVE)
    return lambda stream, to, source, threads, step=1: kernel.launch(
        stream, 1, threads, to, source, step
    )


def found(standin, words):
    return any(words in problem for problem in standin.problems())


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_event_wait_is_a_race_on_every_seed(standin, device, waits):
    for seed in SEEDS:
        standin.reset(seed)
        writer, reader = gk.CudaStream(device), gk.CudaStream(device)
        first, second = gk.allocate_device(device, 64), gk.allocate_device(device, 64)
        writer.fill(first.address, b"\1", 64)
        if waits:
            reader.wait(writer.record())
        reader.copy(second.address, first.address, 64)
        assert found(standin, "race") != waits


def test_the_seed_decides_the_order_of_unordered_work(standin, device):
    def winner(seed):
        standin.reset(seed)
        memory = gk.allocate_device(device, 1)
        streams = [gk.CudaStream(device), gk.CudaStream(device)]
        for value, stream in enumerate(streams):
            stream.fill(memory.address, bytes([value]), 1)
        assert found(standin, "race")
        return download(streams[0], memory.address, 1)[0]

    winners = [winner(seed) for seed in SEEDS]
    assert set(winners) == {0, 1}
    assert winners == [winner(seed) for seed in SEEDS]


def test_a_pinned_source_rewritten_in_flight_is_caught_on_every_seed(standin, device, stream):
    for seed in SEEDS:
        standin.reset(seed)
        pinned, memory = gk.allocate_pinned(device, 64), gk.allocate_device(device, 64)
        stream.copy(memory.address, pinned.address, 64)
        done = stream.record()
        host_view(pinned)[3] += 1
        done.synchronize()
        assert found(standin, "rewritten")


def test_freeing_memory_that_is_in_use_is_caught_on_every_seed(standin, device, stream):
    for seed in SEEDS:
        standin.reset(seed)
        memory = gk.allocate_device(device, 64)
        stream.fill(memory.address, b"\0", 64)
        memory.free()
        assert found(standin, "use after free")


def test_an_ordered_free_that_overtakes_a_use_is_caught(standin, device, stream):
    allocator = gk.OrderedAllocator(device, 0)
    memory = allocator.allocate(64, stream)
    stream.synchronize()
    stream.fill(memory.address, b"\0", 64)
    standin.run_ready()
    memory.free()
    assert found(standin, "race")


def test_reading_unset_memory_is_caught(standin, device, stream):
    memory = gk.allocate_device(device, 64)
    stream.fill(memory.address, b"\0", 63)
    download(stream, memory.address, 64)
    assert found(standin, "unset")


def test_a_copy_past_the_end_is_refused(standin, device, stream):
    memory = upload(stream, np.zeros(64, np.uint8))
    with pytest.raises(gk.CudaError, match="INVALID_VALUE"):
        download(stream, memory.address + 1, 64)
    assert found(standin, "out of bounds")


@pytest.mark.parametrize(
    ("offset", "threads", "problem"), [(0, 5, "out of bounds"), (4, 1, "misaligned")]
)
def test_a_faulty_kernel_loses_the_device(standin, stream, move, offset, threads, problem):
    source, target = (upload(stream, np.zeros(64, np.uint8)) for _ in range(2))
    with pytest.raises(gk.ContextLost):  # Either call may be the first to see it.
        move(stream, target.address, source.address + offset, threads)
        stream.synchronize()
    assert found(standin, problem)


def test_two_threads_that_write_one_byte_are_a_race(standin, stream, move):
    source, target = (upload(stream, np.zeros(64, np.uint8)) for _ in range(2))
    move(stream, target.address, source.address, 2, step=0)
    assert found(standin, "wrote a byte twice")


def test_a_kernel_cannot_reach_another_device_or_pageable_memory(standin, stream, move):
    target = upload(stream, np.zeros(64, np.uint8))
    pageable = np.zeros(80, np.uint8)
    other = upload(gk.CudaStream(gk.get_device(1)), pageable)
    for source, problem in [
        (other.address, "another device"),
        (-(-pageable.ctypes.data // 16) * 16, "not device or pinned"),
    ]:
        move(stream, target.address, source, 1)
        assert found(standin, problem)
        standin.reset(0)


def test_a_call_with_no_context_is_caught(standin):
    with pytest.raises(gk.CudaError, match="INVALID_CONTEXT"):
        bindings.call("cuMemAlloc", 64)
    assert found(standin, "no context")


def test_parameters_that_do_not_match_the_kernel_are_caught(standin, device, stream):
    with pytest.raises(gk.CudaError):
        build_kernel(device, "move", "QQ", MOVE).launch(stream, 1, 1, 0, 0)
    assert found(standin, "bad launch")


def test_leaks_are_visible(standin, device):
    before = standin.live()
    held = [gk.allocate_device(device, 10), gk.allocate_pinned(device, 20), gk.CudaStream(device)]
    held.append(held[-1].record())
    assert np.subtract(standin.live(), before).tolist() == [10, 20, 1, 1]


def test_an_injected_fault_hits_only_the_chosen_call(standin, device):
    standin.fail("cuMemAlloc", INVALID_VALUE, skip=1, times=1)
    gk.allocate_device(device, 1)
    with pytest.raises(gk.CudaError):
        gk.allocate_device(device, 1)
    gk.allocate_device(device, 1)
    assert standin.count("cuMemAlloc") == 3


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("cells[id] = id; out[id] = cells[63 - id];", "race in shared memory"),
        ("if (id) cells[id] = id; __syncthreads(); out[id] = cells[63 - id];", "unset shared"),
        ("cells[id + 4] = id; __syncthreads(); out[id] = cells[id + 4];", "overrun"),
        ("if (id != 3) out[id] = __shfl_xor_sync(~0u, id, 1);", "a warp parted"),
    ],
)
def test_a_fault_among_a_blocks_threads(standin, device, stream, body, problem):
    head = (
        'extern "C" __global__ void k(int* out) { __shared__ int cells[64]; int id = threadIdx.x;'
    )
    out = gk.allocate_device(device, 256)
    build_kernel(device, "k", "Q", head + body + "}").launch(stream, 1, 64, out.address)
    assert found(standin, problem)


@pytest.mark.parametrize(
    "line",
    [
        "add.f64 %fd1, %fd2, %fd3;",
        "sin.approx.f32 %f1, %f2;",
        "atom.global.add.u32 %r1, [%rd1], 1;",
    ],
)
def test_ptx_that_is_not_modelled_is_refused(line):
    with pytest.raises(NotImplementedError):
        ptx.translate(f".target sm_90\n.entry k()\n{{\n{line}\n}}")
