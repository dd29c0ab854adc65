"""The requests that deserve a look, and the waterfall of one."""

from collections import Counter
from heapq import nlargest, nsmallest
from itertools import islice
from operator import attrgetter

from greenroom.dashboard.views import Json, key_of, label, shapes
from greenroom.observe.explain import (
    BatchRun,
    LaterSteps,
    RecordedWait,
    outcome_of,
    steps_of,
    tell,
    waits_of,
)
from greenroom.observe.tracefile.format import model_key
from greenroom.observe.tracefile.snapshot import EngineSnapshot
from greenroom.observe.words import waited
from greenroom_actors.core.errors import NotLoaded
from greenroom_actors.core.request import Refused, Request
from greenroom_actors.endpoint.history import RequestTimeline

LISTED = 12
_LIVE_SEARCHED = 4096  # In each model.

Notable = dict[str, list[RequestTimeline | Refused]]


def subject(story: RequestTimeline | Refused) -> Request | Refused:
    return story.request if isinstance(story, RequestTimeline) else story


def notable(snapshot: EngineSnapshot, model: str | None = None) -> Notable:
    """`model` is a name, for all its versions, or a name and a version."""
    memories = [
        memory
        for key, memory in snapshot.memories.items()
        if model in (None, key, key.rpartition("/")[0])
    ]
    if model is not None and not memories:
        raise NotLoaded(f"There is no model {model!r:.200}. The models are {[*snapshot.memories]}.")
    # Else one slow model, such as a language model, would fill the list.
    each = max(LISTED // max(sum(bool(memory.slowest) for memory in memories), 1), 1)
    slow = [story for memory in memories for story in nlargest(each, memory.slowest, _took_ns)]
    failed = (story for memory in memories for story in memory.failures)
    live = [request for memory in memories for request in islice(memory.live, _LIVE_SEARCHED)]
    return {
        "slowest": [*nlargest(LISTED, slow, _took_ns)],
        "failed": nlargest(LISTED, failed, _ended_ns),
        "live": list(map(snapshot.story, nsmallest(LISTED // 2, live, attrgetter("number")))),
    }


def requests_view(snapshot: EngineSnapshot, lists: Notable) -> Json:
    rows = {
        name: [request_row(snapshot, story) for story in stories] for name, stories in lists.items()
    }
    return {"models": {key: label(snapshot, key) for key in snapshot.memories}, **rows}


def waterfall(snapshot: EngineSnapshot, story: RequestTimeline | Refused) -> Json:
    """`engine.explain`, with each line beside the time that it covers."""
    told = tell(snapshot, story)
    view: Json = {
        "key": key_of(snapshot, subject(story)),
        "id": str(told.id),
        "model": label(snapshot, _model_key(story)),
        "outcome": told.outcome,
        "failure": told.failure,
        "arrived": told.arrived,
        "seconds": told.seconds,
        "priority": told.priority,
        "cached": told.cached,
        "summary": told.summary,
        "text": str(told),
        "parts": list(map(_part, told.parts)),
    }
    if isinstance(story, Refused):
        return view | {"shapes": shapes(story.spec) if story.spec else "", "steps": []}
    request = story.request
    steps = [
        {
            "key": key_of(snapshot, step),
            "start": (step.arrived_ns - request.arrived_ns) / 1e9,
            "seconds": about.seconds,
            "words": str(about).splitlines()[0],
        }
        for step, about in zip(steps_of(snapshot, request), told.steps)
    ]
    return view | {"shapes": shapes(request.spec), "steps": steps}


def _part(part: RecordedWait | BatchRun | LaterSteps) -> Json:
    view = {"start": part.start, "seconds": part.seconds, "words": str(part)}
    if isinstance(part, LaterSteps):
        return view | {"kind": "tokens"}
    if isinstance(part, RecordedWait):
        return view | {"kind": "wait", "reason": part.reason}
    return view | {
        "kind": "run",
        "reason": part.reason,
        "batch": part.number,
        "failure": part.failure,
    }


def _model_key(story: RequestTimeline | Refused) -> str:
    if isinstance(story, Refused):
        return f"{story.model}/{story.version}"
    return model_key(story.request.queue)


def _took_ns(story: RequestTimeline) -> int:
    return story.request.ended_ns - story.request.arrived_ns


def _ended_ns(story: RequestTimeline | Refused) -> int:
    return story.request.ended_ns if isinstance(story, RequestTimeline) else story.at_ns


def request_row(snapshot: EngineSnapshot, story: RequestTimeline | Refused) -> Json:
    if isinstance(story, Refused):
        return {
            "key": key_of(snapshot, story),
            "id": None if story.request_id is None else str(story.request_id),
            "model": label(snapshot, _model_key(story)),
            "outcome": "refused",
            "failure": story.failure,
            "ago": (snapshot.now_ns - story.at_ns) / 1e9,
            "seconds": 0,
            "waits": [],
        }
    request, waits_ns = story.request, Counter[str]()
    for reason, since_ns, until_ns in waits_of(snapshot, story):
        waits_ns[reason] += until_ns - since_ns
    return {
        "key": key_of(snapshot, request),
        "id": str(request.id),
        "model": label(snapshot, _model_key(story)),
        "outcome": outcome_of(request),
        "failure": request.failure,
        "ago": (snapshot.now_ns - snapshot.end_ns(request)) / 1e9,
        "seconds": (snapshot.end_ns(request) - request.arrived_ns) / 1e9,
        "waits": [
            {"reason": reason, "words": waited(reason), "seconds": total_ns / 1e9}
            for reason, total_ns in waits_ns.most_common()
        ],
    }
