"""The worker's side, in a child process or a Ray actor: one copy of a model, answering calls."""

import inspect
from collections.abc import Awaitable, Iterator, Mapping
from functools import cache
from itertools import islice
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from msgspec import Struct
from numpy import ndarray

from greenroom.workers.packing import ReplyPickler, pack, seal, unpack
from greenroom.workers.transport import BatchInfo, Packed, WorkerCall, WorkerReply
from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.collector.items import MAX_RESULTS
from greenroom_actors.collector.layout import BatchLayout
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.batch import make_batch
from greenroom_actors.core.errors import DeviceLost, WrongReturn, blame
from greenroom_actors.core.job import Job
from greenroom_actors.core.model import InstanceInfo, Model, is_async
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import InputSpec, Request, SequenceId, SequenceStep
from greenroom_actors.instance.runner import misuse
from greenroom_actors.schedulers.sequence.record import UnpicklableValue
from greenroom_runtime.tensors.host import as_tensor, on_host
from greenroom_runtime.threads import ModelLoop, run_on_loop

_MAX_NOTICES = 2**16
_WAITING: Any = object()  # In place of the reply of a request that has not ended.
_END = object()
_GENERATORS = GeneratorType, AsyncGeneratorType

# What the model gave (None as a stream begins, and as it ends), the positions that it finished,
# the steps' states, and whether the worker holds values that a `release` would free.
Result = tuple[Packed, tuple[int, ...], Packed, bool]


class _SequenceStates:
    """The state dicts of sequences, which travel with each step and come back with it.

    A value that cannot be pickled stays here until its sequence ends, and a token travels.
    """

    def __init__(self) -> None:
        self.kept: dict[SequenceId, dict[int, object]] = {}

    def restore(self, steps: list[SequenceStep | None], packed: Packed) -> None:
        states = [{} for _ in steps] if packed is None else unpack(packed)
        for step, state in zip(steps, states):
            if step is None:
                continue
            step.state = state
            if before := self.kept.pop(step.sequence_id, None):
                # Older values can go. These may be needed again, if this step is rolled back.
                self.kept[step.sequence_id] = used = {}
                for key, value in state.items():
                    if type(value) is UnpicklableValue:
                        state[key] = used[value.token] = before[value.token]

    def save(self, steps: list[SequenceStep | None]) -> Packed:
        """Each step's state and `again`, or None if they are all as new."""
        if not any(step and (step.state or step.again) for step in steps):
            return None
        try:
            return seal([step and (step.state, step.again) for step in steps], ReplyPickler)
        except Exception:
            return seal([step and (self._tokens(step), step.again) for step in steps], ReplyPickler)

    def _tokens(self, step: SequenceStep) -> dict[Any, Any]:
        state: dict[Any, Any] = step.state.copy()
        for key, value in state.items():
            try:
                seal(value, ReplyPickler)
            except Exception:
                self.kept.setdefault(step.sequence_id, {})[id(value)] = value
                state[key] = UnpicklableValue(id(value))
        return state


class _RunningBatch(Struct):
    job: Job  # A copy of the engine's, from which `Batch` reads.
    collected: Collected
    of_items: bool


