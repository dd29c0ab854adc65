"""JSON from a client, measured before it is parsed."""

import json
from typing import TypeVar, cast

import msgspec
import numpy as np

from greenroom.server.failures import TooLarge
from greenroom.server.limits import ServerLimits
from greenroom_actors.core.errors import InvalidRequest

Parsed = TypeVar("Parsed")

_PIECE_BYTES = 2**20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def parse_json(
    text: bytes,
    decoder: msgspec.json.Decoder[Parsed],
    limits: ServerLimits,
    *,
    non_finite: bool = False,
) -> Parsed:
    """Raises InvalidRequest. `non_finite` allows NaN and Infinity, as Triton's clients do."""
    if len(text) > limits.max_values or text.count(b"[") + text.count(b"{") > limits.max_nesting:
        _check_structure(text, limits)
    text = text.removeprefix(b"\xef\xbb\xbf")
    try:
        try:
            return decoder.decode(text)
        except msgspec.DecodeError:
            if not (non_finite and (b"NaN" in text or b"Infinity" in text)):
                raise
        document = json.loads(text.decode())
        msgspec.json.encode(document)  # Refuses half a surrogate pair, which `json` lets in.
        return cast(Parsed, msgspec.convert(document, decoder.type))
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"The request's JSON has a mistake: {error}.") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidRequest(f"The request is not valid JSON in UTF-8: {error}.") from None


def _check_structure(text: bytes, limits: ServerLimits) -> None:
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(text.translate(None, _NOT_STRUCTURE), np.uint8)
    depth, values, in_string = 0, 0, False
    for start in range(0, len(marks), _PIECE_BYTES):
        piece = marks[start : start + _PIECE_BYTES]
        quotes = piece == ord('"')
        quoted = np.logical_xor.accumulate(quotes) ^ in_string
        in_string = bool(quoted[-1])
        if not len(changes := _DEPTH_CHANGE[piece[~(quoted | quotes)]]):
            continue
        depths = np.cumsum(changes, dtype=np.int32) + depth
        if depths.max() > limits.max_nesting:
            raise InvalidRequest(
                f"The JSON is nested more than {limits.max_nesting} deep, which is max_nesting. "
                "Flatten it, or raise the limit."
            )
        depth = int(depths[-1])
        values += int(np.count_nonzero(changes >= 0))  # A comma or an opening begins a value.
        if values > limits.max_values:
            raise TooLarge(
                f"The JSON holds more than {limits.max_values:,} values, which is max_values. "
                "Send less, send tensors as binary data, or raise the limit."
            )
