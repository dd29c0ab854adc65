"""What every benchmark shares: interleaved rounds, same-round ratios and tables.

A shared machine's speed drifts by more than most differences worth measuring. So each round runs
every contender once, in shuffled order, and contenders are compared only within a round.

Import this before any peer: it turns their telemetry off.
"""

import gc
import os
import platform
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median

os.environ.update(
    BENTOML_DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)

Figures = Mapping[str, float]
"""What one run of one contender measured, by column name."""

Samples = dict[str, list[Figures]]
"""Each contender's figures, one entry for each round."""


def interleave(contenders: Mapping[str, Callable[[], Figures]], rounds: int = 5) -> Samples:
    """Run each contender once in each round. The variable ROUNDS overrides `rounds`."""
    samples: Samples = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    for _ in range(int(os.environ.get("ROUNDS", rounds))):
        shuffler.shuffle(order)
        for name in order:
            # No contender should pay to collect another's garbage, or to scan its modules.
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            samples[name].append(contenders[name]())
    return samples


def typical(samples: Samples, name: str, figure: str) -> float:
    """The median over the rounds."""
    return median(run[figure] for run in samples[name])


def best(samples: Samples, names: Iterable[str], figure: str) -> str:
    """Which of `names` has the highest median."""
    return max(names, key=lambda name: typical(samples, name, figure))


def ratios(samples: Samples, name: str, base: str, figure: str) -> list[float]:
    """`name` over `base`, for each round."""
    return [ours[figure] / theirs[figure] for ours, theirs in zip(samples[name], samples[base])]


def ratio(samples: Samples, name: str, base: str, figure: str) -> float:
    """The median of the same-round ratios."""
    return median(ratios(samples, name, base, figure))


def report(title: str, samples: Samples, figure: str = "", bases: Sequence[str] = ()) -> None:
    """Print every figure's median, and the ratio of `figure` to each of `bases`."""
    columns = list(dict.fromkeys(column for runs in samples.values() for column in runs[0]))
    rows = [
        [
            name,
            *(typical(samples, name, column) if column in runs[0] else "" for column in columns),
            *(f"{ratio(samples, name, base, figure):.2f}" for base in bases),
        ]
        for name, runs in samples.items()
    ]
    rounds = len(next(iter(samples.values())))
    header = ["", *columns, *(f"x {base}" for base in bases)]
    print_table(f"{title} (medians of {rounds} rounds)", header, rows)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """A Markdown table that also lines up in a terminal."""
    lines = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    print(f"\n## {title}\n")
    for first, *rest in lines:
        cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_median(what: str, values: Sequence[float]) -> None:
    """Print the median of `values`, one for each round, with their range."""
    spread = f" (rounds {min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    print(f"{what}: {median(values):.2f}{spread}", flush=True)


def machine() -> str:
    """One line on where the figures were taken."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    system = f"{platform.system()} {platform.machine()}"
    return f"{system}, {cores} cores, Python {platform.python_version()}"


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
