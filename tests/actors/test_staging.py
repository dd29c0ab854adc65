"""A plain model's next batch is handed to its thread early, where that changes nothing."""

import asyncio

import pytest

import greenroom as gr
from support import Gate, batching, rows, serving, until


def send(model, values, **options):
    return [asyncio.create_task(model.infer(rows(value), **options)) for value in values]


@pytest.mark.parametrize(
    ("options", "call", "count", "handed_over"),
    [
        ({}, {}, 7, 4),
        ({}, {}, 3, 2),
        ({}, {"queue_timeout": 60}, 7, 2),
        ({"priority_levels": 2}, {}, 7, 2),
        ({"default_queue_policy": gr.QueuePolicy(max_queue_size=9)}, {}, 7, 2),
    ],
)
async def test_only_a_full_batch_that_nothing_could_change_is_staged(
    options, call, count, handed_over
):
    gate = Gate()
    async with serving(gate, batching(2, **options)) as (engine, model):
        calls = send(model, range(count), **call)
        await gate.entered()
        assert engine.stats().models["m"].running == handed_over
        gate.open()
        assert [r["y"].item() for r in await asyncio.gather(*calls)] == list(range(0, 2 * count, 2))


@pytest.mark.parametrize(("cancelled", "second"), [([2], [[3]]), ([2, 3], [])])
async def test_a_request_cancelled_while_staged_never_runs(cancelled, second):
    gate = Gate()
    async with serving(gate, batching(2)) as (_, model):
        calls = send(model, range(5))
        await gate.entered()
        for value in cancelled:
            calls[value].cancel()
        await asyncio.sleep(0)
        gate.open()
        await asyncio.gather(*calls, return_exceptions=True)
    assert gate.members == [[0, 1], *second, [4]]


async def test_a_staged_batch_moves_to_an_instance_that_falls_idle():
    gate = Gate()

    def model(batch):
        return gate(batch) if batch["x"].item() == 0 else {"y": batch["x"] * 2}

    async with serving(model, batching(1, instances=2)) as (_, handle):
        slow, *others = send(handle, range(6))
        await until(lambda: all(call.done() for call in others))
        assert not slow.done()
        gate.open()
        assert [r["y"].item() for r in await asyncio.gather(slow, *others)] == [0, 2, 4, 6, 8, 10]
