"""Logging an exception whose message may quote a caller's input."""

import logging
from traceback import TracebackException

log = logging.getLogger("greenroom")

_MAX_MESSAGE = 4096


def log_exception(what: str, error: BaseException) -> None:
    """Like `log.exception`, but messages are escaped, so that none can pass for a line of log."""
    lines: list[str] = []
    link: TracebackException | None = TracebackException.from_exception(error, compact=True)
    while link is not None:
        message = "".join(link.format_exception_only()).rstrip("\n")[:_MAX_MESSAGE]
        lines[:0] = *link.stack.format(), repr(message)[1:-1] + "\n"
        link = link.__cause__ or link.__context__
    log.error("%s:\n%s", what, "".join(lines).rstrip())
