"""What crosses between the engine and a stub, and how it is framed on a socket.

A message is a tuple: a verb, then its arguments. Only built-in values cross, so the engine never
imports a model's code, and tuples pickle several times faster than objects.
"""

import builtins
import pickle
import struct
import traceback
from collections.abc import Callable, Generator
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

from greenroom_runtime.tensors.dtypes import describe, numpy_type
from greenroom_runtime.tensors.host import Array

SEQUENCE_START, SEQUENCE_END = 1, 2

Message = tuple[Any, ...]
Parameters = dict[str, bool | int | str]
WireTensor = tuple[str, str, tuple[int, ...], Any]  # Its name, data type, shape and contents.
WireError = tuple[str, int]  # A message and its code.
WireResponse = tuple[list[WireTensor], WireError | None, Parameters | None]
# Inputs, request id, correlation id, flags, timeout in microseconds, parameters and output names.
WireRequest = tuple[list[WireTensor], str, int | str, int, int, str, tuple[str, ...]]
# For each request: its response, why it has none, or None if its sender has it; and `rescheduled`.
Returned = list[tuple[WireResponse | str | None, bool]]
# The class's name, its bases' names, its arguments if they are plain, its text and its traceback.
WireException = tuple[str, list[str], tuple[Any, ...], str, str]

_LARGE_BYTES = 2**16  # From here on, a buffer is worth sending as it is, outside the pickle.
_HEADER = struct.Struct("<QI")  # The pickle's length, and how many large buffers follow it.

_name_of = cache(describe)
_dtype_of = cache(numpy_type)


class ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


def pack_tensor(name: str, array: Array) -> WireTensor:
    data: object
    if (data_type := _name_of(array.dtype)) == "BYTES":
        data = array.ravel().tolist()
    elif array.nbytes < _LARGE_BYTES:
        data = array.tobytes()
    else:
        data = pickle.PickleBuffer(array.ravel().view(np.uint8).data)
    return name, data_type, array.shape, data


def unpack_array(data_type: str, shape: tuple[int, ...], data: Any) -> Array:
    """It can be written to, and shares its memory with nothing."""
    if type(data) is bytes:
        data = bytearray(data)
    elif type(data) is list:
        return np.array(data, object).reshape(shape)
    elif type(data) is memoryview:  # Pickle's way to say that the original was read-only.
        data = data.obj
    return np.ndarray(shape, _dtype_of(data_type), data)


def pack_exception(raised: BaseException) -> WireException:
    try:
        text, trace = str(raised), "".join(traceback.format_exception(raised))
        plain = all(type(argument) in (str, int, float, bytes) for argument in raised.args)
        arguments, bases = raised.args if plain else (), type(raised).__mro__
    except BaseException:  # Printing it runs the model's code.
        text, trace, arguments, bases = "", "", (), ()
    names = [f"{base.__module__}.{base.__name__}" for base in bases]
    return type(raised).__name__, names, arguments, text, trace


def unpack_exception(packed: WireException) -> Exception:
    """A built-in class comes back as itself, and any other as a class of the same name."""
    name, bases, arguments, text, trace = packed
    rebuilt: Exception = type(name, (Exception,), {})(text)
    # The others would mean something to the task that raises them.
    ordinary = "builtins.Exception" in bases and not name.startswith("Stop")
    if ordinary and bases[0] == f"builtins.{name}":
        try:
            if str(same := getattr(builtins, name)(*arguments)) == text:
                rebuilt = same
        except (AttributeError, TypeError):
            pass
    rebuilt.add_note(f"In the model's process:\n{trace.rstrip()}")
    return rebuilt


def frame(message: Message) -> list[bytes | memoryview]:
    """The pieces to write, in order. Those after the first are borrowed from the message."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, 5, buffer_callback=buffers.append)
    header = _HEADER.pack(len(body), len(buffers))
    if not buffers:
        return [header + body]
    large = [buffer.raw() for buffer in buffers]
    return [header + struct.pack(f"<{len(large)}Q", *map(len, large)) + body, *large]


class FrameReader:
    """Turns a stream's bytes into messages. It does no I/O: fill `get_buffer()`, and say how far.

    Small messages are read many at a time. A large buffer is read straight into its own array.
    """

    def __init__(self, on_message: Callable[[Message], object]) -> None:
        self._chunk = memoryview(bytearray(_LARGE_BYTES))
        self._parts = _parts(on_message)
        self._wanted = self._header = next(self._parts)
        self._on_message = on_message

    def get_buffer(self) -> memoryview:
        return self._wanted if len(self._wanted) >= _LARGE_BYTES else self._chunk

    def buffer_updated(self, count: int) -> None:
        if len(self._wanted) >= _LARGE_BYTES:
            self._wanted = self._wanted[count:] or next(self._parts)
            return
        data = self._chunk[:count]
        while self._wanted is self._header and len(data) > _HEADER.size:  # Most frames come whole.
            length, buffers = _HEADER.unpack_from(data)
            if buffers or (end := _HEADER.size + length) > len(data):
                break
            self._on_message(pickle.loads(data[_HEADER.size : end]))
            data = data[end:]
        while data:
            size = min(len(data), len(self._wanted))
            self._wanted[:size], data = data[:size], data[size:]
            self._wanted = self._wanted[size:] or next(self._parts)


def _parts(on_message: Callable[[Message], object]) -> Generator[memoryview, None, None]:
    """Yields each part of each frame, to be filled before it goes on."""
    header = memoryview(bytearray(_HEADER.size))
    while True:
        yield header
        length, count = _HEADER.unpack(header)
        yield (body := memoryview(bytearray(8 * count + length)))
        buffers = [np.empty(size, np.uint8) for size in struct.unpack_from(f"<{count}Q", body)]
        yield from (buffer.data for buffer in buffers)
        on_message(pickle.loads(body[8 * count :], buffers=buffers))
        del body, buffers  # An idle stream must not keep its last message alive.