class WorkerService:
    """One thread calls `answer`, and any may call `notice`."""

    _model: Model
    _info: InstanceInfo
    _async: bool

    def __init__(self) -> None:
        self._gpu: Collector | None = None
        self._loop_thread: ModelLoop | None = None
        self._states = _SequenceStates()
        self._runs: dict[
            int, _RunningBatch
        ] = {}  # The batch that is running, and streams set aside.
        self._ended: dict[int, None] = {}  # A notice may overtake its batch.

    def answer(self, call: WorkerCall) -> WorkerReply:
        verb, args = call
        try:
            return True, getattr(self, verb)(*args)
        except BaseException as raised:
            return False, seal(self._diagnose(raised), ReplyPickler)

    def notice(self, numbers: list[int]) -> None:
        ended = self._ended
        ended.update(dict.fromkeys(numbers))
        if len(ended) > _MAX_NOTICES:
            self._ended = dict.fromkeys(list(ended)[-_MAX_NOTICES // 2 :])
        for run in list(self._runs.values()):
            _mark_ended(run.job, ended)

    def install(self, packed: Packed) -> None:
        self._model, self._info = unpack(packed)
        self._async = is_async(self._model.execute)
        if self._info.device != "cpu":
            from greenroom_actors.collector.gpu.collector import DeviceCollector, resolve_devices

            resolve_devices(self._info.device)
            # The engine has done the gathering, so here a batch is one request with no rows.
            host_only = [spec for spec in self._info.config.inputs if spec.is_shape_tensor]
            layout = BatchLayout(ModelConfig(inputs=host_only))
            self._gpu = DeviceCollector(layout, self._model, self._info)

    def hook(self, name: str, args: tuple[Any, ...]) -> None:
        if name == "release":
            self._states.kept.pop(args[0], None)
        result = getattr(self._model, name)(*((self._info,) if name == "load" else args))
        if inspect.isawaitable(result):
            self._await(result)

    def run(
        self, inputs: Packed, info: BatchInfo, states: Packed, ended: list[int], streams: bool
    ) -> Result:
        job = self._rebuild_job(info, states)
        job.closing = set() if streams else None
        number, given = job.record.number, unpack(inputs)
        self._runs[number] = run = _RunningBatch(
            job, self._collect(job, given), type(given) is list
        )
        try:
            if ended or self._ended:
                _mark_ended(job, {*ended, *filter(self._ended.__contains__, info[2])})
            return self._step(run, self._start)
        finally:
            if job.responses is None:
                self.close(number)

    def resume(self, number: int, ended: list[int]) -> Result:
        """Take a stream to its next `yield`."""
        run = self._runs[number]
        _mark_ended(run.job, set(ended))
        return self._step(run, self._next)

    def close(self, number: int) -> None:
        run = self._runs.pop(number)
        try:
            if inspect.isasyncgen(responses := run.job.responses):
                self._await(responses.aclose())
            elif responses is not None:
                responses.close()
        finally:
            if self._gpu is not None:
                self._gpu.release(run.collected)

    def _start(self, run: _RunningBatch) -> Packed:
        returned = self._model.execute(run.collected.batch)
        if self._async and inspect.isawaitable(returned):
            returned = self._await(returned)
        elif run.job.closing is not None and isinstance(returned, _GENERATORS):
            run.job.responses = returned
            return None
        return _packed(returned, run.of_items)

    def _next(self, run: _RunningBatch) -> Packed:
        if inspect.isasyncgen(responses := run.job.responses):
            yielded = self._await(anext(responses, _END))
        else:
            yielded = next(responses, _END)
        return None if yielded is _END else _packed(yielded, False)

    def _step(self, run: _RunningBatch, step: Any) -> Result:
        if self._gpu is None or self._async:
            packed = step(run)
        else:
            packed = self._gpu.call(lambda _: step(run), run.collected)
        job = run.job
        if closing := tuple(job.closing or ()):
            job.closing = set()
        return (
            packed,
            closing,
            job.steps and self._states.save(job.steps),
            bool(self._states.kept),
        )

    def _rebuild_job(self, info: BatchInfo, states: Packed) -> Job:
        number, reason, numbers, rows, options, steps = info
        record = BatchRecord(number, "", reason, len(rows), sum(rows), 0, 0, self._info.index)  # type: ignore[arg-type]
        requests = [
            Request(own, None, _spec(count), _WAITING, "", 0, 0, chosen)
            for own, count, chosen in zip(numbers, rows, options)
        ]
        job = Job(requests, [], record)
        if steps is not None:
            job.steps = [step and SequenceStep(None, *step[:3], None, step[3]) for step in steps]
            self._states.restore(job.steps, states)
        return job

    def _collect(self, job: Job, given: Any) -> Collected:
        if type(given) is list:
            return Collected(given)
        if self._gpu is None:
            return Collected(make_batch(job, given))
        job.payloads = [given]
        return self._gpu.collect(job)

    def _diagnose(self, raised: BaseException) -> BaseException:
        if self._gpu is None or not isinstance(raised, Exception):
            return raised
        error = self._gpu.diagnose(blame("The model", raised))
        return error if isinstance(error, DeviceLost) else raised

    def _await(self, awaitable: Awaitable[Any]) -> Any:
        """The loop runs between calls too, for the tasks that a model starts."""

        async def guarded() -> tuple[Any, BaseException | None]:
            try:
                return await awaitable, None
            except BaseException as raised:  # A task cannot carry every kind.
                return None, raised

        self._loop_thread = self._loop_thread or ModelLoop("greenroom")
        result, raised = run_on_loop(self._loop_thread.loop, guarded())
        if raised is not None:
            raise raised
        return result


@cache
def _spec(rows: int) -> InputSpec:
    return InputSpec(rows)


def _mark_ended(job: Job, ended: Any) -> None:
    for request in job.requests:
        if request.number in ended:
            request.reply = None


def _packed(returned: Any, of_items: bool) -> Packed:
    """The engine checks what was returned, as it does for a thread."""
    if of_items:
        if isinstance(returned, Iterator):
            returned = list(islice(returned, MAX_RESULTS))
    elif isinstance(returned, list):
        returned = [_on_host(entry) for entry in returned]
    else:
        returned = _on_host(returned)
    try:
        return (seal if of_items else pack)(returned, ReplyPickler)
    except Exception as error:
        if how := misuse(returned):
            raise WrongReturn(f"The model {how}") from None
        raise TypeError(f"its result cannot be pickled, to leave the worker: {error}") from error


def _on_host(outputs: Any) -> Any:
    if not isinstance(outputs, Mapping):
        return outputs
    arrays = dict(outputs)
    for name, value in arrays.items():
        if type(value) is ndarray:
            continue
        try:
            tensor = as_tensor(value)
        except (TypeError, ValueError, BufferError):  # The engine refuses it, if it is wanted.
            continue
        arrays[name] = on_host(tensor)
    return arrays
