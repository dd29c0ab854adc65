"""A sequence's first implicit state, read and checked when the model loads."""

from math import prod
from pathlib import Path

import numpy as np

from greenroom_actors.config import State
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.tensors.dtypes import numpy_type
from greenroom_runtime.tensors.host import Array, filled

MAX_STATE_BYTES = 2**30


def initial_state(spec: State) -> Array:
    """Without an `initial_state`, zeros, with 1 for each variable dimension. Raises ConfigError."""
    dtype, initial = numpy_type(spec.data_type), spec.initial_state
    shape = tuple(initial.dims) if initial else tuple(map(abs, spec.dims))
    needed = prod(shape) * dtype.itemsize
    what = f"The initial state of {spec.input_name!r}"
    if needed > MAX_STATE_BYTES:
        raise ConfigError(f"{what} takes {needed} bytes, and the limit is {MAX_STATE_BYTES}.")
    if initial is None or initial.data_file is None:
        return filled(shape, dtype)
    try:
        with Path(initial.data_file).open("rb") as file:
            limit = min(Path(initial.data_file).stat().st_size, MAX_STATE_BYTES)
            data = file.read(limit if dtype.hasobject else needed)
    except OSError as error:
        raise ConfigError(f"{what} cannot be read: {error}.") from None
    if data.startswith(b"\x93NUMPY"):
        raise ConfigError(f"{what} is a .npy file. Write its raw bytes: array.tofile(path).")
    if dtype.hasobject:
        return _strings(what, data, shape)
    if len(data) < needed:
        raise ConfigError(
            f"{what} needs {needed} bytes ({spec.data_type} of shape {list(shape)}), but "
            f"{initial.data_file} has {len(data)}."
        )
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _strings(what: str, data: bytes, shape: tuple[int, ...]) -> Array:
    strings, offset = np.empty(prod(shape), object), 0
    for index in range(len(strings)):
        start = offset + 4
        offset = start + int.from_bytes(data[start - 4 : start], "little")
        strings[index] = data[start:offset]
        if offset > len(data):
            break
    if offset != len(data):
        raise ConfigError(
            f"{what} must be {len(strings)} strings, each after its length in 4 little-endian "
            f"bytes. The file has {len(data)} bytes, and its lengths call for {offset}."
        )
    return strings.reshape(shape)
