"""Reads a request's body, within the limits."""

from typing import Any

from starlette.requests import Request
from starlette.types import Receive, Scope

from greenroom.server.errors import BodyTimeout, ClientGone, UnknownEncoding
from greenroom.server.frontend import LARGE_BYTES, Frontend
from greenroom.server.http.compression import WINDOW_BITS, inflate, too_large
from greenroom.server.http.disconnect import RoughTimeout
from greenroom.server.http.json_text import OBJECT, parse_json
from greenroom.server.limits import RequestPermit, ServerLimits

PERMIT = "greenroom.permit"  # The key of a request's RequestPermit in its ASGI scope.


async def read_json(request: Request, frontend: Frontend) -> dict[str, Any]:
    """A body that is a JSON object and holds no tensors."""
    scope, limits = request.scope, frontend.limits
    body = await read_body(dict(scope["headers"]), scope, request.receive, limits)
    return await frontend.run(len(body) > LARGE_BYTES, parse_json, body, OBJECT, limits)


async def read_body(
    headers: dict[bytes, bytes], scope: Scope, receive: Receive, limits: ServerLimits
) -> bytes:
    """The whole body, decompressed. Raises ClientGone, or an Error with its status."""
    declared = headers.get(b"content-length", b"")
    if declared.isdigit() and (len(declared) > 20 or int(declared) > limits.max_body_bytes):
        raise too_large(limits.max_body_bytes)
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
                    raise ClientGone
                piece, more = message.get("body", b""), message.get("more_body", False)
                if (size := size + len(piece)) > limits.max_body_bytes:
                    raise too_large(limits.max_body_bytes)
                permit.add(len(piece))
                pieces.append(piece)
    except TimeoutError:
        raise BodyTimeout(
            f"Only {size:,} bytes of the body came within {limits.body_timeout:g} s, which is "
            "body_timeout. Send it faster, or raise the limit."
        ) from None
    if encoding in WINDOW_BITS:
        pieces = await inflate(b"".join(pieces), encoding, limits.max_body_bytes, permit.add)
    return b"".join(pieces)
