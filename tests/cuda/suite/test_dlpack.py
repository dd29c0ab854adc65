"""Tensors in and out through DLPack. Capsules are checked against NumPy's and PyTorch's."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from foreign import on_gpu, read

from greenroom_runtime.tensors.gpu import borrow, upload
from greenroom_runtime.tensors.gpu.dlpack import HOST, StridedView, make_capsule, read_capsule
from greenroom_runtime.tensors.gpu.tensor import MAX_RUNS
from greenroom_runtime.tensors.host import on_host

TYPES = ["bool", "uint8", "int16", "int64", "float16", "float32", "float64", ml_dtypes.bfloat16]


@pytest.mark.parametrize("dtype", TYPES)
def test_pytorch_reads_our_capsules_and_we_read_its(dtype):
    import torch

    array = np.arange(24).reshape(2, 3, 4).astype(dtype)[:, 1:, ::2]
    layout = StridedView(array.ctypes.data, array.dtype, array.shape, array.strides)
    tensor = torch.utils.dlpack.from_dlpack(make_capsule(layout, (HOST, 0), array))
    assert str(tensor.dtype) == f"torch.{array.dtype.name}"
    assert tensor.double().tolist() == array.astype(float).tolist()
    assert read_capsule(tensor.__dlpack__()) == layout


def test_a_capsule_holds_its_owner_for_as_long_as_its_consumer_lives():
    import torch

    array = np.zeros(4, np.int32)
    alive = weakref.ref(array)
    capsule = make_capsule(
        StridedView(array.ctypes.data, array.dtype, (4,), (4,)), (HOST, 0), array
    )
    tensor = torch.utils.dlpack.from_dlpack(capsule)
    del array, capsule
    assert alive() is not None
    del tensor
    assert alive() is None


def test_a_type_that_is_not_served_is_refused():
    with pytest.raises(ValueError, match="not served"):
        read_capsule(np.zeros(2, np.complex64).__dlpack__())


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (3, 5)])
def test_a_round_trip_keeps_shape_and_contents(rng, shape):
    array = rng.random(shape).astype(np.float32)
    np.testing.assert_array_equal(on_host(borrow(on_gpu(array))), array, strict=True)
    np.testing.assert_array_equal(read(upload(np.asarray(array), 0)), array, strict=True)


@pytest.mark.parametrize(
    "pick",
    [
        lambda a: a[1:3],
        lambda a: a[:, 1:4],
        lambda a: a.transpose(2, 0, 1),
        lambda a: a[::-1, :, ::2],
        lambda a: np.broadcast_to(a[:1], (3, 5, 6)),
    ],
    ids=["rows", "columns", "transposed", "reversed", "broadcast"],
)
def test_a_strided_tensor_is_read_in_row_major_order(pick):
    array = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
    np.testing.assert_array_equal(on_host(borrow(on_gpu(array).view(array, pick))), pick(array))


def test_slices_and_reshapes_are_views():
    array = np.arange(24, dtype=np.int32).reshape(4, 6)
    tensor = borrow(on_gpu(array))
    np.testing.assert_array_equal(on_host(tensor[1:3, :4]), array[1:3, :4])
    np.testing.assert_array_equal(read(tensor[2:].reshape((3, 4))), array[2:].reshape(3, 4))
    with pytest.raises(ValueError, match="no view"):
        tensor[:, :2].reshape((8,))


def test_a_borrowed_tensor_keeps_its_producer_alive():
    given = on_gpu(np.ones(3))
    alive = weakref.ref(given)
    tensor = borrow(given)
    del given
    gc.collect()
    assert on_host(tensor).tolist() == [1, 1, 1]
    del tensor
    assert alive() is None


def test_borrowing_does_not_wait_for_the_producer(standin):
    given = on_gpu(np.ones(3))
    standin.hold(given.stream.handle)
    before = standin.count("blocked_main_thread")
    borrow(given)
    assert standin.count("blocked_main_thread") == before
    assert standin.problems() == []


def test_a_tensor_in_too_many_pieces_is_refused():
    array = np.zeros(1, np.uint8)
    scattered = on_gpu(array).view(array, lambda a: np.broadcast_to(a, (MAX_RUNS + 1,)))
    with pytest.raises(ValueError, match="make it contiguous"):
        borrow(scattered)


def test_an_export_that_would_need_a_copy_is_refused():
    tensor = upload(np.ones(2), 0)
    for options in ({"copy": True}, {"dl_device": (HOST, 0)}):
        with pytest.raises(BufferError):
            tensor.__dlpack__(**options)
