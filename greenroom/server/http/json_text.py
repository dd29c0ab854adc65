"""JSON from a client, measured before it is parsed."""

import json
from collections.abc import Collection
from typing import Any, TypeVar, cast

import msgspec
import numpy as np

from greenroom.server.errors import TooLarge
from greenroom.server.limits import ServerLimits
from greenroom_actors.core.errors import InvalidRequest

Parsed = TypeVar("Parsed")

# Parsing is one call that keeps the GIL, and these cost it far more than numbers do.
MAX_OBJECTS = 2**16
MAX_STRINGS_AND_LISTS = 2**18

OBJECT = msgspec.json.Decoder(dict[str, Any])

_PIECE_BYTES = 2**19
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def parse_json(
    text: bytes,
    decoder: msgspec.json.Decoder[Parsed],
    limits: ServerLimits,
    tensors: bool = False,
) -> Parsed:
    """Raises InvalidRequest.

    With `tensors`, only max_values bounds strings and lists, and NaN and Infinity are allowed,
    since Triton's clients send them.
    """
    if (
        len(text) > min(limits.max_values, MAX_OBJECTS)
        or text.count(b"[") + text.count(b"{") > limits.max_nesting
    ):
        _check_structure(text, limits, tensors)
    text = text.removeprefix(b"\xef\xbb\xbf")
    try:
        try:
            return decoder.decode(text)
        except msgspec.DecodeError:
            if not (tensors and (b"NaN" in text or b"Infinity" in text)):
                raise
        document = json.loads(text.decode())
        msgspec.json.encode(document)  # Refuses half a surrogate pair, which `json` lets in.
        return cast(Parsed, msgspec.convert(document, decoder.type))
    except msgspec.ValidationError as error:
        raise _mistake(error) from None
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidRequest(f"The request is not valid JSON in UTF-8: {error}.") from None


def read_fields(
    document: dict[str, Any], kind: type[Parsed], ignored: Collection[str] = ()
) -> Parsed:
    """An object as a request of that kind. A field that is null or `ignored` counts as left out."""
    given = {k: value for k, value in document.items() if value is not None and k not in ignored}
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _mistake(error) from None


def _mistake(error: msgspec.ValidationError) -> InvalidRequest:
    return InvalidRequest(f"The request's JSON has a mistake: {error}.")


def _check_structure(text: bytes, limits: ServerLimits, tensors: bool) -> None:
    depth = values = objects = strings_and_lists = 0
    in_string, escape = False, b""
    for start in range(0, len(text), _PIECE_BYTES):
        piece = escape + text[start : start + _PIECE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""  # It applies to the next piece.
        if not len(marks := np.frombuffer(piece.translate(None, _NOT_STRUCTURE), np.uint8)):
            continue
        quotes = marks == ord('"')
        quoted = np.logical_xor.accumulate(quotes) ^ in_string
        in_string = bool(quoted[-1])
        changes = _DEPTH_CHANGE[outside := marks[~(quoted | quotes)]]
        if depth + np.cumsum(changes, dtype=np.int32).max(initial=0) > limits.max_nesting:
            raise InvalidRequest(
                f"The JSON is nested more than {limits.max_nesting} deep, which is max_nesting. "
                "Flatten it, or raise the limit."
            )
        depth += int(changes.sum())
        values += int(np.count_nonzero(changes >= 0))  # A comma or an opening begins a value.
        objects += int(np.count_nonzero(outside == ord("{")))
        strings_and_lists += int(np.count_nonzero(quotes & quoted) + (outside == ord("[")).sum())
        if values > limits.max_values:
            raise TooLarge(
                f"The JSON holds more than {limits.max_values:,} values, which is max_values. "
                "Send less, send tensors as binary data, or raise the limit."
            )
        if objects > MAX_OBJECTS or (strings_and_lists > MAX_STRINGS_AND_LISTS and not tensors):
            raise TooLarge(
                f"The JSON holds more than {MAX_OBJECTS:,} objects, or more than "
                f"{MAX_STRINGS_AND_LISTS:,} strings and lists. Send less."
            )
