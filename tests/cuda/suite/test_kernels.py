"""The compiled gather and batch-copy kernels, against NumPy."""

import numpy as np
import pytest
from raw_memory import download, host_view, upload

import greenroom_kernels as gk

GUARD = 0xEE
SIZES = {
    "tiny": lambda rng: rng.integers(1, 6, 300),
    "around a chunk": lambda rng: rng.integers(14, 35, 100),
    "one": lambda rng: np.array([1]),
    "large": lambda rng: np.array([40_000, 16_384, 12_304, 12_303, 50_001]),
    "large among small": lambda rng: rng.permutation([70_000, *rng.integers(1, 200, 40)]),
}


def run(stream, destinations, sources, sizes):
    columns = (np.array(column, np.int64) for column in (destinations, sources, sizes))
    launch = gk.CopyKernels(stream.device).plan(*columns)
    table = upload(stream, launch.table)
    launch.run(stream, table.address)
    stream.synchronize()


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("name", ["gather", "batch_copy"])
def test_kernels_compile_once_to_a_cubin(name, architecture):
    cubin = gk.compile_copy_kernel(name, architecture)
    assert cubin.startswith(b"\x7fELF")
    assert gk.compile_copy_kernel(name, architecture) is cubin


def test_a_compile_error_carries_the_log():
    with pytest.raises(gk.CompileError, match=r'(?s)broken\.cu.*"nope" is undefined'):
        gk.compile_cubin("broken.cu", "__global__ void f() { nope(); }", "sm_90")


@pytest.mark.parametrize("gaps", [False, True], ids=["gather", "batch_copy"])
@pytest.mark.parametrize("alignment", [1, 4, 16])
@pytest.mark.parametrize("case", SIZES)
def test_every_byte_arrives_and_no_other_is_touched(stream, rng, case, alignment, gaps):
    sizes = SIZES[case](rng)
    if alignment > 1:
        sizes = -(-sizes // alignment) * alignment
    skips = rng.integers(0, 16, len(sizes)) * alignment
    # Each source ends where its allocation does, so a read past it is out of bounds.
    data = [rng.integers(0, 256, total, np.uint8) for total in skips + sizes]
    sources = [upload(stream, array) for array in data]
    spaces = rng.integers(0, 20, len(sizes)) * alignment * gaps
    offsets = np.cumsum(spaces + sizes) - sizes + 3 * alignment
    expected = np.full(offsets[-1] + sizes[-1] + 5, GUARD, np.uint8)
    target = upload(stream, expected)
    for offset, skip, array in zip(offsets, skips, data, strict=True):
        expected[offset : offset + len(array) - skip] = array[skip:]

    run(stream, target.address + offsets, [s.address for s in sources] + skips, sizes)

    np.testing.assert_array_equal(download(stream, target.address, target.nbytes), expected)


def test_more_copies_than_a_grid_has_rows(stream, rng):
    data = rng.integers(0, 256, 70_000, np.uint8)
    source, target = upload(stream, data), upload(stream, data)
    offsets = np.arange(len(data))
    run(stream, target.address + offsets[::-1], source.address + offsets, np.ones(len(data)))
    np.testing.assert_array_equal(download(stream, target.address, len(data)), data[::-1])


def test_kernels_read_pinned_memory(device, stream):
    pinned, target = gk.allocate_pinned(device, 64), gk.allocate_device(device, 64)
    host_view(pinned)[:] = np.arange(64)
    halves = np.array([0, 32])
    run(stream, target.address + halves, pinned.address + halves[::-1], [32, 32])
    assert download(stream, target.address, 64).tolist() == [*range(32, 64), *range(32)]


@pytest.mark.parametrize("gap", [0, 16], ids=["gather", "batch_copy"])
def test_stores_are_16_bytes_wide_even_from_a_misaligned_source(standin, device, stream, gap):
    source = upload(stream, np.zeros(40_001, np.uint8))
    target = gk.allocate_device(device, 40_016)
    destinations = [target.address, target.address + 20_000 + gap]
    run(stream, destinations, [source.address, source.address + 20_001], [20_000, 20_000])
    assert standin.count("wide_stores") == 40_000 // 16


@pytest.mark.two_gpus
def test_each_device_gets_code_for_its_own_architecture():
    stream = gk.CudaStream(gk.get_device(1))
    source, target = (upload(stream, np.full(8, value, np.uint8)) for value in (1, 0))
    run(stream, [target.address], [source.address], [8])
    assert download(stream, target.address, 8).all()


def test_an_empty_copy_is_refused_before_it_reaches_the_kernel(stream):
    with pytest.raises(ValueError, match="positive"):
        run(stream, [0, 8], [16, 32], [8, 0])
