"""The errors that a request, a load or a config can end with."""

import signal
import threading


class Error(Exception):
    """The base of every greenroom error. `status_code` is the HTTP status that fits it."""

    status_code = 500
    limit: str | None = None  # The setting that turned the request away. Set by `past_limit`.


class InvalidRequest(Error, ValueError):
    """The request is wrong, and sending it again cannot succeed."""

    status_code = 400
    token_limit: int | None = None  # Set by `too_long`.
    tokens: tuple[int, int] | None = None  # Those of the prompt and the output, if counted.


class QueueFull(Error):
    """A limit was reached. The request may succeed later."""

    status_code = 429


class QueueTimeout(Error, TimeoutError):
    """The request waited too long, or could no longer have met its deadline."""

    status_code = 504


class Unavailable(Error):
    """The model is not loaded, or is stopping."""

    status_code = 503


class ModelError(Error):
    """The model or a hook raised (see `__cause__`), hung, or returned something wrong."""

    status_code = 500


class ConfigError(Error, ValueError):
    """A config is wrong."""

    status_code = 400


class NotLoaded(Unavailable, KeyError):
    status_code = 404
    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class UnknownRequest(InvalidRequest, KeyError):
    status_code = 404
    __str__ = Exception.__str__


class WrongLoop(Unavailable, RuntimeError):
    """Used from an event loop or a process other than the engine's."""


class WrongReturn(ModelError):
    """The model broke its contract. Splitting the batch could only hide that."""


class DeviceLost(ModelError):
    """The device can run nothing more in this process."""


class InstanceLost(ModelError):
    """A process that this copy of the model needs has gone, so the copy must be replaced."""


def too_long(
    message: str, *, token_limit: int, tokens: tuple[int, int] | None = None
) -> InvalidRequest:
    """For a prompt past the model's length, which OpenAI's clients must be told in set words."""
    error = InvalidRequest(message)
    error.token_limit, error.tokens = token_limit, tokens
    return error


def past_limit(limit: str, error: Error) -> Error:
    """For a request that too much load has turned away, so that a finding can name the setting."""
    error.limit = limit
    return error


class Cancelled(Error):
    """Ends a request whose caller has gone. No caller ever sees it."""


def describe(error: Error) -> str:
    """For the trace, which holds no payloads. A model's own message may quote its inputs."""
    if error.__cause__ is not None:
        return f"{type(error).__name__} from {type(error.__cause__).__name__}"
    return type(error).__name__


def crash_error(actor: str, raised: BaseException) -> Error:
    """For the requests that an actor held when it crashed. The message may quote any of them."""
    return ModelError(
        f"The actor {actor!r} crashed with {type(raised).__name__}, and has restarted. Try again. "
        "The service's log has the details."
    )


def is_ctrl_c(raised: BaseException) -> bool:
    """Whether this may be the user's, not the model's. `asyncio.run` turns Ctrl-C into a cancel."""
    return (
        isinstance(raised, KeyboardInterrupt)
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )


def blame(culprit: str, raised: BaseException) -> Error:
    """The error for whatever user code raised. Its own InvalidRequest passes through."""
    if is_ctrl_c(raised):
        raise raised
    try:
        detail = str(raised)
        if isinstance(raised, InvalidRequest | WrongReturn | DeviceLost | InstanceLost):
            return raised
    except BaseException:  # Its `__str__` is user code too.
        detail = ""
    error = ModelError(f"{culprit} raised {type(raised).__name__}{': ' if detail else ''}{detail}")
    error.__cause__ = raised
    return error


def copies(error: Error, count: int) -> list[Error]:
    """One error for each caller, since raising a shared one would mix their tracebacks."""
    if type(error).__module__ != __name__ or isinstance(error, InvalidRequest):
        return [error] * count
    kind = ModelError if isinstance(error, ModelError) else type(error)
    made: list[Error] = [kind(*error.args) for _ in range(count)]
    for copy in made:
        copy.__cause__, copy.limit = error.__cause__, error.limit
    return made
