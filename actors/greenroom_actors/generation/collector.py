"""On the instance's thread: builds a step for the model, and hands its tokens to their slots."""

from typing import Any

from msgspec import Struct

from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.errors import Error, blame
from greenroom_actors.generation.buffers import StepBuffers, build_buffers
from greenroom_actors.generation.draws import Draw, Drawn
from greenroom_actors.generation.spec import ModelSpec
from greenroom_actors.generation.work import Advance, Generation, Work
from greenroom_actors.job import Job

_CULPRIT = "Decoding this request"


class Step(Struct, frozen=True):
    """What a language model executes. It returns a `Drawn` for each draw."""

    buffers: StepBuffers
    draws: list[Draw]  # One for each of the buffers' logit rows.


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
                failures[position] = blame(_CULPRIT, error)
        if not step:
            return Collected(None, failures)
        spec = self._spec
        buffers = build_buffers(step, glm_positions=spec.glm_positions, cross=bool(spec.encoder))
        return Collected(Step(buffers, draws), failures or None)

    def split(
        self, job: Job, collected: Collected, returned: list[Drawn], partial: bool
    ) -> tuple[list[Any], bool]:
        results: list[Advance | Error] = []
        row = 0
        for position, generation in enumerate(job.payloads):
            work: Work = generation.work
            if not work.samples or position in (collected.failures or ()):
                results.append(Advance())
            else:
                results.append(_advance(generation, returned[row : row + work.width]))
                row += work.width
        return results, False


def _advance(generation: Generation, drawn: list[Drawn]) -> Advance | Error:
    slot = generation.slot
    try:
        parents = slot.advance(drawn)
        return Advance(parents, slot.news() if generation.streams or slot.outputs else None)
    except Error as error:
        return error
    except Exception as error:
        return blame(_CULPRIT, error)
