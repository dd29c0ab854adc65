"""The stages of one run: collect, call the model, split. Executors decide where they run."""

import inspect
from collections.abc import Callable
from typing import Any

from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.core.errors import DeviceLost, Error, WrongReturn, blame
from greenroom_actors.core.job import NOTHING, Job, Results
from greenroom_actors.core.model import Model
from greenroom_actors.core.stream import Stream
from greenroom_actors.messages import Done, Failed, Yielded


class Runner:
    """Each run ends in `finish`, `finish_stream` or `fail`, which give its buffers back."""

    def __init__(
        self, name: str, model: Model, collector: Collector, now: Callable[[], int], streams: bool
    ) -> None:
        self.execute: Callable[[Any], Any] = model.execute
        self.streams = streams
        self.thins = True  # False if the executor calls `drop_ended` itself.
        self.collector = collector
        self.culprit = f"Model {name!r}"
        self.now = now

    def collect(self, job: Job) -> bool:
        """Make `job.collected`. Says whether any request is left for the model."""
        record = job.record
        record.started_ns = self.now()
        if record.has_cancelled and job.steps is None:
            if self.thins:
                drop_ended(job)
            if not job.requests:
                return False
        job.collected = collected = self.collector.collect(job)
        if self.streams:
            job.closing = set()
        record.collected_ns = self.now()
        return collected.failures is None or len(collected.failures) < len(job.requests)

    def finish(self, job: Job, returned: Any) -> Done:
        job.record.computed_ns = self.now()
        results, all_ok = self._split(job, returned, partial=False)
        self.release(job)
        job.record.split_ns = self.now()
        return Done(job, results, all_ok)

    def emit(self, job: Job, yielded: Any) -> Yielded:
        job.record.computed_ns = self.now()
        results, _ = self._split(job, yielded, partial=True)
        assert isinstance(results, list)
        for request, result in zip(job.requests, results):
            if result is not NOTHING and isinstance(stream := request.reply, Stream):
                stream.produced += 1
        closing, job.closing = tuple(job.closing or ()), set()
        return Yielded(job, results, closing)

    def finish_stream(self, job: Job) -> Done:
        """End a job that has no more to give."""
        results: list[Any] = [NOTHING] * len(job.requests)
        if job.collected is not None:
            _put_failures(job.collected, results)
            job.record.computed_ns = job.record.split_ns = self.now()
        self.release(job)
        return Done(job, results, all_ok=False)

    def fail(self, job: Job, raised: BaseException, *, answered: bool = False) -> Failed:
        job.record.computed_ns = self.now()
        error: Error = blame(self.culprit, raised)
        try:
            error = self.collector.diagnose(error)
            self.release(job)
        except Exception as also:
            error.add_note(f"Cleaning up also failed: {also!r}")
        return Failed(job, error, not answered and not isinstance(error, WrongReturn | DeviceLost))

    def release(self, job: Job) -> None:
        collected, job.collected, job.responses = job.collected, None, None
        if collected is not None:
            self.collector.release(collected)

    def _split(self, job: Job, returned: Any, *, partial: bool) -> tuple[Results, bool]:
        try:
            results, all_ok = self.collector.split(job, job.collected, returned, partial)
        except WrongReturn as error:
            raise WrongReturn(f"{self.culprit} {misuse(returned) or error}") from None
        if job.collected.failures:
            assert isinstance(results, list)
            _put_failures(job.collected, results)
            return results, False
        return results, all_ok


def drop_ended(job: Job) -> None:
    # Read each reply once: the loop may be ending requests meanwhile.
    live = [request.reply is not None for request in job.requests]
    job.dropped = [request for request, keep in zip(job.requests, live) if not keep]
    job.payloads = [payload for payload, keep in zip(job.payloads, live) if keep]
    job.requests = [request for request, keep in zip(job.requests, live) if keep]
    job.record.requests = len(job.requests)
    job.record.rows = sum(request.spec.rows for request in job.requests)


def _put_failures(collected: Collected, results: list[Any]) -> None:
    for position, error in (collected.failures or {}).items():
        results[position] = error


def misuse(returned: object) -> str | None:
    if inspect.iscoroutine(returned):
        returned.close()
        return "returned a coroutine. Make the model itself an `async def`, or await inside it."
    if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
        return "returned a generator. To stream, make the model itself a generator function."
    return None
