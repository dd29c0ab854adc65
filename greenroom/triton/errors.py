"""Errors as Triton's clients and models know them: its codes, and its words ahead of ours."""

from collections.abc import Collection
from typing import TypeVar

from greenroom.triton.stub.triton_python_backend_utils.wire import ErrorCode
from greenroom_actors.core.errors import (
    Error,
    InvalidRequest,
    ModelError,
    NotLoaded,
    QueueFull,
    QueueTimeout,
    Unavailable,
)
from greenroom_actors.endpoint.actor import Endpoint

E = TypeVar("E", bound=Error)


class UnknownFailure(ModelError):
    pass


class CancelledByModel(ModelError):
    pass


class AlreadyExists(InvalidRequest):
    pass


class NotSupported(InvalidRequest):
    status_code = 501


_KINDS: dict[ErrorCode, type[Error]] = {  # Each comes before its bases.
    ErrorCode.UNKNOWN: UnknownFailure,
    ErrorCode.CANCELLED: CancelledByModel,
    ErrorCode.ALREADY_EXISTS: AlreadyExists,
    ErrorCode.UNSUPPORTED: NotSupported,
    ErrorCode.NOT_FOUND: NotLoaded,
    ErrorCode.INVALID_ARG: InvalidRequest,
    ErrorCode.UNAVAILABLE: Unavailable,
}


def from_code(message: str, code: int) -> Error:
    return _KINDS.get(ErrorCode(code), ModelError)(message)


def to_code(error: Error) -> int:
    if isinstance(error, QueueFull | QueueTimeout):
        return int(ErrorCode.UNAVAILABLE)
    codes = (code for code, kind in _KINDS.items() if isinstance(error, kind))
    return int(next(codes, ErrorCode.INTERNAL))


def for_unknown_model(error: NotLoaded, name: str, context: str = "") -> NotLoaded:
    return _led_by(f"{context}Request for unknown model: {name!r} is not found.", error)


def for_failed_load(error: Error, name: str) -> Error:
    return _led_by(f"failed to load {name!r}:", error)


def for_failed_request(
    error: Error, endpoint: Endpoint, inputs: Collection[str] | None = None
) -> Error:
    """`inputs` has the names that came, if the request may have been refused for those."""
    name, config = endpoint.model_name, endpoint.scheduler.config
    if type(error) is QueueFull:
        return _led_by("Exceeds maximum queue size.", error)
    if type(error) is QueueTimeout:
        return _led_by("Request timeout expired.", error)
    if type(error) is ModelError and error.__cause__ is not None and config.backend == "python":
        return _led_by(f"Failed to process the request(s) for model {name!r}.", error)
    if type(error) is InvalidRequest and inputs is not None:
        required = [spec.name for spec in config.inputs if not spec.optional]
        if len(inputs) < len(required):
            missing = [each for each in required if each not in inputs]
            return _led_by(
                f"expected {len(required)} inputs but got {len(inputs)} inputs for model {name!r}. "
                f"Got input(s) {list(inputs)}, but missing required input(s) {missing}. Please "
                "provide all required input(s).",
                error,
            )
    return error


def _led_by(words: str, error: E) -> E:
    """A new error, since several callers may hold the one."""
    made = type(error)(f"{words} {error}")
    made.__cause__ = error.__cause__
    return made
