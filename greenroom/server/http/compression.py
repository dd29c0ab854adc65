"""gzip and deflate, for HTTP's bodies and gRPC's messages."""

import asyncio
import zlib
from collections.abc import Callable

from greenroom.server.errors import TooLarge
from greenroom_actors.core.errors import InvalidRequest

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}

_PIECE_BYTES = 2**18  # About a millisecond of inflating, between turns of the loop.
_COMPRESS_ON_LOOP_BYTES = 2**15


async def inflate(
    data: bytes, encoding: bytes, max_bytes: int, hold: Callable[[int], None]
) -> list[bytes]:
    """In pieces. `hold` is told the size of each, and may raise to refuse it."""
    inflater = zlib.decompressobj(WINDOW_BITS[encoding])
    pieces, size, offset, problem = [], 0, 0, "it ends early"
    try:
        while not inflater.eof:
            if not (source := inflater.unconsumed_tail):
                source = data[offset : offset + _PIECE_BYTES]
                offset += len(source)
            piece = inflater.decompress(source, _PIECE_BYTES)
            if not source and not piece:
                break
            if (size := size + len(piece)) > max_bytes:
                raise too_large(max_bytes, "Decompressed, the request")
            hold(len(piece))
            pieces.append(piece)
            if not inflater.eof:
                await asyncio.sleep(0)
        else:
            if not inflater.unused_data and offset == len(data):
                return pieces
            problem = "more bytes follow its end"
    except zlib.error as error:
        problem = str(error)
    raise InvalidRequest(
        f"The request is not the {encoding.decode()} data that its header says: {problem}."
    )


def too_large(max_bytes: int, what: str = "The body") -> TooLarge:
    return TooLarge(
        f"{what} holds more than {max_bytes:,} bytes, which is max_body_bytes. Send less, or "
        "raise the limit."
    )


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
    return best if best in WINDOW_BITS and weights.get(best, 0) > 0 else None


async def compress(body: bytes, encoding: bytes) -> bytes:
    if len(body) < _COMPRESS_ON_LOOP_BYTES:
        return zlib.compress(body, 1, WINDOW_BITS[encoding])
    return await asyncio.to_thread(zlib.compress, body, 1, WINDOW_BITS[encoding])
