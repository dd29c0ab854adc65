"""Reads a request's body, within the limits."""

import asyncio
import zlib
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope

from greenroom.server.errors import BodyTimeout, TooLarge, UnknownEncoding
from greenroom.server.frontend import LARGE_BYTES, Frontend
from greenroom.server.http.disconnect import RoughTimeout
from greenroom.server.http.json_text import OBJECT, parse_json
from greenroom.server.limits import RequestPermit, ServerLimits
from greenroom_actors.core.errors import InvalidRequest

PERMIT = "greenroom.permit"  # The key of a request's RequestPermit in its ASGI scope.

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_PIECE_BYTES = 2**18  # About a millisecond of inflating, between turns of the loop.


async def read_json(request: Request, frontend: Frontend) -> dict[str, Any]:
    """A body that is a JSON object and holds no tensors."""
    scope, limits = request.scope, frontend.limits
    body = await read_body(dict(scope["headers"]), scope, request.receive, limits)
    return await frontend.run(len(body) > LARGE_BYTES, parse_json, body, OBJECT, limits)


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
    permit: RequestPermit = scope[PERMIT]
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
                permit.add(len(piece))
                pieces.append(piece)
    except TimeoutError:
        raise BodyTimeout(
            f"Only {size:,} bytes of the body came within {limits.body_timeout:g} s, which is "
            "body_timeout. Send it faster, or raise the limit."
        ) from None
    if encoding in WINDOW_BITS:
        pieces = await _inflate(b"".join(pieces), encoding, limits, permit)
    return b"".join(pieces)


async def _inflate(
    body: bytes, encoding: bytes, limits: ServerLimits, permit: RequestPermit
) -> list[bytes]:
    inflater = zlib.decompressobj(WINDOW_BITS[encoding])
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
            permit.add(len(piece))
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
