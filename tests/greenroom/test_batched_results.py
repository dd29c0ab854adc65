"""A `@batched` function's results are its callers' own, whatever buffers it reuses."""

import asyncio
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass, field
from types import SimpleNamespace

import msgspec
import numpy as np
import pydantic
import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

import greenroom as gr

Pair = namedtuple("Pair", "row label")


@dataclass(frozen=True, slots=True)
class Frozen:
    row: object


class Message(msgspec.Struct, frozen=True):
    row: object


class Validated(pydantic.BaseModel):
    row: object


def each(wrap):
    return lambda rows: [wrap(row) for row in rows]


# How a function returns its buffer, and how a caller finds its row.
SHAPES = {
    "whole": (lambda rows: rows, lambda result: result),
    "rows": (list, lambda result: result),
    "generator": (lambda rows: (row for row in rows), lambda result: result),
    "zip": (lambda rows: zip(rows, range(99)), lambda result: result[0]),
    "list": (each(lambda row: [1, row]), lambda result: result[1]),
    "nested": (each(lambda row: {"a": ([row], None)}), lambda result: result["a"][0][0]),
    "ordered": (each(lambda row: OrderedDict(a=row)), lambda result: result["a"]),
    "user dict": (each(lambda row: UserDict(a=row)), lambda result: result["a"]),
    "named tuple": (each(lambda row: Pair(row, "a")), lambda result: result.row),
    "dataclass": (each(Frozen), lambda result: result.row),
    "struct": (each(Message), lambda result: result.row),
    "pydantic": (each(lambda row: Validated(row=row)), lambda result: result.row),
    "namespace": (each(lambda row: SimpleNamespace(row=row)), lambda result: result.row),
    "model output": (each(BaseModelOutput), lambda result: result.last_hidden_state),
    "model output by key": (each(BaseModelOutput), lambda result: result["last_hidden_state"]),
    "twice": (each(lambda row: (Frozen(row), Frozen(row))), lambda result: result[1].row),
}


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("shape", SHAPES)
async def test_a_reused_buffer_reaches_no_caller(library, shape):
    (wrap, unwrap), buffer = SHAPES[shape], library.zeros((4, 3))

    @gr.batched(max_batch_size=4)
    def fill(numbers):
        for row, number in zip(buffer, numbers):
            row[...] = number
        return wrap(buffer[: len(numbers)])

    rows = list(map(unwrap, await asyncio.gather(*map(fill, range(12)))))
    assert [row.tolist() for row in rows] == [[number] * 3 for number in range(12)]
    assert {type(row) for row in rows} == {type(buffer)}
    # A row that kept its batch's memory would let a caller read its neighbours'.
    sizes = {row.untyped_storage().nbytes() // 4 if library is torch else row.base for row in rows}
    assert sizes == {3 if library is torch else None}


@pytest.mark.parametrize(
    ("buffer", "give"),
    [
        (np.zeros(1), lambda buffer: buffer),
        ([0], lambda buffer: buffer),
        ({0: 0}, lambda buffer: buffer),
        (bytearray(1), lambda buffer: buffer),
        (bytearray(1), memoryview),
        (np.zeros(1, np.int64), lambda buffer: buffer.view([("value", np.int64)])[0]),
    ],
)
async def test_one_buffer_refilled_for_each_item(buffer, give):
    def refill(number):
        buffer[0] = number
        return give(buffer)

    function = gr.batched(lambda numbers: map(refill, numbers))
    assert [result[0] for result in await asyncio.gather(*map(function, range(3)))] == [0, 1, 2]


async def test_arrays_inside_an_array_of_objects_are_copied_too():
    inner, outer = np.ones(2), np.empty((1, 1), object)
    outer[0, 0] = inner
    result = await gr.batched(lambda items: outer)(0)
    inner[:] = 0
    assert result[0].tolist() == [1, 1]


async def test_objects_that_hold_no_array_stay_themselves():
    @dataclass(eq=False)
    class Row:
        related: list = field(default_factory=list)

    class Opaque:
        weights = np.ones(2)

    parent, chain = Row(), Row()
    parent.related += [Row([parent]), Row([parent])]
    for _ in range(2000):
        chain = Row([chain, chain])
    same = gr.batched(list)
    for item in parent, chain, Opaque(), Row, Pair(1, "a"):
        assert await same(item) is item
