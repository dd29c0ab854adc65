"""What `greenroom tune` says."""

from collections.abc import Iterator
from math import inf

from greenroom.observe.words import duration
from greenroom.tools.tune.plot import PlotLine, letter
from greenroom.tools.tune.search import Score, Search, Setting
from greenroom.tools.tune.simulator import Result

_TOLERANCE = 0.15
_FEW_REQUESTS = 1000
_QUICK_BATCH_NS = 500_000
_MOST_LINES = 4


def summary(search: Search) -> str:
    recording = search.recording
    workload, curve = recording.workload, recording.service.curve
    traffic = (
        f"from {workload.callers} callers that each waited for an answer (if not: --traffic open)"
        if workload.callers
        else f"at {workload.rate:,.0f} a second"
    )
    by_rows = all(arrival.spec.cost == arrival.spec.rows for arrival in workload.arrivals)
    unit, digits = ("size", 0) if by_rows else ("cost", 3)
    ends = dict.fromkeys(
        f"{duration(curve.times_ns[at] / 1e9)} at {unit} {round(curve.works[at], digits):g}"
        for at in (0, -1)
    )
    rows = [
        ("As it ran", recording.observed),
        ("Replayed", search.result(search.as_recorded, 1)),
    ]
    return (
        f"Model {recording.name!r}: {len(workload.arrivals):,} requests, {traffic}.\n"
        f"A batch took {' and '.join(ends)}, typically within {recording.fit_error:.1%}.\n\n"
        f"{_table(rows)}"
    )


def shortlist(search: Search, chosen: Score) -> list[Score]:
    """The chosen, the recorded, and the best of those that differ from them in size or kind."""
    ranked = sorted(search.scores.values(), key=lambda score: score.cost)
    picked = {score.setting: score for score in (chosen, search.scores[search.as_recorded])}
    if guess := search.untested(chosen):
        picked[guess.setting] = guess
    for score in ranked:
        setting, result = score.setting, score.result
        alike = [
            other.result == result
            or (other.setting.size, bool(other.setting.delay), other.setting.target)
            == (setting.size, bool(setting.delay), setting.target)
            for other in picked.values()
        ]
        if len(picked) < _MOST_LINES and not any(alike):
            picked[setting] = score
    return list(picked.values())


def lines(search: Search, scores: list[Score]) -> list[PlotLine]:
    around = scores[0].load or 1
    return [PlotLine(label(search, s.setting), search.curve(s.setting, around)) for s in scores]


def comparison(search: Search, scores: list[Score]) -> str:
    workload = search.recording.workload
    if search.p99_limit is not None:
        title = f"At the highest load that keeps p99 within {duration(search.p99_limit)}:"
    elif workload.callers:
        title = f"With {workload.scaled(search.load).callers} callers:"
    else:
        title = f"At {workload.rate * search.load:,.0f} requests a second:"
    rows = [
        (letter(index) + ("" if score.load else ", never"), score.result)
        for index, score in enumerate(scores)
    ]
    return f"{title}\n\n{_table(rows)}"


def label(search: Search, setting: Setting) -> str:
    words = [f"{name}={value}" for name, value in _fields(search, setting).items()]
    if setting.instances != search.as_recorded.instances:
        words.append(f"instances={setting.instances}")
    return ", ".join(words) + (" (as recorded)" if setting == search.as_recorded else "")


def advice(search: Search, chosen: Score) -> str:
    setting = chosen.setting
    if chosen.cost[1] == inf:
        return "No setting that was tried meets that p99 at any load. The model itself is too slow."
    if setting == search.as_recorded:
        return (
            "Keep the settings: none that was tried, and that the trace can vouch for, is better."
        )
    fields, more = _fields(search, setting), setting.instances != search.as_recorded.instances
    size = f"max_batch_size={fields.pop('max_batch_size')}"
    batching = [f"{name}={value}" for name, value in fields.items() if name != "dynamic_batching"]
    if search.recording.settings.function:
        batching += [f"instances={setting.instances}"] if more else []
        code = f"    @gr.batched({', '.join([size, *batching])})"
    else:
        parts = [size]
        if "dynamic_batching" not in fields:
            parts.append(f"dynamic_batching=gr.DynamicBatching({', '.join(batching)})")
        parts += [f"instance_group=[gr.InstanceGroup({setting.instances})]"] if more else []
        code = "\n".join(["    gr.ModelConfig(", *(f"        {part}," for part in parts), "    )"])
    before = _fields(search, search.as_recorded)
    dropped = [
        name for name in before if name not in (*fields, "max_batch_size", "dynamic_batching")
    ]
    rest = f"leave out {' and '.join(dropped)}, and keep" if dropped else "keep"
    return f"Use A, and {rest} the rest of the config:\n\n{code}"


