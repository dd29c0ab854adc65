"""What a client is told when its request fails."""

import logging
import re

from msgspec import Struct

from greenroom_actors.core.errors import Error, InvalidRequest

MAX_MESSAGE_LENGTH = 2000
RETRY_AFTER_SECONDS = 1

logger = logging.getLogger("greenroom")

# TorchScript, Ray and others put a stack trace in an exception's own message.
_TRACEBACK = re.compile(r'\s*(Traceback\b.*\(most recent call last\)|File ".*", line \d)')


class Unauthorized(Error):
    status_code = 401


class Forbidden(Error):
    status_code = 403


class NotFound(InvalidRequest):
    status_code = 404


class BodyTimeout(Error):
    status_code = 408


class TooLarge(InvalidRequest):
    status_code = 413


class UnknownEncoding(InvalidRequest):
    status_code = 415


class ClientGone(Exception):
    """There is no one left to tell."""


class ErrorReply(Struct, frozen=True):
    status: int
    message: str
    token_limit: int | None = None  # The model's, if the prompt was longer.
    tokens: tuple[int, int] | None = None  # Those of that prompt and of its output.

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"retry-after": str(RETRY_AFTER_SECONDS)}
        return {"www-authenticate": "Bearer"} if self.status == 401 else {}


def error_reply(error: Exception) -> ErrorReply:
    """The HTTP status and message for an error. A traceback goes to the log, and only there."""
    if not isinstance(error, Error):
        logger.error("A request failed unexpectedly", exc_info=error)
        return ErrorReply(500, "The server failed unexpectedly. Its log has the cause.")
    if error.status_code == 500:
        logger.error("A request failed in its model", exc_info=error)
    lengths = (error.token_limit, error.tokens) if isinstance(error, InvalidRequest) else ()
    return ErrorReply(error.status_code, for_client(str(error)), *lengths)


def for_client(message: str) -> str:
    """Bounded, valid UTF-8, and with no stack trace."""
    if len(message) > MAX_MESSAGE_LENGTH:  # The remedy comes last, so the middle goes.
        half = MAX_MESSAGE_LENGTH // 2
        message = f"{message[:half]} ... {message[-half:]}"
    if found := _TRACEBACK.search(message):
        message = f"{message[: found.start()]} (The server's log has the rest.)"
    return message.encode(errors="backslashreplace").decode()
