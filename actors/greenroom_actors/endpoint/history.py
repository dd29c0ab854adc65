"""What a model remembers of its ended requests, for longer than the trace and in fixed memory.

Under load the trace holds a fraction of a second, so a slow request leaves it before it has ended.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from greenroom_actors.core.records import Incident, Waited, WaitReason
from greenroom_actors.core.request import MAX_LEVELS, Refused, Request, by_level

SECOND_NS = 10**9
SECONDS_KEPT = 60
SAMPLES_KEPT = 1024
SAMPLES_EACH_SECOND = 256
SAMPLES_EACH_LEVEL = 128
SLOWEST_EACH_SECOND = 2
FAILURES_KEPT = 128
FAILURES_EACH_SECOND = 8  # Of one kind, so that a flood of one does not hide the others.
WAITS_KEPT = 1024
INCIDENTS_KEPT = 32
HOLDS_KEPT = 128  # For each request.


class RequestTimeline(Struct, frozen=True, gc=False):
    """A request, with the waits of its queue that explain it."""

    request: Request
    waits: tuple[Waited, ...]
    known_from_ns: int = 0  # Earlier waits have been forgotten.


class Second(Struct, frozen=True, gc=False):
    """One second in which requests ended or were refused."""

    start_ns: int
    ended: int
    failed: int  # Refusals too.
    p50_ns: int
    p99_ns: int
    succeeded: int
    cancelled: int
    live: int  # When the first of them ended.
    limits: dict[str, int]  # How many each setting turned away.
    levels: dict[int, int]  # How many ended at each priority level.


class History:
    """An even sample of the requests, the slowest and the failed, and totals for each second."""

    def __init__(self, count_live: Callable[[], int]) -> None:
        self.sample: deque[Request] = deque(maxlen=SAMPLES_KEPT)
        # The latest of each level, since a few urgent requests would be lost in the sample.
        self.levels: dict[int, deque[Request]] = {}
        self.incidents: deque[Incident] = deque(maxlen=INCIDENTS_KEPT)
        self.failures: deque[RequestTimeline | Refused] = deque(maxlen=FAILURES_KEPT)
        self.waits: deque[Waited] = deque(maxlen=WAITS_KEPT)
        self._count_live = count_live
        self._open_waits: dict[str, tuple[WaitReason, int, int]] = {}  # Why, since when, and level.
        self._past: deque[tuple[Second, list[RequestTimeline]]] = deque(maxlen=SECONDS_KEPT)
        self._slowest: list[RequestTimeline] = []
        self._failed: Counter[str] = Counter()
        self._limits: Counter[str] = Counter()
        self._ended_at: Counter[int] = Counter()
        self._until_ns = self._ended = self._skip = self._refused = self._cancelled = self._live = 0
        self._stride = 1
        self._slow_ns = -1  # What a request must pass to be among this second's slowest.

    def ended(self, requests: Sequence[Request], now_ns: int, all_ok: bool, oldest_ns: int) -> None:
        """Called for every batch. `oldest_ns` is the first arrival of those that succeeded."""
        if now_ns >= self._until_ns:
            self._next_second(now_ns)
        count, skip = len(requests), self._skip
        self._ended += count
        if skip < count:
            self.sample.extend(requests[skip :: self._stride])
        self._skip = (skip - count) % self._stride
        if requests[0].level:
            self._keep_by_level(requests)
        oldest, before_ns = None, now_ns - self._slow_ns
        if all_ok and oldest_ns >= before_ns:
            return
        for request in requests:
            if request.arrived_ns < before_ns:
                oldest, before_ns = request, request.arrived_ns
        if oldest is not None:
            self._keep_slow(oldest)
        if not all_ok:
            for request in requests:
                if request.failure == "Cancelled":
                    self._cancelled += 1
                elif request.failure is not None and self._has_room(request.failure):
                    self.failures.append(self.story(request, now_ns))

    def note_incident(self, incident: Incident) -> None:
        """A load is retried for ever, which must not push out the loss that led to it."""
        last = next(
            (each for each in reversed(self.incidents) if each.actor == incident.actor), None
        )
        if last and last.kind == incident.kind == "load_failed" and last.cause == incident.cause:
            self.incidents.remove(last)
            incident = replace(incident, times=last.times + 1)
        self.incidents.append(incident)

    def limited(self, limit: str, now_ns: int) -> None:
        if now_ns >= self._until_ns:
            self._next_second(now_ns)
        self._limits[limit] += 1

    def refused(self, refusal: Refused) -> None:
        if refusal.at_ns >= self._until_ns:
            self._next_second(refusal.at_ns)
        self._refused += 1
        if self._has_room(refusal.failure):
            self.failures.append(refusal)

    def story(self, request: Request, end_ns: int) -> RequestTimeline:
        queue, queued_ns = request.queue, request.queued_ns
        since = list(takewhile(lambda wait: wait.until_ns > queued_ns, reversed(self.waits)))
        first = (request.progress and request.progress.first_step) or request.batch
        left_ns = first.formed_ns if first else end_ns
        waits = [*reversed(since), *self.open_waits(end_ns)]
        waits = [wait for wait in waits if wait.queue == queue and wait.since_ns < left_ns]
        return RequestTimeline(
            request, tuple(waits), since[-1].until_ns if len(since) == WAITS_KEPT else 0
        )

    def waiting(
        self, queue: str, reason: WaitReason | None, now_ns: int, level: int
    ) -> Waited | None:
        """Gives the wait that this ends, if there is one."""
        before = self._open_waits.pop(queue, None)
        if reason is not None:
            self._open_waits[queue] = reason, now_ns, level
        if before is None:
            return None
        why, since_ns, level = before
        self.waits.append(waited := Waited(queue, why, since_ns, now_ns, level))
        return waited

    def open_waits(self, now_ns: int) -> list[Waited]:
        return [
            Waited(queue, why, since_ns, now_ns, level)
            for queue, (why, since_ns, level) in self._open_waits.items()
        ]

    def slowest(self) -> list[RequestTimeline]:
        return [story for _, stories in self._past for story in stories] + self._slowest

    def seconds(self) -> list[Second]:
        """Oldest first. The last may not be over."""
        return [second for second, _ in self._past] + ([self._second()] if self._until_ns else [])

    def _keep_by_level(self, requests: Sequence[Request]) -> None:
        for level, own in by_level(requests).items():
            if level and level not in self.levels and len(self.levels) < MAX_LEVELS:
                self.levels[level] = deque(maxlen=SAMPLES_EACH_LEVEL)
            if level in self.levels:
                self.levels[level].extend(own)
                self._ended_at[level] += len(own)

    def _keep_slow(self, request: Request) -> None:
        slowest = self._slowest
        slowest.append(self.story(request, request.ended_ns))
        slowest.sort(key=lambda story: story.request.arrived_ns - story.request.ended_ns)
        del slowest[SLOWEST_EACH_SECOND:]
        if len(slowest) == SLOWEST_EACH_SECOND:
            self._slow_ns = slowest[-1].request.ended_ns - slowest[-1].request.arrived_ns

    def _has_room(self, failure: str) -> bool:
        self._failed[failure] += 1
        return self._failed[failure] <= FAILURES_EACH_SECOND

    def _second(self) -> Second:
        start_ns = self._until_ns - SECOND_NS
        sampled = takewhile(lambda request: request.ended_ns >= start_ns, reversed(self.sample))
        took = sorted([request.ended_ns - request.arrived_ns for request in sampled]) or [0]
        p50_ns, p99_ns = took[len(took) // 2], took[len(took) * 99 // 100]
        failed = self._failed.total()
        return Second(
            start_ns=start_ns,
            ended=self._ended,
            failed=failed,
            p50_ns=p50_ns,
            p99_ns=p99_ns,
            succeeded=self._ended - self._cancelled - (failed - self._refused),
            cancelled=self._cancelled,
            live=self._live,
            limits=dict(self._limits),
            levels=dict(self._ended_at),
        )

    def _next_second(self, now_ns: int) -> None:
        if self._until_ns:
            self._past.append((self._second(), self._slowest))
        busy = now_ns < self._until_ns + SECOND_NS
        # Odd, so that it does not always fall on the same place in a batch of 8 or 32.
        self._stride = self._ended // SAMPLES_EACH_SECOND | 1 if busy else 1
        self._until_ns = now_ns - now_ns % SECOND_NS + SECOND_NS
        self._slowest, self._slow_ns = [], -1
        self._ended = self._skip = self._refused = self._cancelled = 0
        self._live = self._count_live()
        for counts in self._failed, self._limits, self._ended_at:
            counts.clear()
