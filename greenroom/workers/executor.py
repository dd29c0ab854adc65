"""The engine's side of a worker. Batches are gathered and split here, and computed there."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from greenroom.workers.packing import ModelPickler, pack, seal, unpack
from greenroom.workers.transport import BatchInfo, Packed, StepInfo, Transport, Verb, WorkerGone
from greenroom_actors.core.errors import ConfigError, DeviceLost, InstanceLost, InvalidRequest
from greenroom_actors.core.job import Job
from greenroom_actors.core.model import FunctionModel, Model, overrides
from greenroom_actors.core.request import Request, SequenceStep
from greenroom_actors.instance.executors.base import WorkerTerms, ignore
from greenroom_actors.instance.executors.thread import ThreadExecutor
from greenroom_actors.instance.runner import drop_ended
from greenroom_runtime.threads import post


class RemoteExecutor(ThreadExecutor):
    """A thread executor whose model is a stand-in, which waits for the worker's reply.

    A staged batch is sent from the second thread, so the worker has it before it is free.
    """

    def __init__(self, terms: WorkerTerms, transport: Transport, depth: int) -> None:
        super().__init__(terms.name, terms.loop, terms.deliver)
        self.depth = depth
        self.stand_in: Model = FunctionModel(self._execute)
        for hook in "load", "release", "unload":
            setattr(self.stand_in, hook, partial(self._hook, hook))
        self._terms = terms
        self._transport = transport
        self._killed = self._launched = self._keeps_state = False
        self._last_sent = threading.Lock()  # Held until the latest job has been sent.
        self._ended_requests: list[int] = []

    def launch(self) -> asyncio.Future[None]:
        return self._thread.call(self._launch, self._loop)

    def submit(self, job: Job) -> None:
        if job.responses is not None:
            super().submit(job)
            return
        if job.record.has_cancelled and job.steps is None:
            drop_ended(job)  # Not on a thread: the job may be handed back at any moment.
        before, self._last_sent = self._last_sent, threading.Lock()
        self._last_sent.acquire()
        dispatch = partial(self._dispatch, before, self._last_sent)
        if job.claim is None:
            self._thread.submit(partial(self._run, job, dispatch))
        else:
            self._prefetch(job, dispatch)

    def note_ended(self, request: Request) -> None:
        if not self._launched:  # The request was with the worker that this one replaces.
            return
        if not self._ended_requests and not self._loop.is_closed():
            self._loop.call_soon(self._notify)
        self._ended_requests.append(request.number)

    def interrupt(self) -> None:
        self._killed = True
        self._transport.kill()

    def stop(self, last: Callable[[], object] | None = None) -> None:
        self._thread.submit(self._transport.close)
        super().stop(last)

    def _forget_model(self) -> None:
        super()._forget_model()
        self._terms = replace(self._terms, model=Model(), deliver=ignore, on_death=ignore)

    def _launch(self) -> None:
        terms = self._terms
        try:
            model = seal((terms.model, terms.info), ModelPickler)
        except Exception as error:
            raise ConfigError(
                f"{terms.culprit} cannot be sent to a worker, since it cannot be pickled: {error}. "
                "Open files, sessions and connections in the `load` of a gr.Model."
            ) from error
        try:
            self._transport.open(self._on_end)
        except WorkerGone as gone:
            raise self._lost(gone) from None
        except OSError as error:
            raise InstanceLost(f"{terms.culprit} could not start a worker: {error}.") from error
        try:
            self._ask("install", model)
        except (ConfigError, InstanceLost):
            raise
        except BaseException as error:
            raise ConfigError(
                f"{terms.culprit} cannot be unpickled in its worker: {error!r}. The modules that "
                "it uses must be importable there."
            ) from error
        self._launched = True

    def _hook(self, name: str, *args: Any) -> None:
        needed = overrides(self._terms.model, name) or self._keeps_state
        if needed and self._launched and not self._killed:
            self._ask("hook", name, () if name == "load" else args)  # It has its InstanceInfo.

    def _dispatch(self, before: threading.Lock, sent: threading.Lock, job: Job) -> bool:
        """Gather and send a batch, in its turn. The stand-in is then given the job."""
        try:
            with before:
                if not self.runner.collect(job):
                    return False
                inputs, states = _packed_inputs(job)
                self._send(
                    "run", inputs, _batch_info(job), states, _ended(job), self.runner.streams
                )
                job.collected.batch = job
                return True
        finally:
            sent.release()

    def _execute(self, job: Job) -> Any:
        if job.claim is not None:  # Until now it has been waiting, not computing.
            waited_ns = self.runner.now() - job.record.collected_ns
            job.record.started_ns += waited_ns
            job.record.collected_ns += waited_ns
        if (returned := self._result(job)) is not None:
            return unpack(returned)
        next(responses := self._responses(job))  # So that closing it reaches the worker.
        return responses

    def _responses(self, job: Job) -> Iterator[Any]:
        try:
            yield
            while True:
                self._send("resume", job.record.number, _ended(job))
                if (yielded := self._result(job)) is None:
                    return
                yield unpack(yielded)
        finally:
            self._ask("close", job.record.number)

    def _result(self, job: Job) -> Packed:
        """Wait for a reply, and repeat on the job what the model did to its copy."""
        returned, closing, states, self._keeps_state = self._receive()
        if closing and job.closing is not None:
            job.closing.update(closing)
        if job.steps is not None:
            changes = [({}, False)] * len(job.steps) if states is None else unpack(states)
            for step, change in zip(job.steps, changes):
                if step is not None:
                    step.state.clear()
                    step.state.update(change[0])
                    step.again = change[1]
        return returned

    def _ask(self, verb: Verb, *args: Any) -> Any:
        self._send(verb, *args)
        return self._receive()

    def _send(self, verb: Verb, *args: Any) -> None:
        try:
            self._transport.send((verb, args))
        except WorkerGone as gone:
            raise self._lost(gone) from None

    def _receive(self) -> Any:
        try:
            succeeded, value = self._transport.receive()
        except WorkerGone as gone:
            raise self._lost(gone) from None
        if succeeded:
            return value
        try:
            raise unpack(value)
        except DeviceLost as lost:  # Only that process has lost it.
            raise self._lost(lost) from lost

    def _lost(self, why: Exception) -> InstanceLost:
        return InstanceLost(f"{self._terms.culprit} lost its worker: {str(why).rstrip('.')}.")

    def _notify(self) -> None:
        ended, self._ended_requests = self._ended_requests, []
        self._transport.notify(ended)

    def _on_end(self, gone: WorkerGone) -> None:
        # Through the thread, so that it comes after the replies that the worker gave.
        self._thread.submit(lambda: post(self._loop, self._terms.on_death, self, self._lost(gone)))


def _packed_inputs(job: Job) -> tuple[Packed, Packed]:
    batch, states = job.collected.batch, [step and step.state for step in job.steps or ()]
    try:
        inputs = seal(batch) if type(batch) is list else pack(dict(batch))
    except Exception as error:
        raise InvalidRequest(f"The item cannot be pickled, to reach a worker: {error}.") from error
    return inputs, seal(states) if any(states) else None


def _batch_info(job: Job) -> BatchInfo:
    requests = job.requests
    return (
        job.record.number,
        job.record.reason,
        [request.number for request in requests],
        [request.spec.rows for request in requests],
        [request.options for request in requests],
        None if job.steps is None else [*map(_step_info, job.steps)],
    )


def _step_info(step: SequenceStep | None) -> StepInfo:
    return None if step is None else (step.sequence_id, step.start, step.end, step.rowless)


def _ended(job: Job) -> list[int]:
    return [request.number for request in job.requests if request.reply is None]
