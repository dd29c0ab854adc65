"""On the instance's thread: builds a step for the model, and hands its tokens to their slots."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.errors import Error
from greenroom_actors.generation.buffers import StepBuffers, build_buffers
from greenroom_actors.generation.draws import Draw, Drawn
from greenroom_actors.generation.spec import ModelSpec
from greenroom_actors.generation.work import Advance, Generation, Work, blame_decoding
from greenroom_actors.job import Job


class Step(Struct, frozen=True):
    """What a language model executes. It returns a `Drawn` for each draw.

    If the step speculates, the model advances the slots itself, since a draft's turn comes only
    once the token before it is taken. It then returns an `Advance` or an error for each work.
    """

    buffers: StepBuffers
    draws: list[Draw]  # One for each of the buffers' logit rows, but for those of drafts.
    works: list[Work]
    speculates: bool


class StepCollector(Collector):
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    def collect(self, job: Job) -> Collected:
        step: list[Work] = []
        draws: list[Draw] = []
        failures: dict[int, Error] = {}
        for position, generation in enumerate(job.payloads):
            work: Work = generation.work
            try:
                draws += generation.slot.draws() if work.samples else ()
                step.append(work)
            except Exception as error:
                failures[position] = blame_decoding(error)
        if not step:
            return Collected(None, failures)
        spec = self._spec
        buffers = build_buffers(step, glm_positions=spec.glm_positions, cross=bool(spec.encoder))
        speculates = any(work.lease.slot.drafting is not None for work in step)
        return Collected(Step(buffers, draws, step, speculates), failures or None)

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
        return results, False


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
