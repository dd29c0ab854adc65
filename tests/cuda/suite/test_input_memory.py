"""Where a GPU model's inputs are put: in place, in the memory it allows, or in its own buffer."""

import numpy as np
import pytest
from foreign import Foreign, increment, on_gpu
from raw_memory import download, host_view

import greenroom as gr
import greenroom_kernels as gk
from greenroom_actors.collector.gpu import collector as device_collector
from greenroom_runtime.tensors.gpu import upload
from serving import outcomes, serve, together

pytestmark = pytest.mark.usefixtures("foreign_models")

ARRAY = np.arange(12, dtype=np.uint8).reshape(4, 3)


class Echo(gr.Model):
    """Notes where its input was."""

    def __init__(self, *input_memory):
        self.input_memory = input_memory or ("device",)
        self.seen = []

    def execute(self, batch):
        x = batch["x"]
        if isinstance(x, Foreign):
            self.seen.append(("device", x.address))
        else:
            pinned = gk.is_pinned(gk.get_device(0), x.ctypes.data, x.nbytes)
            self.seen.append(("pinned" if pinned else "host", x.ctypes.data))
        return {"y": x}


def rows_of(whole, order=range(4)):
    if isinstance(whole, Foreign):
        return [whole.view(ARRAY, lambda array, row=row: array[row : row + 1]) for row in order]
    return [whole[row : row + 1] for row in order]


async def echo(model, rows, **options):
    async with serve(model, **together(len(rows)), **options) as handle:
        answers = [response["y"] for response in await outcomes(handle, rows)]
    return np.concatenate([y.numpy() if isinstance(y, Foreign) else y for y in answers]).tolist()


@pytest.mark.parametrize(
    ("order", "read_only", "in_place"),
    [
        ([0], True, True),
        ([0, 1, 2, 3], True, True),
        ([0, 1, 3], True, False),
        ([0, 1, 2, 3], False, False),
    ],
)
async def test_adjacent_rows_are_not_copied_for_a_model_that_only_reads(order, read_only, in_place):
    model, whole = Echo(), on_gpu(ARRAY)
    assert await echo(model, rows_of(whole, order), read_only=read_only) == ARRAY[order].tolist()
    assert (model.seen == [("device", whole.address)]) == in_place


@pytest.mark.two_gpus
async def test_rows_on_another_gpu_are_copied_even_for_a_model_that_only_reads():
    model, whole = Echo(), on_gpu(ARRAY, gpu=1)
    assert await echo(model, rows_of(whole), read_only=True) == ARRAY.tolist()
    assert model.seen[0][1] != whole.address


@pytest.mark.parametrize(
    ("source", "allowed", "kind", "in_place"),
    [
        ("host", ("device", "host"), "host", True),
        ("host", ("device", "pinned"), "device", False),
        ("pinned", ("device", "pinned"), "pinned", True),
        ("pinned", ("device",), "device", False),
    ],
)
async def test_any_allowed_memory_beats_a_copy(device, source, allowed, kind, in_place):
    whole = ARRAY.copy()
    if source == "pinned":
        whole = host_view(gk.allocate_pinned(device, ARRAY.nbytes)).reshape(ARRAY.shape)
        whole[:] = ARRAY
    model = Echo(*allowed)
    assert await echo(model, rows_of(whole), read_only=True) == ARRAY.tolist()
    assert model.seen[0][0] == kind
    assert (model.seen[0][1] == whole.ctypes.data) == in_place


@pytest.mark.parametrize("first", ["device", "pinned", "host"])
async def test_the_first_allowed_memory_is_used(first):
    model = Echo(first, "device")
    rows = [*rows_of(ARRAY, [0, 1]), *rows_of(on_gpu(ARRAY), [2, 3])]
    assert await echo(model, rows) == ARRAY.tolist()
    assert model.seen[0][0] == first


@pytest.mark.parametrize(("full", "kind"), [([False], "pinned"), ([False, True], "host")])
async def test_the_next_is_tried_when_one_is_full(standin, full, kind):
    for pinned in full:
        standin.limit_memory(pinned=pinned, more_bytes=0)
    model = Echo("device", "pinned", "host")
    assert await echo(model, rows_of(ARRAY)) == ARRAY.tolist()
    assert model.seen[0][0] == kind


async def test_an_unknown_memory_type_is_a_config_error():
    with pytest.raises(gr.ConfigError, match=r"input_memory.*'managed'"):
        await echo(Echo("managed"), [ARRAY])


class OwnBuffer(gr.Model):
    """Has one input buffer, which it is still scribbling on when it hands it out."""

    def load(self, instance):
        self.buffer = device_collector.framework.wrap(upload(ARRAY, 0))
        self.scribbler = gk.CudaStream(gk.get_device(0))

    def destination(self, name, shape, dtype):
        self.scribbler.fill(self.buffer.address, b"\xff", self.buffer.nbytes)
        return self.buffer, self.scribbler.record()

    def execute(self, batch):
        assert batch["x"] is self.buffer
        return {"y": increment(self.buffer)}


@pytest.mark.parametrize("place", [np.asarray, on_gpu])
async def test_the_models_buffer_is_filled_after_its_event_even_for_staged_batches(place):
    async with serve(OwnBuffer(), **together(4)) as model:
        responses = await outcomes(model, [place(np.full((1, 3), n, "u1")) for n in range(32)])
    answers = [y if place is np.asarray else y.numpy() for y in (r["y"] for r in responses)]
    assert [y.tolist() for y in answers] == [[[n + 1] * 3] for n in range(32)]


async def test_the_models_buffer_may_be_on_the_host(device, stream):
    pinned, elsewhere = gk.allocate_pinned(device, 12), gk.allocate_device(device, 12)
    buffer = host_view(pinned).reshape(ARRAY.shape)
    buffer[:] = 0

    class OnHost(Echo):
        def destination(self, name, shape, dtype):
            stream.copy(elsewhere.address, pinned.address, 12)
            return buffer, stream.record()

    assert await echo(OnHost(), rows_of(ARRAY)) == buffer.tolist() == ARRAY.tolist()
    assert not download(stream, elsewhere.address, 12).any()


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: on_gpu(ARRAY[:3]),
        lambda: on_gpu(ARRAY.astype(np.int8)),
        lambda: on_gpu(ARRAY).view(ARRAY, lambda array: array[::-1]),
        lambda: "a buffer",
    ],
    ids=["shape", "type", "strides", "not a tensor"],
)
async def test_a_wrong_buffer_is_refused_before_it_is_written(wrong):
    class Wrong(Echo):
        def destination(self, name, shape, dtype):
            return wrong()

    async with serve(Wrong()) as model:
        with pytest.raises(gr.ModelError, match=r"destination for input 'x'.*shape \[4, 3\]"):
            await model.infer({"x": ARRAY})
