import asyncio
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import greenroom as gr
import probes
from greenroom_actors.collector import gather
from greenroom_runtime.tensors.dtypes import numpy_type
from support import Gate, batching, rows, serving

NUMERIC = [f"{kind}{bits}" for kind in ("UINT", "INT") for bits in (8, 16, 32, 64)]
NUMERIC += ["BOOL", "FP16", "FP32", "FP64", "BF16"]


async def run(requests, model=None, **config):
    """Send the requests as one batch. Gives that batch, and each response or error."""
    seen = []

    def watched(batch):
        seen.append(dict(batch))
        return model(batch) if model else {"y": batch["x"]}

    async with serving(watched, batching(64, config=config)) as (_, handle):
        results = await asyncio.gather(*map(handle.infer, requests), return_exceptions=True)
    assert len(seen) == 1
    return seen[0], results


@pytest.mark.parametrize("name", [*NUMERIC, "BYTES"])
async def test_every_data_type_makes_the_round_trip(name):
    values = np.array([[b"", b"\0a"], [b"b\0", "é".encode()], [b"c", b"d"]], object)
    if name != "BYTES":
        values = np.arange(6).reshape(3, 2).astype(numpy_type(name))
    specs = {"inputs": [gr.Input("x", name, [2])], "outputs": [gr.Output("y", name, [2])]}
    _, (first, second) = await run([{"x": values[:1]}, {"x": values[1:]}], **specs)
    assert first["y"].dtype == values.dtype
    assert first["y"].tolist() + second["y"].tolist() == values.tolist()


async def test_text_becomes_bytes_and_other_objects_are_refused():
    texts = [np.array([["é"]]), np.array([["é"]], object), np.array([[1]], object)]
    batch, results = await run([{"x": text} for text in texts])
    assert batch["x"].tolist() == [["é".encode()]] * 2
    assert isinstance(results[2], gr.InvalidRequest) and "one is a int" in str(results[2])


@pytest.mark.parametrize("width", [6, 200_000, 1_500_000])
async def test_any_memory_layout_is_gathered_at_any_size(width):
    base = np.random.default_rng(0).random((4, width), np.float32)
    parts = [base[:1], base[1:3, ::-1], np.asfortranarray(base[2:]), base[3:].astype(">f4")]
    batch, responses = await run([{"x": part} for part in parts])
    np.testing.assert_array_equal(batch["x"], np.concatenate(parts))
    for part, response in zip(parts, responses):
        np.testing.assert_array_equal(response["y"], part)


@pytest.mark.parametrize("seed", range(20))
def test_a_copy_split_over_threads_equals_concatenation(seed, monkeypatch):
    monkeypatch.setattr(gather, "THREADED_BYTES", 0)
    rng = np.random.default_rng(seed)
    parts = [
        rng.random((rng.integers(0, 9), 6))[:, :: rng.choice([1, -1])] for _ in range(seed + 1)
    ]
    expected = np.concatenate(parts)
    copier = gather.Copier(threads=1 + seed % 4)
    copier.copy(destination := np.empty_like(expected), parts)
    copier.close()
    np.testing.assert_array_equal(destination, expected)


async def test_a_request_may_come_in_several_buffers_and_a_wrong_size_fails_alone():
    data = np.arange(8, dtype=np.int32)
    raw = data.tobytes()
    chunks = [raw[:3], b"", memoryview(raw)[3:16], torch.from_numpy(data[4:])]
    requests = [
        gr.Buffers(chunks, "INT32", [2, 4]),
        gr.Buffers([raw[:15]], "INT32", [1, 4]),
        data[None, :4],
    ]
    batch, (whole, short, plain) = await run([{"x": x} for x in requests])
    assert batch["x"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]
    assert whole["y"].shape == (2, 4) and plain["y"].tolist() == [[0, 1, 2, 3]]
    assert isinstance(short, gr.InvalidRequest) and "hold 15 bytes" in str(short)


async def test_empty_inputs_keep_their_rows():
    batch, responses = await run([{"x": np.zeros((count, 0))} for count in (1, 2)])
    assert batch["x"].shape == (3, 0)
    assert [response["y"].shape for response in responses] == [(1, 0), (2, 0)]


@pytest.mark.parametrize("count", [1, 3])
async def test_only_a_read_only_model_sees_the_callers_memory(count):
    whole = np.arange(12.0).reshape(3, 4)
    requests = [{"x": whole[i : i + 1]} for i in range(count)]
    batch, responses = await run(requests, read_only=True)
    assert np.shares_memory(batch["x"], whole) and not batch["x"].flags.writeable
    assert batch["x"].tolist() == whole[:count].tolist() and whole.flags.writeable
    assert not np.shares_memory(responses[0]["y"], whole)

    def overwrite(batch):
        batch["x"][...] = -1
        return {"y": batch["x"]}

    await run(requests, overwrite)
    assert whole.min() == 0


