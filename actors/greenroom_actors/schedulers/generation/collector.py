"""On the instance's thread: builds a step for the model, and hands its tokens to their slots."""

from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.core.errors import Error
from greenroom_actors.core.job import Job
from greenroom_actors.schedulers.generation.buffers import StepBuffers, build_buffers
from greenroom_actors.schedulers.generation.draws import Draw, Drawn
from greenroom_actors.schedulers.generation.handover.cells import Parcel, prompt_cells
from greenroom_actors.schedulers.generation.handover.format import pack
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.spec import ModelSpec
from greenroom_actors.schedulers.generation.state import Slot
from greenroom_actors.schedulers.generation.work import Advance, Generation, Work, blame_decoding


class Step(Struct, frozen=True):
    """What a language model executes. It returns a `Drawn` for each draw.

    If the step speculates, the model advances the slots itself, since a draft's turn comes only
    once the token before it is taken. It then returns an `Advance` or an error for each work.
    """

    buffers: StepBuffers
    draws: list[Draw]  # One for each of the buffers' logit rows, but for those of drafts.
    works: list[Work]
    speculates: bool
    arriving: list[Parcel]  # To put in the cache before the model runs.
    departing: dict[Slot, Parcel]  # To fill from the cache once it has.


class StepCollector(Collector):
    def __init__(self, spec: ModelSpec, limits: Limits) -> None:
        self._spec = spec
        self._limits = limits

    def collect(self, job: Job) -> Collected:
        step: list[Work] = []
        draws: list[Draw] = []
        arriving: list[Parcel] = []
        departing: dict[Slot, Parcel] = {}
        failures: dict[int, Error] = {}
        for position, generation in enumerate(job.payloads):
            work: Work = generation.work
            slot: Slot = generation.slot
            try:
                if work.lease.arriving and slot.arrival is not None:
                    arriving.append(
                        Parcel(prompt_cells(self._limits, work.lease), slot.arrival.cache)
                    )
                elif slot.departure is not None and work.samples:
                    cells = prompt_cells(self._limits, work.lease)
                    departing[slot] = Parcel(
                        cells, np.empty(cells.count * self._spec.token_bytes, np.uint8)
                    )
                draws += slot.draws() if work.samples else ()
                step.append(work)
            except Exception as error:
                failures[position] = blame_decoding(error)
        if not step:
            return Collected(None, failures)
        spec = self._spec
        buffers = build_buffers(step, glm_positions=spec.glm_positions, cross=bool(spec.encoder))
        speculates = any(work.lease.slot.drafting is not None for work in step)
        return Collected(
            Step(buffers, draws, step, speculates, arriving, departing), failures or None
        )

    def split(
        self, job: Job, collected: Collected, returned: list[Any], partial: bool
    ) -> tuple[list[Any], bool]:
        results: list[Advance | Error] = []
        row = 0
        for position, generation in enumerate(job.payloads):
            work: Work = generation.work
            if position in (collected.failures or ()):
                results.append(Advance())
            elif collected.batch.speculates:
                results.append(_with_news(generation, returned[row]) if work.samples else Advance())
                row += 1
            elif work.samples:
                results.append(_advance(generation, returned[row : row + work.width]))
                row += work.width
            else:
                results.append(Advance())
        if departing := collected.batch.departing:
            for position, generation in enumerate(job.payloads):
                if (parcel := departing.get(generation.slot)) is not None:
                    results[position] = _with_handover(generation, results[position], parcel)
        return results, False


def _with_handover(
    generation: Generation, outcome: Advance | Error, parcel: Parcel
) -> Advance | Error:
    if isinstance(outcome, Error) or (header := generation.slot.departure) is None:
        return outcome
    header = replace(header, cached_tokens=generation.progress.cached_tokens)
    return replace(outcome, handover=pack(header, parcel.data.data))


def _advance(generation: Generation, drawn: list[Drawn]) -> Advance | Error:
    try:
        return _with_news(generation, Advance(generation.slot.advance(drawn)))
    except Exception as error:
        return blame_decoding(error)


def _with_news(generation: Generation, outcome: Advance | Error) -> Advance | Error:
    slot = generation.slot
    if isinstance(outcome, Error) or not (generation.streams or slot.outputs):
        return outcome
    return replace(outcome, news=slot.news())