def caveats(search: Search, chosen: Score) -> Iterator[str]:
    recording = search.recording
    settings, seen = recording.settings, recording.observed
    replayed = search.result(search.as_recorded, 1)
    if seen.p99 and abs(error := replayed.p99 / seen.p99 - 1) > _TOLERANCE:
        yield (
            f"The replay's p99 is {abs(error):.0%} {'above' if error > 0 else 'below'} the real "
            "one with the same settings, so trust the other figures no further than that."
        )
    if chosen.cost[1] < inf and not chosen.trusted:
        yield (
            f"A's figures are a guess: {chosen.result.guessed:.0%} of its requests run in batches "
            "unlike any in the trace. Run it, and tune again from that trace."
        )
    if guess := search.untested(chosen):
        yield (
            f"{label(search, guess.setting)} may be better still, but the trace has too few such "
            "batches to tell. Run it, and tune again from that trace."
        )
    if chosen.cost[0]:
        yield "Even A cannot keep up with this load. Add instances, or send less."
    if len(recording.service.curve.works) == 1 and settings.max_batch_size > 1:
        yield (
            "The batches were nearly all of one size, so what batching gains is unknown. Record "
            "while the load rises and falls."
        )
    if chosen.setting.instances != settings.instances:
        yield (
            "Each instance is taken to be as quick as those recorded, which needs cores or a GPU "
            "of its own. Change only the count, and keep your group's device and placement."
        )
    if chosen.setting.size < settings.max_batch_size and not settings.function:
        yield f"A refuses requests of over {chosen.setting.size} rows. The trace has none."
    if not settings.max_batch_size:
        yield "The model has no batch dimension (max_batch_size is 0), so only instances can vary."
    if len(recording.workload.arrivals) < _FEW_REQUESTS:
        yield "So short a trace gives a rough p99. A few thousand requests are better."
    if recording.service.curve.times_ns[0] < _QUICK_BATCH_NS:
        yield "The model is so quick that its callers' work, not replayed, may be the limit."
    if recording.cache_hits:
        yield f"{recording.cache_hits:,} requests that the cache answered are left out."
    if recording.failures:
        yield f"{recording.failures:,} requests that failed or were cancelled succeed in a replay."
    for present, what in [
        (settings.hooks, "Batching hooks are"),
        (settings.rate_limited, "The rate limiter is"),
        (settings.streams, "The pace of a stream's reader is"),
    ]:
        if present:
            yield f"{what} not replayed."


def _fields(search: Search, setting: Setting) -> dict[str, object]:
    config = search.config(setting)
    fields: dict[str, object] = {"max_batch_size": setting.size}
    if not (batching := config.dynamic_batching):
        return fields | {"dynamic_batching": False}
    if batching.preferred_batch_size:
        fields["preferred_batch_size"] = list(batching.preferred_batch_size)
    if setting.target:
        fields["latency_target"] = setting.target
    else:
        fields["max_queue_delay"] = setting.delay
    return fields if setting.padding is None else fields | {"max_padding": setting.padding}


def _table(rows: list[tuple[str, Result]]) -> str:
    cells: list[tuple[str, ...]] = [
        ("", "a second", "p50", "p90", "p99", "batch", "lost", "guessed")
    ]
    for name, result in rows:
        times = [
            duration(time) if time < inf else "-" for time in (result.p50, result.p90, result.p99)
        ]
        cells.append(
            (
                name,
                f"{result.throughput:,.0f}",
                *times,
                f"{result.mean_rows:.1f}",
                f"{result.lost:.1%}",
                f"{result.guessed:.0%}",
            )
        )
    return "\n".join(f"  {row[0]:<10}" + "".join(f"{c:>10}" for c in row[1:]) for row in cells)