async def test_slices_with_a_gap_are_copied_even_for_a_read_only_model():
    whole = np.arange(12.0).reshape(3, 4)
    batch, _ = await run([{"x": whole[:1]}, {"x": whole[2:]}], read_only=True)
    assert batch["x"].tolist() == whole[::2].tolist()


@pytest.mark.parametrize("sizes", [(1, 1), (2, 1), (3,)])
async def test_a_response_owns_its_memory(sizes):
    buffer = np.zeros((sum(sizes), 2))
    _, responses = await run([rows(*range(n)) for n in sizes], lambda batch: {"y": buffer})
    arrays = [response["y"] for response in responses]
    assert all(array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(array, buffer) for array in arrays)


async def test_nothing_keeps_inputs_or_batches_alive_after_the_call():
    references = []

    def model(batch):
        references.append(weakref.ref(output := batch["x"] + 1))
        return {"y": output}

    async with serving(model, batching()) as (_, handle):
        inputs = rows(1)
        references.append(weakref.ref(inputs["x"]))
        response = await handle.infer(inputs)
        del inputs
        await asyncio.sleep(0.05)
        gc.collect()
        assert [reference() for reference in references] == [None, None]
        assert response["y"].item() == 2


async def test_pooled_memory_is_reused_unless_the_model_keeps_it():
    addresses, kept = [], []

    def model(batch):
        addresses.append(batch["x"].ctypes.data)
        if batch["x"][0, 0] == 2:
            kept.append(batch["x"])
        return {"y": batch["x"][:, :1]}

    async with serving(model, batching()) as (_, handle):
        for value in range(5):
            await handle.infer({"x": np.full((1, 300_000), value, np.float32)})
        pool = probes.collector(handle).pool
    assert addresses[0] == addresses[1] == addresses[2] != addresses[3] == addresses[4]
    assert (kept[0] == 2).all()
    assert (pool.lent_bytes, pool.pooled_bytes) == (0, 0)


async def test_changing_the_inputs_dict_after_the_call_begins_changes_nothing():
    gate = Gate()
    async with serving(gate, batching(1)) as (_, model):
        inputs, calls = {}, []
        for value in range(3):
            inputs.update(rows(value))
            calls.append(asyncio.create_task(model.infer(inputs)))
            await asyncio.sleep(0)
        inputs.clear()
        gate.open()
        assert [response["y"].item() for response in await asyncio.gather(*calls)] == [0, 2, 4]


async def test_outputs_come_back_in_the_library_of_the_first_input():
    values = [torch.ones(1, 2, requires_grad=True), np.ones((1, 2), np.float32)]
    _, (from_torch, from_numpy) = await run([{"x": value} for value in values])
    assert torch.equal(from_torch["y"], torch.ones(1, 2)) and type(from_numpy["y"]) is np.ndarray
    batch, (response,) = await run([{"x": torch.full((1, 2), 1.5, dtype=torch.bfloat16)}])
    assert batch["x"].dtype == ml_dtypes.bfloat16 and response["y"].dtype == torch.bfloat16
    assert response["y"].tolist() == [[1.5, 1.5]]


async def test_each_request_of_a_batch_gets_only_the_outputs_it_named():
    def model(batch):
        return {"label": batch["x"], "scores": -batch["x"]}

    async with serving(model, batching()) as (engine, handle):
        names = ["label"], ["scores"], None, ["typo"]
        calls = (handle.infer(rows(1), outputs=chosen) for chosen in names)
        *responses, error = await asyncio.gather(*calls, return_exceptions=True)
        assert engine.stats().models["m"].batches == 1
    assert [list(r) for r in responses] == [["label"], ["scores"], ["label", "scores"]]
    assert isinstance(error, gr.ModelError) and "'typo'" in str(error)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ({"y": np.zeros((1, 2))}, "as FP64, but its config says FP32"),
        ({"y": np.zeros((1, 3), "f")}, r"shape \[1, 3\], not \[-1, 2\]"),
        ({"z": np.zeros((1, 2), "f")}, "without the output 'y'"),
    ],
)
async def test_outputs_are_checked_against_the_config(returned, message):
    _, (error,) = await run([rows(0)], lambda _: returned, outputs=[gr.Output("y", "FP32", [2])])
    with pytest.raises(gr.ModelError, match=message):
        raise error


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({}, {}, "'x' is missing"),
        (rows(1) | {"z": np.ones(1)}, {}, "no input 'z'"),
        (rows(1, dtype="d"), {}, "must be FP32, but it is FP64"),
        ({"x": np.ones(1, "f")}, {}, r"shape \[-1, 1\].*has \[1\]"),
        (rows(), {}, "0 rows"),
        (rows(*range(9)), {}, "9 rows, and max_batch_size allows 1 to 8"),
        ({"x": [[1.0]]}, {}, "it is a list"),
        (np.ones((1, 1)), {}, "mapping of name to array"),
        (rows(1), {"outputs": ["z"]}, "no output 'z'"),
        (rows(1), {"outputs": "y"}, "list of one or more names"),
        (rows(1), {"priority": -1}, "priority"),
        (rows(1), {"queue_timeout": float("nan")}, "queue_timeout"),
        (rows(1), {"queue_timeout": 0}, "above 0"),
        (rows(1), {"request_id": "x" * 257}, "257 characters"),
        (rows(1), {"request_id": "#1"}, "engine's own"),
        (rows(1), {"sequence_id": 1}, "no sequence_batching"),
    ],
)
async def test_a_bad_request_is_refused_with_its_cause(inputs, options, message):
    specs = {"inputs": [gr.Input("x", "FP32", [1])], "outputs": [gr.Output("y", "FP32", [1])]}
    async with serving(lambda batch: {"y": batch["x"]}, batching(config=specs)) as (_, model):
        await model.infer(rows(1))  # The quick check of a shape seen before must not let it in.
        with pytest.raises(gr.InvalidRequest, match=message):
            await model.infer(inputs, **options)
        assert (await model.infer(rows(2)))["y"].item() == 2


