"""HTTP bodies: bounded reading, and compression in both directions."""

import asyncio
import zlib
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope

from greenroom.server.failures import BodyTimeout, TooLarge, UnknownEncoding
from greenroom.server.http.disconnect import RoughTimeout
from greenroom.server.http.json_text import parse_json
from greenroom.server.limits import Claim, ServerLimits
from greenroom_actors.core.errors import InvalidRequest

Parsed = TypeVar("Parsed")

CLAIM = "greenroom.claim"  # The key of a request's Claim in its ASGI scope.

_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_PIECE_BYTES = 2**18  # About a millisecond of inflating, between turns of the loop.


async def read_json(
    request: Request, decoder: msgspec.json.Decoder[Parsed], limits: ServerLimits
) -> Parsed:
    """The body, checked against the limits and then against the decoder's type."""
    scope = request.scope
    body = await read_body(dict(scope["headers"]), scope, request.receive, limits)
    return parse_json(body, decoder, limits)


async def read_body(
    headers: dict[bytes, bytes], scope: Scope, receive: Receive, limits: ServerLimits
) -> bytes:
    """The whole body, decompressed. Raises ClientDisconnect, or an Error with its status."""
    declared = headers.get(b"content-length", b"")
    if declared.isdigit() and (len(declared) > 20 or int(declared) > limits.max_body_bytes):
        raise _too_large(limits)
    encoding = headers.get(b"content-encoding", b"").lower()
    if encoding not in (b"", b"identity", b"gzip", b"deflate"):
        raise UnknownEncoding(
            f"Content-Encoding is {encoding.decode('latin-1')!r}. Use gzip, deflate or none."
        )
    claim: Claim = scope[CLAIM]
    pieces, size, more = [], 0, True
    try:
        with RoughTimeout(limits.body_timeout):
            while more:
                message = await receive()
                if message["type"] != "http.request":
                    raise ClientDisconnect
                piece, more = message.get("body", b""), message.get("more_body", False)
                if (size := size + len(piece)) > limits.max_body_bytes:
                    raise _too_large(limits)
                claim.add(len(piece))
                pieces.append(piece)
    except TimeoutError:
        raise BodyTimeout(
            f"Only {size:,} bytes of the body came within {limits.body_timeout:g} s, which is "
            "body_timeout. Send it faster, or raise the limit."
        ) from None
    if encoding in _WINDOW_BITS:
        pieces = await _inflate(b"".join(pieces), encoding, limits, claim)
    return b"".join(pieces)


def json_response(
    document: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(document), status, headers, "application/json")


def chosen_encoding(accepted: bytes) -> bytes | None:
    """The compression that an Accept-Encoding header prefers, if it prefers one that we have."""
    weights = {}
    for choice in accepted.lower().replace(b" ", b"").split(b",")[:16]:
        name, _, weight = choice.partition(b";q=")
        try:
            weights[name] = float(weight or 1)
        except ValueError:
            pass
    best = max(b"gzip", b"deflate", b"identity", key=lambda name: weights.get(name, 0))
    return best if best in _WINDOW_BITS and weights.get(best, 0) > 0 else None


async def compress(body: bytes, encoding: bytes) -> bytes:
    if len(body) < _PIECE_BYTES // 8:
        return zlib.compress(body, 1, _WINDOW_BITS[encoding])
    return await asyncio.to_thread(zlib.compress, body, 1, _WINDOW_BITS[encoding])


async def _inflate(body: bytes, encoding: bytes, limits: ServerLimits, claim: Claim) -> list[bytes]:
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    pieces, size, offset, problem = [], 0, 0, "it ends early"
    try:
        while not inflater.eof:
            if not (source := inflater.unconsumed_tail):
                source = body[offset : offset + _PIECE_BYTES]
                offset += len(source)
            piece = inflater.decompress(source, _PIECE_BYTES)
            if not source and not piece:
                break
            if (size := size + len(piece)) > limits.max_body_bytes:
                raise _too_large(limits, "Decompressed, the body")
            claim.add(len(piece))
            pieces.append(piece)
            if not inflater.eof:
                await asyncio.sleep(0)
        else:
            if not inflater.unused_data and offset == len(body):
                return pieces
            problem = "more bytes follow its end"
    except zlib.error as error:
        problem = str(error)
    raise InvalidRequest(
        f"The body is not the {encoding.decode()} data that Content-Encoding says: {problem}."
    )


def _too_large(limits: ServerLimits, what: str = "The body") -> TooLarge:
    return TooLarge(
        f"{what} holds more than {limits.max_body_bytes:,} bytes, which is max_body_bytes. Send "
        "less, or raise the limit."
    )
