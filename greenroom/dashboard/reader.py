"""Answers the dashboard's questions, and keeps what it has shown so that a click can open it."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator

from greenroom.dashboard.findings import TITLES, findings
from greenroom.dashboard.views import Json, key_of
from greenroom.dashboard.views.actors import RATE_SECONDS, actors
from greenroom.dashboard.views.batch import batch_view, company, find_batch
from greenroom.dashboard.views.overview import overview
from greenroom.dashboard.views.requests import (
    LISTED,
    notable,
    request_row,
    requests_view,
    subject,
    waterfall,
)
from greenroom.dashboard.views.slots import slots
from greenroom.dashboard.views.timeline import timeline
from greenroom.observe.explain import find, steps_of
from greenroom.observe.tracefile.format import ActorEntry
from greenroom.observe.tracefile.snapshot import EngineSnapshot
from greenroom_actors.core.errors import UnknownRequest
from greenroom_actors.core.request import Refused, Request
from greenroom_actors.endpoint.history import SECOND_NS, RequestTimeline

MAX_PINNED = 2048
TIMELINES_KEPT = 3


class Reader:
    """`look` gives the present snapshot, with the whole trace or as much as a poll may read."""

    def __init__(self, look: Callable[[bool], EngineSnapshot]) -> None:
        self._look = look
        self._pinned: OrderedDict[str, RequestTimeline | Refused | Request] = OrderedDict()
        self._shown: deque[EngineSnapshot] = deque(maxlen=TIMELINES_KEPT)
        self._opened: deque[EngineSnapshot] = deque(maxlen=1)  # Safe from other viewers' polls.
        self._actors: deque[tuple[int, dict[str, ActorEntry]]] = deque(maxlen=RATE_SECONDS)

    def overview(self, snapshot: EngineSnapshot) -> Json:
        return overview(snapshot)

    def slots(self, snapshot: EngineSnapshot) -> Json:
        return slots(snapshot)

    def findings(self, snapshot: EngineSnapshot) -> Json:
        return {"findings": findings(snapshot), "rules": TITLES}

    def actors(self, snapshot: EngineSnapshot) -> Json:
        earlier, now_ns = self._actors, snapshot.now_ns
        recent = (each for at_ns, each in earlier if now_ns - at_ns < 2 * RATE_SECONDS * SECOND_NS)
        view = actors(snapshot, next(recent, {}))
        if not earlier or now_ns - earlier[-1][0] > SECOND_NS // 2:
            earlier.append((now_ns, {entry.name: entry for entry in snapshot.actors}))
        return view

    def timeline(
        self,
        snapshot: EngineSnapshot,
        before: int | None = None,
        around: int | None = None,
        run: str | None = None,
    ) -> Json:
        _check_run(snapshot, run)
        if (number := around if before is None else before) is None:
            snapshot.detach()
            self._shown.append(snapshot)
            return timeline(snapshot)
        then = self._holding(snapshot, number)
        # `ago` counts back from that time.
        return {"time": then.unix_time} | timeline(then, before, around)

    def batch(self, snapshot: EngineSnapshot, number: int, run: str | None = None) -> Json:
        _check_run(snapshot, run)
        then = self._holding(snapshot, number)
        batch = find_batch(then, number)
        assert batch is not None
        members, following = company(then, batch)
        for request in *members, *filter(None, [following]):
            self._pin(snapshot, _fuller(snapshot.story(request), then.story(request)))
        return batch_view(then, batch, members, following)

    def requests(self, snapshot: EngineSnapshot, model: str | None = None) -> Json:
        lists = notable(snapshot, model)
        for stories in lists.values():
            for story in stories:
                self._pin(snapshot, story)
        return requests_view(snapshot, lists)

    def request(
        self, snapshot: EngineSnapshot, key: str | None = None, id: str | None = None
    ) -> Json:
        story, *others = (
            self._by_id(snapshot, id or "") if key is None else [self._by_key(snapshot, key)]
        )
        for each in story, *others:
            self._pin(snapshot, each)
        for step in steps_of(snapshot, story.request) if isinstance(story, RequestTimeline) else ():
            self._pin(snapshot, snapshot.story(step))
        return waterfall(snapshot, story) | {
            "others": [request_row(snapshot, each) for each in others]
        }

    def _pin(self, snapshot: EngineSnapshot, story: RequestTimeline | Refused) -> None:
        # A live request's story goes on, so it is read again when it is opened.
        live = (
            story.request
            if isinstance(story, RequestTimeline) and story.request.ended_ns < 0
            else None
        )
        self._pinned[key := key_of(snapshot, subject(story))] = live or story
        self._pinned.move_to_end(key)
        if len(self._pinned) > MAX_PINNED:
            self._pinned.popitem(last=False)

    def _moments(self, snapshot: EngineSnapshot) -> Iterator[EngineSnapshot]:
        yield from (*self._opened, *reversed(self._shown), snapshot)
        yield self._look(True)

    def _holding(self, snapshot: EngineSnapshot, number: int) -> EngineSnapshot:
        """The snapshot that shows most of what was around a batch."""
        for then in self._moments(snapshot):
            if any(batch.number == number for batch in then.batches):
                then.detach()
                self._opened.append(then)
                return then
        for then in snapshot, *self._shown:
            if find_batch(then, number):
                return then
        raise UnknownRequest(
            f"The trace no longer holds batch {number}. Engine(trace_capacity=...) keeps more."
        )

    def _by_key(self, snapshot: EngineSnapshot, key: str) -> RequestTimeline | Refused:
        run, _, digits = key.partition("-")
        _check_run(snapshot, run)
        pinned = self._pinned.get(key)
        if isinstance(pinned, RequestTimeline | Refused):
            return pinned
        for memory in snapshot.memories.values():
            for story in *memory.slowest, *memory.failures:
                if key_of(snapshot, subject(story)) == key:
                    return story
        if pinned is not None:
            return snapshot.story(pinned)
        number = int(digits) if digits.isdecimal() and len(digits) < 20 else -1
        sampled = [
            request for memory in snapshot.memories.values() for request in memory.requests()
        ]
        for then in self._moments(snapshot):
            for request in *then.requests(), *sampled:
                if request.number == number:
                    return _fuller(snapshot.story(request), then.story(request))
        raise UnknownRequest("The trace no longer holds that request.")

    def _by_id(self, snapshot: EngineSnapshot, text: str) -> list[RequestTimeline | Refused]:
        """What is typed has no type, so digits may mean a string or a number."""
        whole = self._look(True)
        ids: list[str | int] = [text]
        if text.isdecimal() and len(text) <= 20:
            ids.append(int(text))
        found, errors = [], []
        for request_id in ids:
            try:
                found += find(whole, request_id, LISTED)
            except UnknownRequest as error:
                errors.append(error)
        stories = {key_of(snapshot, subject(story)): story for story in found}
        for key, pinned in reversed(self._pinned.items()):
            shown = pinned.request if isinstance(pinned, RequestTimeline) else pinned
            named = (shown.request_id if isinstance(shown, Refused) else shown.id) in ids
            if named and key not in stories and len(stories) < LISTED:
                stories[key] = self._by_key(snapshot, key)
        if not stories:
            raise errors[0]
        return list(stories.values())


def _check_run(snapshot: EngineSnapshot, run: str | None) -> None:
    if run not in (None, snapshot.run):
        raise UnknownRequest(
            "That link is to another run: the service has restarted, or another of its processes "
            "has answered."
        )


def _fuller(now: RequestTimeline, then: RequestTimeline) -> RequestTimeline:
    return now if now.known_from_ns <= max(now.request.queued_ns, then.known_from_ns) else then
