import random
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import greenroom as gr
from greenroom_actors.schedulers.sequence.snapshot import Snapshot, decode, encode
from support import rows, serving

VERSION_1 = Path(__file__).parent / "snapshot-v1.bin"


def config(data_type="FP32", max_batch_size=4):
    state = gr.State("before", "after", data_type, [1])
    settings = gr.SequenceBatching(state=[state])
    return gr.ModelConfig(max_batch_size=max_batch_size, sequence_batching=settings)


def summer(batch):
    (request,) = batch.requests
    request.state["steps"] = (*request.state.get("steps", ()), request.start)
    total = batch["before"] + batch["x"]
    return {"y": total, "after": total, "starts": np.array([request.state["steps"]])}


async def test_a_sequence_carries_on_in_another_engine():
    async with serving(summer, config()) as (_, model):
        await model.infer(rows(1), sequence_id=1, start=True)
        await model.infer(rows(2), sequence_id=1)
        saved = await model.snapshot(1)
        assert (await model.infer(rows(10), sequence_id=1, end=True))["y"].item() == 13
    async with serving(summer, config()) as (_, model), model.sequence(resume=saved) as sequence:
        assert await sequence.snapshot() == saved
        response = await sequence.infer(rows(3))
        assert response["y"].item() == 6 and response["starts"].tolist() == [[True, False, False]]
        assert decode(await sequence.snapshot()).tensors["before"].tolist() == [6]


async def test_a_stored_version_1_snapshot_still_opens():
    snapshot = decode(VERSION_1.read_bytes())
    assert snapshot.state["nested"] == {1: [None, 2.5, b"\0", "é"], (2, 3): {True}}
    assert snapshot.state["words"].tolist() == [b"a", b""]
    assert snapshot.state["count"] == 7 and type(snapshot.state["count"]) is np.int16
    assert torch.equal(snapshot.state["hidden"], torch.ones(2, dtype=torch.bfloat16))
    async with serving(summer, config(max_batch_size=0)) as (_, model):
        async with model.sequence(resume=VERSION_1.read_bytes()) as sequence:
            assert (await sequence.infer({"x": np.ones(1, "f")}))["y"].tolist() == [4]


async def test_a_snapshot_must_match_the_models_state():
    async with serving(summer, config("FP64")) as (_, model):
        with pytest.raises(gr.InvalidRequest, match=r"is FP32 of shape \[1\].* is FP64"):
            model.sequence(resume=VERSION_1.read_bytes())
        with pytest.raises(gr.InvalidRequest, match=r"implicit state \[\]"):
            model.sequence(resume=encode(Snapshot({}, {})))


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize("value", [object(), 2**70, looped(), np.array([object()]), 1j])
def test_a_value_that_the_format_cannot_hold_is_named(value):
    with pytest.raises(gr.InvalidRequest, match="cannot be saved"):
        encode(Snapshot({}, {"key": value}))


def test_foreign_newer_and_damaged_data_are_told_apart():
    good = VERSION_1.read_bytes()
    for data, message in [
        ("text", "is bytes"),
        (good.replace(b"\n", b"\r\n"), "binary mode"),
        (good[:19] + b"\2" + good[20:], "format version 2"),
        (good[:-1], "cut short"),
    ]:
        with pytest.raises(gr.InvalidRequest, match=message):
            decode(data)


def test_no_body_makes_the_decoder_raise_anything_else():
    good, chooser, refused = VERSION_1.read_bytes(), random.Random(0), 0
    for _ in range(3000):
        body = bytearray(good[27:])
        body[chooser.randrange(len(body))] = chooser.randrange(256)
        try:
            decode(good[:23] + zlib.crc32(body).to_bytes(4, "little") + body)
        except gr.InvalidRequest:
            refused += 1
    assert 1000 < refused < 3000


async def test_a_resumed_sequence_can_end_at_once_and_a_failed_start_cannot_be_saved():
    def model(batch):
        if 13 in batch["x"]:
            raise ValueError
        return {"y": batch["x"], "after": batch["before"]}

    async with serving(model, config()) as (_, handle), handle.sequence() as sequence:
        with pytest.raises(gr.ModelError):
            await sequence.infer(rows(13))
        with pytest.raises(gr.InvalidRequest, match="first step failed"):
            await sequence.snapshot()
        await sequence.infer(rows(1))
        async with handle.sequence(resume=await sequence.snapshot()) as resumed:
            assert (await resumed.end())["y"].shape == (0, 1)