@pytest.mark.parametrize("data_type", ["INT32", "FP32"])
async def test_ragged_inputs_batch_inputs_and_scattered_outputs(data_type):
    expected = {
        "BATCH_ELEMENT_COUNT": [4, 0, 3],
        "BATCH_ACCUMULATED_ELEMENT_COUNT": [4, 4, 7],
        "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": [0, 4, 4, 7],
        "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": [0, 0, 0, 0],
        "BATCH_ITEM_SHAPE": [[2], [2], [0], [3]],
        "BATCH_ITEM_SHAPE_FLATTEN": [2, 2, 0, 3],
    }
    parts = [np.arange(4).reshape(2, 2), np.zeros((1, 0), int), np.arange(4, 7)[None]]
    batch, responses = await run(
        [{"x": part} for part in parts],
        inputs=[gr.Input("x", "INT64", [-1], allow_ragged_batch=True)],
        outputs=[gr.Output("y", "INT64", [-1])],
        batch_input=[gr.BatchInput(kind, kind, data_type, "x") for kind in expected],
        batch_output=[gr.BatchOutput("y", "x")],
    )
    assert batch["x"].tolist() == list(range(7))
    assert {kind: batch[kind].tolist() for kind in expected} == expected
    assert {batch[kind].dtype for kind in expected} == {numpy_type(data_type)}
    assert [response["y"].tolist() for response in responses] == [part.tolist() for part in parts]


async def test_padding_and_trimming_in_two_dimensions():
    images = [np.ones((1, 20, 19)), np.ones((2, 19, 20))]
    batch, responses = await run(
        [{"x": image} for image in images],
        lambda batch: {"y": batch["x"][..., None], "boxes": np.zeros((3, 7))},
        inputs=[gr.Input("x", "FP64", [-1, -1], pad_value=-1)],
        outputs=[gr.Output("y", "FP64", [-1, -1, 1]), gr.Output("boxes", "FP64", [-1], trim=False)],
    )
    assert batch["x"].shape == (3, 20, 20) and (batch["x"] == -1).sum() == 60
    for image, response in zip(images, responses):
        np.testing.assert_array_equal(response["y"], image[..., None])
        assert response["boxes"].shape == (len(image), 7)


async def test_an_output_that_cannot_be_trimmed_names_the_remedy():
    _, (error,) = await run(
        [{"x": np.ones((1, 4))}],
        lambda batch: {"y": batch["x"][:, ::2]},
        inputs=[gr.Input("x", "FP64", [-1], pad_value=0)],
        outputs=[gr.Output("y", "FP64", [-1])],
    )
    assert isinstance(error, gr.ModelError) and "trim=False" in str(error)


async def test_reshape_changes_what_the_model_sees_but_not_the_caller():
    batch, (response, _) = await run(
        [rows(1), rows(2, 3)],
        inputs=[gr.Input("x", "FP32", [1], reshape=[])],
        outputs=[gr.Output("y", "FP32", [1], reshape=[])],
    )
    assert batch["x"].shape == (3,) and response["y"].shape == (1, 1)


async def test_a_model_without_a_batch_dimension_takes_any_tensor_whole():
    async with serving(lambda batch: {"y": batch["x"].sum(), "x": batch["x"]}) as (_, model):
        for x in np.array(2.0), np.ones((3, 2)):
            response = await model.infer({"x": x})
            assert response["y"].shape == () and response["y"] == x.sum()
            assert response["x"].shape == x.shape
