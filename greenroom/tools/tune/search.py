"""Tries other settings on a recording, and picks the best that the recording can vouch for."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace as changed

from greenroom.tools.tune.recording import Recording
from greenroom.tools.tune.simulator import Result, simulate
from greenroom_actors.config import DynamicBatching, InstanceGroup, ModelConfig
from greenroom_actors.core.errors import ConfigError

MOST_LOST = 0.01
MOST_GUESSED = 0.05

_LEAST_TAIL_GAIN = 1.1
_LEAST_THROUGHPUT_GAIN = 1.05
_LOADS = 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3
_LOAD_RANGE = 1 / 16, 32
_KEEPS_UP = 0.9
_PRECISION = 1.03
_PADDINGS = 0.1, 0.25, 0.5, 1


class Setting(Struct, frozen=True):
    """What the search varies. With `recorded`, the rest of the config is untouched too."""

    size: int
    delay: float = 0
    target: float | None = None
    padding: float | None = None
    instances: int = 1
    recorded: bool = False


class Score(Struct, frozen=True):
    setting: Setting
    load: float  # As a multiple of the recorded one.
    result: Result
    cost: tuple[float, float]  # Less is better. The first is 0 if it keeps up with the load.

    @property
    def trusted(self) -> bool:
        return self.result.guessed <= MOST_GUESSED


class Search:
    """For the least p99 at `load`, or with `p99_limit`, for the most throughput within it."""

    def __init__(
        self,
        recording: Recording,
        load: float = 1,
        p99_limit: float | None = None,
        instances: int | None = None,
    ) -> None:
        self.recording = recording
        self.load = load
        self.p99_limit = p99_limit
        self.scores: dict[Setting, Score] = {}
        self._results: dict[tuple[Setting, float], Result] = {}
        self._batching = batching = recording.config.dynamic_batching or DynamicBatching()
        if isinstance(batching.latency_target, Mapping):
            raise ConfigError(
                "The model has a latency_target for each level, which chooses its own batches, and "
                "which tune does not vary. Record a trace without it."
            )
        self.as_recorded = Setting(
            recording.config.max_batch_size,
            batching.max_queue_delay,
            batching.latency_target,
            batching.max_padding if recording.settings.pads else None,
            recording.settings.instances,
            recorded=True,
        )
        self._base = changed(self.as_recorded, instances=instances or recording.settings.instances)

    def config(self, setting: Setting) -> ModelConfig:
        config = self.recording.config
        if not setting.recorded:
            changes: dict[str, Any] = {}
            if setting.padding is not None:
                changes["max_padding"] = setting.padding
            batching = replace(
                self._batching,
                preferred_batch_size=(),
                max_queue_delay=setting.delay,
                latency_target=setting.target,
                **changes,
            )
            config = replace(config, max_batch_size=setting.size, dynamic_batching=batching)
        return replace(config, instance_group=[InstanceGroup(setting.instances)])

    def result(self, setting: Setting, load: float) -> Result:
        workload = self.recording.workload
        if workload.callers:  # Loads that give the same callers share a result.
            load = max(round(load * workload.callers), 1) / workload.callers
        if (setting, load) not in self._results:
            self._results[setting, load] = simulate(
                self.config(setting),
                workload.scaled(load),
                self.recording.service,
                pads=self.recording.settings.pads,
            )
        return self._results[setting, load]

    def run(self) -> Score:
        """One setting at a time: the size, then the delay or target, then the padding."""
        base = self._base
        self._try([self.as_recorded, base])
        if not base.size:  # Its tensors have no batch dimension.
            return self.scores[base]
        plain = changed(base, recorded=False, delay=0, target=None)
        self._try_sizes(plain)
        leaders = [score.setting for score in self._ranked() if not score.setting.recorded]
        for leader in leaders[:2] or [plain]:
            self._try(changed(leader, delay=delay) for delay in self._delays())
        if target := self.p99_limit or base.target:
            self._try([changed(plain, target=target)])
        if base.padding is not None:
            leader = changed(self._ranked()[0].setting, recorded=False)
            self._try(changed(leader, padding=padding) for padding in _PADDINGS)
        return self._plainest_best(self._ranked())

    def untested(self, chosen: Score) -> Score | None:
        """A setting that looks better, but only by batches unlike those in the trace."""
        better = [score for score in self._ranked(guesses=True) if self._beats(score, chosen)]
        return self._plainest_best(better) if better else None

    def curve(self, setting: Setting, around: float) -> list[Result]:
        """From a light load up to one that it cannot keep up with."""
        results: list[Result] = []
        for load in _LOADS:
            result = self.result(setting, around * load)
            if results and result is results[-1]:
                continue
            results.append(result)
            if load > 1 and len(results) > 1 and result.throughput < 1.05 * results[-2].throughput:
                break
        return results

    def _ranked(self, *, guesses: bool = False) -> list[Score]:
        """Best first, of those that are no more of a guess than the recorded settings are."""
        most = inf if guesses else self.scores[self._base].result.guessed + MOST_GUESSED
        scores = [s for s in self.scores.values() if s.setting.instances == self._base.instances]
        return sorted([s for s in scores if s.result.guessed <= most], key=lambda s: s.cost)

    def _plainest_best(self, ranked: list[Score]) -> Score:
        """A change must pay for itself, and of settings that are as good, the plainest is best."""
        as_good = [score for score in ranked if not self._beats(ranked[0], score)]
        return min(as_good, key=lambda score: _strangeness(score.setting, self._base))

    def _beats(self, one: Score, other: Score) -> bool:
        """By more than the error of a replay."""
        gain = _LEAST_TAIL_GAIN if self.p99_limit is None else _LEAST_THROUGHPUT_GAIN
        least, most = sorted([one.cost[0], other.cost[0]])
        if least * _LEAST_THROUGHPUT_GAIN < most:
            return one.cost[0] == least
        return one.cost[1] * gain < other.cost[1]

    def _try_sizes(self, plain: Setting) -> None:
        """From twice the recorded size down, until they are so small that the queue only grows."""
        least = max(arrival.spec.size for arrival in self.recording.workload.arrivals)
        if len(self.recording.service.curve.works) == 1:  # Nothing says what a batch gains.
            least = plain.size
        powers = (2**power for power in range((2 * plain.size).bit_length()))
        before = 0.0
        for size in sorted({least, plain.size, *(n for n in powers if n >= least)}, reverse=True):
            self._try([setting := changed(plain, size=size)])
            result = self.result(setting, self.load)
            if result.throughput < 0.8 * before:
                break
            before = max(before, result.throughput)

    def _delays(self) -> list[float]:
        """Round numbers, up to about the time of the smallest batch."""
        longest = 1.5 * self.recording.service.curve.times_ns[0] / 1e9
        delays = [step * 10**power / 1e6 for power in range(1, 7) for step in (1, 2, 5)]
        return [delay for delay in delays if delay <= longest][-4:]

    def _try(self, settings: Iterable[Setting]) -> None:
        for setting in settings:
            if setting not in self.scores and (score := self._score(setting)) is not None:
                self.scores[setting] = score

    def _score(self, setting: Setting) -> Score | None:
        if (limit := self.p99_limit) is None:
            result = self.result(setting, self.load)
            workload = self.recording.workload
            offered = 0 if workload.callers else workload.rate * self.load
            fails = result.lost > MOST_LOST or result.throughput < _KEEPS_UP * offered
            pace = 1 / result.throughput if result.throughput else inf
            # p99 alone would favour whichever setting is lucky with the trace's few stalls.
            tail = (result.p90 + result.p99) / 2
            return Score(setting, self.load, result, (pace if fails else 0, tail))

        def holds(load: float) -> bool:
            result = self.result(setting, load)
            return result.lost <= MOST_LOST and result.p99 <= limit

        # One run shows that a setting cannot come near the best so far.
        near = 0 if setting.recorded else self._ranked()[0].load / _LEAST_THROUGHPUT_GAIN
        if near and not holds(near):
            return None
        load = _highest(holds, near or 1)
        result = self.result(setting, load or _LOAD_RANGE[0])
        return Score(setting, load, result, (0, 1 / result.throughput if load else inf))


def _highest(holds: Callable[[float], bool], low: float) -> float:
    """By growing steps and then bisection, or 0 if no load is light enough."""
    least, most = _LOAD_RANGE
    while not holds(low):
        if (low := low / 2) < least:
            return 0
    step = 1.125  # The answer is seldom far from the best so far.
    while low < most and holds(step * low):
        low, step = step * low, min(step * step, 2)
    high = step * low
    while low < most and high > low * _PRECISION:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _strangeness(setting: Setting, base: Setting) -> tuple[bool, bool, float, int]:
    return (
        not setting.recorded,
        setting.padding != base.padding,
        setting.delay,
        abs(setting.size - base.size),
    )
