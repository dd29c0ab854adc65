"""On the instance's thread: builds a step for the model, and hands its tokens to their states."""

from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.core.errors import Error
from greenroom_actors.core.job import Job
from greenroom_actors.schedulers.generation.buffers import StepBuffers, build_buffers
from greenroom_actors.schedulers.generation.handover.format import pack
from greenroom_actors.schedulers.generation.handover.payload import KVPayload, prompt_slots
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.sampling import SampleRequest, SampleResult
from greenroom_actors.schedulers.generation.spec import ModelSpec
from greenroom_actors.schedulers.generation.state import GenerationState
from greenroom_actors.schedulers.generation.step import (
    GenerationEntry,
    ScheduledTokens,
    StepOutput,
    blame_decoding,
)


class StepInput(Struct, frozen=True):
    """What a language model executes. It returns a `Drawn` for each draw.

    If the step speculates, the model advances the states itself, since a draft's turn comes only
    once the token before it is taken. It then returns an `Advance` or an error for each work.
    """

    buffers: StepBuffers
    draws: list[SampleRequest]  # One for each of the buffers' logit rows, but for those of drafts.
    scheduled: list[ScheduledTokens]
    speculates: bool
    arriving: list[KVPayload]  # To put in the cache before the model runs.
    departing: dict[GenerationState, KVPayload]  # To fill from the cache once it has.


class StepCollector(Collector):
    def __init__(self, spec: ModelSpec, limits: Limits) -> None:
        self._spec = spec
        self._limits = limits

    def collect(self, job: Job) -> Collected:
        step: list[ScheduledTokens] = []
        draws: list[SampleRequest] = []
        arriving: list[KVPayload] = []
        departing: dict[GenerationState, KVPayload] = {}
        failures: dict[int, Error] = {}
        for position, generation in enumerate(job.payloads):
            scheduled: ScheduledTokens = generation.scheduled
            state: GenerationState = generation.state
            try:
                if scheduled.allocation.arriving and state.arrival is not None:
                    arriving.append(
                        KVPayload(
                            prompt_slots(self._limits, scheduled.allocation), state.arrival.cache
                        )
                    )
                elif state.departure is not None and scheduled.samples:
                    slots = prompt_slots(self._limits, scheduled.allocation)
                    departing[state] = KVPayload(
                        slots, np.empty(slots.count * self._spec.token_bytes, np.uint8)
                    )
                draws += state.draws() if scheduled.samples else ()
                step.append(scheduled)
            except Exception as error:
                failures[position] = blame_decoding(error)
        if not step:
            return Collected(None, failures)
        spec = self._spec
        buffers = build_buffers(step, glm_positions=spec.glm_positions, cross=bool(spec.encoder))
        speculates = any(scheduled.state.drafting is not None for scheduled in step)
        return Collected(
            StepInput(buffers, draws, step, speculates, arriving, departing), failures or None
        )

    def split(
        self, job: Job, collected: Collected, returned: list[Any], partial: bool
    ) -> tuple[list[Any], bool]:
        results: list[StepOutput | Error] = []
        row = 0
        for position, generation in enumerate(job.payloads):
            scheduled: ScheduledTokens = generation.scheduled
            if position in (collected.failures or ()):
                results.append(StepOutput())
            elif collected.batch.speculates:
                results.append(
                    _with_delta(generation, returned[row]) if scheduled.samples else StepOutput()
                )
                row += 1
            elif scheduled.samples:
                results.append(_advance(generation, returned[row : row + scheduled.width]))
                row += scheduled.width
            else:
                results.append(StepOutput())
        if departing := collected.batch.departing:
            for position, generation in enumerate(job.payloads):
                if (payload := departing.get(generation.state)) is not None:
                    results[position] = _with_handover(generation, results[position], payload)
        return results, False


def _with_handover(
    generation: GenerationEntry, outcome: StepOutput | Error, payload: KVPayload
) -> StepOutput | Error:
    if isinstance(outcome, Error) or (header := generation.state.departure) is None:
        return outcome
    header = replace(header, cached_tokens=generation.progress.cached_tokens)
    return replace(outcome, handover=pack(header, payload.data.data))


def _advance(generation: GenerationEntry, drawn: list[SampleResult]) -> StepOutput | Error:
    try:
        return _with_delta(generation, StepOutput(generation.state.advance(drawn)))
    except Exception as error:
        return blame_decoding(error)


def _with_delta(generation: GenerationEntry, outcome: StepOutput | Error) -> StepOutput | Error:
    state = generation.state
    if isinstance(outcome, Error) or not (generation.streams or state.outputs):
        return outcome
    return replace(outcome, delta=state.delta())
