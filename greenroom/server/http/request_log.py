"""One line for each HTTP request. It holds no body, header or query, and so no prompt or key."""

import logging
import time
from collections.abc import Callable, Mapping

from starlette.types import ASGIApp, Message, Receive, Scope, Send

DETAILS = "greenroom.details"  # In a scope: functions that give more fields once the reply is over.

logger = logging.getLogger("greenroom.requests")


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        logger.setLevel(logging.INFO)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.perf_counter(), None
        details: list[Callable[[], Mapping[str, object]]] = []

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app({**scope, DETAILS: details}, receive, noting)
        finally:
            fields = {
                "client": (scope.get("client") or [None])[0],
                "method": scope["method"],
                "path": scope["path"],
                "status": status,
                "ms": round(1000 * (time.perf_counter() - began), 1),
                **{name: value for more in details for name, value in more().items()},
            }
            # As literals, so that a client's line ends cannot make a line of their own.
            logger.info(" ".join(f"{name}={value!a:.200}" for name, value in fields.items()))
