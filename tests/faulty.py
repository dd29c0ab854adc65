"""Everything awkward that a model can raise, and a check that a model survives it all."""

import asyncio

import numpy as np
import pytest

import greenroom as gr
from support import rows


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit

    __repr__ = __str__


class UnprintableRefusal(Unprintable, gr.InvalidRequest):
    pass


class Unpicklable(Exception):
    def __reduce__(self):
        raise SystemExit


class Falsy(Exception):
    def __bool__(self):
        return False


KINDS = [
    BaseException,
    SystemExit,
    KeyboardInterrupt,
    asyncio.CancelledError,
    StopIteration,
    StopAsyncIteration,
    GeneratorExit,
    gr.QueueFull,
    Unprintable,
    UnprintableRefusal,
    Unpicklable,
    Falsy,
]
HARMLESS = len(KINDS)


def raise_kind(index):
    if index < HARMLESS:
        raise KINDS[int(index)]()


def plain(batch):
    raise_kind(batch["x"].min())
    return {"y": batch["x"]}


async def coroutine(batch):
    await asyncio.sleep(0)
    return plain(batch)


def generator(batch):
    yield plain(batch)


async def async_generator(batch):
    yield await coroutine(batch)


async def assert_each_fails_alone(model, streams=False):
    async def call(value):
        if not streams:
            return (await model.infer(rows(value)))["y"].item()
        async with model.stream(rows(value)) as responses:
            return np.sum([response["y"] async for response in responses]).item()

    async with asyncio.timeout(120):
        for index, kind in enumerate(KINDS):
            with pytest.raises(gr.ModelError) as caught:
                await call(index)
            assert "lost its worker" not in str(caught.value), kind
            assert await call(HARMLESS) == HARMLESS, kind
