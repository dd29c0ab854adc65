"""Which calls go on together, counted in turns of the loop."""

import asyncio
from itertools import groupby

import greenroom as gr
from greenroom.server.kserve.grpc_bursts import Bursts
from greenroom.server.limits import Capacity, RequestPermit


async def groups(gaps, leaving=()):
    """Call n comes gaps[n] turns after the one before. Gives those let through in each turn."""
    capacity, passed, calls, turn = Capacity(gr.ServerLimits()), [], [], 0
    bursts = Bursts(capacity)

    async def call(number):
        RequestPermit(capacity)
        await bursts.join()
        passed.append((turn, number))

    for number, gap in enumerate([*gaps, 200]):
        for _ in range(gap):
            turn += 1
            await asyncio.sleep(0)
        if number - 1 in leaving:
            calls[-1].cancel()
        if number < len(gaps):
            calls.append(asyncio.create_task(call(number)))
    return [[number for _, number in group] for _, group in groupby(passed, lambda p: p[0])]


async def test_a_lone_call_goes_at_once_and_close_ones_go_together_in_order():
    assert await groups([0, 3, 3, 3, 200, 3]) == [[0], [1, 2, 3], [4, 5]]


async def test_steady_arrivals_cannot_hold_a_call_for_ever():
    assert await groups([3] * 20) == [[0], [*range(1, 17)], [17, 18, 19]]


async def test_a_cancelled_call_takes_no_other_with_it():
    assert await groups([0, 3, 3, 3], leaving=[2]) == [[0], [1, 3]]
