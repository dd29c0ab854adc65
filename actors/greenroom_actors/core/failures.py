"""How a request that does not succeed is described, and how its caller is told."""

from typing import Any

from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import Error, InvalidRequest, QueueFull
from greenroom_actors.core.request import InputSpec
from greenroom_actors.core.stream import Stream


class Cancelled(Error):
    """Ends a request whose caller has gone. No caller ever sees it."""


def describe(error: Error) -> str:
    # A model's own message may quote its inputs, and the trace holds no payloads.
    if error.__cause__ is not None:
        return f"{type(error).__name__} from {type(error.__cause__).__name__}"
    return type(error).__name__


def tell(reply: Any, error: Error) -> None:
    left = isinstance(error, Cancelled)
    if isinstance(reply, Stream):
        reply.set_exception(InvalidRequest("The stream's block has been left.") if left else error)
    elif left:
        reply.cancel()
    elif not reply.done():
        reply.set_exception(error)


def over_limit(
    name: str, config: ModelConfig, spec: InputSpec, live: int, live_bytes: int
) -> Error:
    if spec.nbytes > config.max_pending_bytes:
        return InvalidRequest(
            f"The request holds {spec.nbytes} bytes, and max_pending_bytes is "
            f"{config.max_pending_bytes}. Send less, or raise the limit."
        )
    return QueueFull(
        f"Model {name!r} holds {live} requests (max_pending_requests is "
        f"{config.max_pending_requests}) and {live_bytes} bytes (max_pending_bytes is "
        f"{config.max_pending_bytes}). Try again later, or raise the limit."
    )
