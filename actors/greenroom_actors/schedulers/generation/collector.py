"""On the instance's thread: builds a step's input, and each request's reply from its output."""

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
from greenroom_actors.schedulers.generation.sampling import SampleRequest
from greenroom_actors.schedulers.generation.spec import ModelSpec
from greenroom_actors.schedulers.generation.state import GenerationState
from greenroom_actors.schedulers.generation.step import (
    GenerationEntry,
    ScheduledTokens,
    StepOutput,
    blame_decoding,
)


class StepInput(Struct, frozen=True):
    """What a language model executes. It returns a `StepOutput` or an error for each request."""

    scheduled: list[ScheduledTokens]
    buffers: StepBuffers
    sample_requests: list[SampleRequest]  # One for each logit row but those of drafts and scores.
    arriving: list[KVPayload]  # To put in the cache before the model runs.
    departing: dict[GenerationState, KVPayload]  # To fill from the cache once it has.

    @property
    def speculates(self) -> bool:
        return any(scheduled.state.drafting is not None for scheduled in self.scheduled)


class StepCollector(Collector):
    def __init__(self, spec: ModelSpec, limits: Limits) -> None:
        self._spec = spec
        self._limits = limits

    def collect(self, job: Job) -> Collected:
        spec, limits = self._spec, self._limits
        step: list[ScheduledTokens] = []
        sample_requests: list[SampleRequest] = []
        arriving: list[KVPayload] = []
        departing: dict[GenerationState, KVPayload] = {}
        failures: dict[int, Error] = {}
        for position, generation in enumerate(job.payloads):
            scheduled: ScheduledTokens = generation.scheduled
            state, allocation = scheduled.state, scheduled.allocation
            try:
                if allocation.arriving and state.arrival is not None:
                    slots = prompt_slots(limits, allocation)
                    arriving.append(KVPayload(slots, state.arrival.cache))
                elif state.departure is not None and scheduled.decodes:
                    slots = prompt_slots(limits, allocation)
                    data = np.empty(slots.count * spec.token_bytes, np.uint8)
                    departing[state] = KVPayload(slots, data)
                sample_requests += state.sample_requests() if scheduled.samples else ()
                step.append(scheduled)
            except Exception as error:
                failures[position] = blame_decoding(error)
        if not step:
            return Collected(None, failures)
        buffers = build_buffers(
            step, glm_positions=spec.glm_positions, cross=bool(spec.encoder), adapters=True
        )
        return Collected(
            StepInput(step, buffers, sample_requests, arriving, departing), failures or None
        )

    def split(
        self, job: Job, collected: Collected, returned: list[Any], partial: bool
    ) -> tuple[list[Any], bool]:
        outputs, failed = iter(returned), collected.failures or ()
        results = [
            StepOutput() if position in failed else _reply(entry, next(outputs), collected.batch)
            for position, entry in enumerate(job.payloads)
        ]
        return results, False


def _reply(entry: GenerationEntry, output: StepOutput | Error, step: StepInput) -> Any:
    """The output, with whatever the caller is due."""
    state = entry.state
    if isinstance(output, Error):
        return output
    try:
        if state.finished and state.departure is not None:
            header = replace(state.departure, cached_tokens=entry.progress.cached_tokens)
            output.delta = pack(header, step.departing[state].data.data)
        elif state.windows is not None:
            if state.finished:
                output.delta, output.next_state = state.windows.advance(
                    state, entry.id, entry.progress.cached_tokens, entry.streams
                )
        elif state.finished or entry.streams:
            output.delta = entry.delta()
    except Exception as error:
        return blame_decoding(error)
    return output
