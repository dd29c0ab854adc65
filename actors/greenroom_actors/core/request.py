"""A request, from admission to its end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from hashlib import sha256
from typing import Any, Protocol

from msgspec import Struct

from greenroom_actors.config.checks import MAX_SECONDS, is_seconds, is_whole, plain_str, to_ns
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.records import BatchRecord, Held, Progress
from greenroom_runtime.tensors.host import Home

MAX_ID_LENGTH = 256
MAX_LEVELS = 32  # With figures of their own. An ensemble's level is whatever its caller says.

RequestId = str | int
SequenceId = str | int
Signature = tuple[tuple[str, Any, tuple[int, ...]], ...]  # Each input's name, dtype and shape.


class InputSpec(Struct, frozen=True, eq=False, gc=False):
    """All that scheduling needs to know about a request's inputs. Like requests share one."""

    rows: int = 1
    size: int = 1  # The places it takes in a batch: its rows, and at least one.
    key: Hashable = None  # Only requests with equal keys share a batch.
    nbytes: int = 0
    extent: tuple[float, ...] = ()  # Its variable dimensions, or the cost that its owner gave.
    cost: float = 1
    outputs: tuple[str, ...] | None = None
    home: Home | None = None
    plain: bool = True  # Every input is one host array.
    signature: Signature = ()
    shape_values: tuple[tuple[str, tuple[int, ...]], ...] = ()  # What its shape tensors say.


class Options(Struct, frozen=True, gc=False):
    request_id: RequestId | None = None
    priority: int = 0
    timeout_ns: int = 0
    outputs: tuple[str, ...] | None = None
    cache_salt: bytes = b""
    sequence_id: SequenceId | None = None
    start: bool = False
    end: bool = False
    stream: bool = False
    parent: int | None = None  # On a model's call to another: the outer request's number, or 0.
    parameters: str = ""  # A protocol's own request parameters, as JSON, for a model.py.
    caller_id: RequestId | None = None  # For a model.py too: an id that need not be unique.

    @property
    def given_id(self) -> RequestId | None:
        """The id that its caller gave, whether or not the engine knows the request by it."""
        return self.request_id if self.caller_id is None else self.caller_id


class InputValidator(Protocol):
    pads: bool  # A batch costs as much as if every request were its longest.

    def check(self, inputs: Any, options: Options | None) -> tuple[Any, InputSpec]:
        """The payload to queue and its spec. Raises InvalidRequest."""


