"""httpunk, with the limits that we give it. Its API is young, so this is its only importer."""

from httpunk import Backend, H1Server, H2Server, HeaderMap, HTTPunkError
from httpunk.h1.server import SendStream as Http1Body
from httpunk.h1.server import ServerRequest as Http1Request
from httpunk.h2.server import SendStream as Http2Body
from httpunk.h2.server import ServerRequest as Http2Request

from greenroom.server.transport.connections import Connection

__all__ = [
    "HTTPunkError",
    "HeaderMap",
    "Http1Body",
    "Http1Request",
    "Http2Body",
    "Http2Request",
    "http1_server",
    "http2_server",
]

_MAX_HEADERS = 256
_MAX_HEAD_BYTES = 2**16
_WINDOW_BYTES = 2**20  # What a client may send on a stream, ahead of our reading.


def http1_server(connection: Connection, idle_timeout: float) -> H1Server:
    return H1Server(
        connection,
        backend=Backend.asyncio,
        header_read_timeout=idle_timeout,
        max_headers=_MAX_HEADERS,
        max_buf_size=_MAX_HEAD_BYTES,
        auto_date_header=False,
    )


def http2_server(connection: Connection, max_streams: int) -> H2Server:
    return H2Server(
        connection,
        backend=Backend.asyncio,
        max_concurrent_streams=max_streams,
        max_header_list_size=_MAX_HEAD_BYTES,  # It drops the headers that come past this.
        initial_window_size=_WINDOW_BYTES,
        initial_connection_window_size=4 * _WINDOW_BYTES,  # So one stalled stream stops no other.
        # No larger max_frame_size: httpunk refuses a large frame that comes in the same read as
        # the client's acknowledgement of that setting.
        # Past either of these the connection is dropped, and ordinary clients pass the defaults:
        # with deadlines that expire while the loop is busy, and with a window of small messages.
        max_pending_accept_reset_streams=max_streams,
        data_frame_budget=8 * _WINDOW_BYTES,
        auto_date_header=False,
    )