class Reply(Protocol):
    """Where a request's end goes: a future, or a stream."""

    def set_result(self, result: Any, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...


class SequenceStep(Struct, eq=False):
    """A request's part in a sequence."""

    sequence: Any  # The scheduler's own record, which only the loop touches.
    sequence_id: SequenceId
    start: bool
    end: bool
    spec: InputSpec | None  # As admitted. A step with no rows has that of the step before it.
    rowless: bool = False
    state: Any = None  # The sequence's dict, once the step's turn has come.
    state_before: dict[Any, Any] | None = None
    written: dict[str, Any] | None = None  # Implicit state, which counts only if it succeeds.
    again: bool = False  # Set by an iterative model that wants the request once more.
    iterations: int = 0


class Request(Struct, eq=False, gc=False):
    """One call. It doubles as its own trace record, so its end drops all that holds data."""

    number: int
    payload: Any
    spec: InputSpec
    reply: Reply | None
    queue: str  # The actor that holds it, by name: its scheduler, and then a batcher.
    arrived_ns: int
    queued_ns: int  # When it joined that batcher, which for a sequence step can be later.
    options: Options | None = None
    batch: BatchRecord | None = None
    ended_ns: int = -1
    failure: str | None = None
    level: int = 0
    deadline_ns: int | None = None
    step: SequenceStep | None = None
    first_batch: BatchRecord | None = None  # Set only if it may run in one batch after another.
    holds: list[Held] | None = None  # These two outlast the trace's ring.
    progress: Progress | None = None

    @property
    def id(self) -> RequestId:
        if self.options is not None and self.options.request_id is not None:
            return self.options.request_id
        return f"#{self.number}"

    @property
    def ended(self) -> bool:
        """True too of a filler and a warm-up, for which no one waits."""
        return self.reply is None

    @property
    def ran(self) -> bool:
        """An ensemble's request runs with no batch of its own. A cache's answer does not run."""
        return bool(self.batch or (self.holds and self.holds[0].reason == "ensemble_steps"))

    def marks_ns(self) -> tuple[int, int, int, int]:
        """For one that has ended: when it began to run, and collect, compute and split ended."""
        if (last := self.batch) is None:
            started = self.arrived_ns if self.ran else self.ended_ns
            return started, started, self.ended_ns, self.ended_ns
        first = self.first_batch or last
        # A stream may end before its batch has set the later marks.
        started = max(first.started_ns, self.arrived_ns)
        collected = max(first.collected_ns, started)
        computed = max(last.computed_ns, collected)
        return started, collected, computed, max(last.split_ns, computed)


class Refused(Struct, frozen=True, gc=False):
    """The trace's record of a request that was not admitted."""

    model: str
    request_id: str | int | None
    at_ns: int
    rows: int
    failure: str
    version: int = 0
    spec: InputSpec | None = None  # None if its inputs were never read.
    priority: int = 0
    timeout_ns: int = 0


def by_level(requests: Iterable[Request]) -> dict[int, list[Request]]:
    levels: defaultdict[int, list[Request]] = defaultdict(list)
    for request in requests:
        levels[request.level].append(request)
    return levels


def make_options(
    request_id: RequestId | None = None,
    priority: int = 0,
    queue_timeout: float | None = None,
    outputs: Iterable[str] | None = None,
    cache_salt: str | bytes = b"",
    sequence_id: SequenceId | None = None,
    start: bool = False,
    end: bool = False,
    *,
    stream: bool = False,
) -> Options:
    """Check what a caller gave. Raises InvalidRequest."""
    if priority != 0 and priority is not None and not is_whole(priority, 0):
        raise InvalidRequest(
            f"priority must be a whole number, 1 for the highest or 0 for the default, "
            f"not {priority!r}."
        )
    if queue_timeout is not None and not (is_seconds(queue_timeout) and queue_timeout > 0):
        raise InvalidRequest(
            f"queue_timeout must be a number of seconds above 0 and up to {MAX_SECONDS:,}, or "
            f"None, not {queue_timeout!r}."
        )
    if outputs is not None:
        listed = isinstance(outputs, Iterable) and not isinstance(outputs, str)
        names = tuple(outputs) if listed else ()
        if not names or not all(isinstance(name, str) for name in names):
            raise InvalidRequest(
                f"outputs must be a list of one or more names, or None for all, not {outputs!r}."
            )
        outputs = tuple(dict.fromkeys(map(plain_str, names)))
    if not isinstance(cache_salt, str | bytes):
        raise InvalidRequest(f"cache_salt must be str or bytes, not {type(cache_salt).__name__}.")
    if isinstance(request_id, str) and request_id[:1] == "#" and request_id[1:].isdigit():
        raise InvalidRequest(f"Ids like {request_id!r} are the engine's own. Choose another.")
    return Options(
        None if request_id is None else checked_id("request_id", request_id),
        int(priority or 0),
        max(to_ns(queue_timeout), 1) if queue_timeout else 0,
        outputs,
        _digest(cache_salt) if cache_salt else b"",
        None if sequence_id is None else checked_id("sequence_id", sequence_id),
        bool(start),
        bool(end),
        stream,
    )


def _digest(salt: str | bytes) -> bytes:
    """Options stay in the trace, which must not keep a caller's text, however long it is."""
    return sha256(salt.encode(errors="surrogatepass") if isinstance(salt, str) else salt).digest()


def checked_id(what: str, value: object) -> str | int:
    if isinstance(value, str):
        if len(value) <= MAX_ID_LENGTH:
            return plain_str(value)
        raise InvalidRequest(f"{what} has {len(value)} characters; the limit is {MAX_ID_LENGTH}.")
    if (type(value) is int or is_whole(value, 0)) and 0 <= int(value) < 2**64:  # type: ignore[call-overload]
        return int(value)  # type: ignore[call-overload, no-any-return]
    raise InvalidRequest(f"{what} must be a string or a whole number below 2**64, not {value!r}.")
