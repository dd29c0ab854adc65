"""Throughput against p99, as text and as SVG. The p99 axis is logarithmic."""

from collections.abc import Sequence
from html import escape
from itertools import pairwise
from math import ceil, floor, inf, log, log10

from msgspec import Struct
from msgspec.structs import replace

from greenroom.observe.words import duration
from greenroom.tools.tune.search import MOST_GUESSED, MOST_LOST
from greenroom.tools.tune.simulator import Result

_COLUMNS, _ROWS = 64, 16
_WIDTH, _HEIGHT, _LEFT, _TOP = 640, 340, 84, 48
_COLOURS = "#d9730d", "#2b7de9", "#1a9c6b", "#a259d9", "#d6456b"
_HIGHEST_OVER_LOWEST = 8


class PlotLine(Struct, frozen=True):
    label: str
    results: Sequence[Result]


class _Axes:
    def __init__(self, lines: Sequence[PlotLine]) -> None:
        results = [result for line in lines for result in _shown(line)]
        fastest = max((result.throughput for result in results), default=1)
        step = next(size for size in _round_numbers(fastest / 6, fastest) if size * 6 >= fastest)
        self.rates = [step * count for count in range(ceil(fastest / step) + 1)]
        times = [max(result.p99, 1e-6) for result in results if result.p99 < inf] or [1]
        least, most = min(times), min(max(times), _HIGHEST_OVER_LOWEST * min(times))
        ticks = _round_numbers(least, most)
        low, high = max(t for t in ticks if t <= least), min(t for t in ticks if t > most)
        self.times = [tick for tick in ticks if low <= tick <= high]
        self.time_labels = {tick: _time(tick) for tick in self.times}
        if any(result.p99 > high for result in results):
            self.time_labels[high] += "+"

    def x(self, rate: float) -> float:
        return rate / self.rates[-1]

    def y(self, seconds: float) -> float:
        """From 0 at the top, where a time that is off the scale is also put, to 1."""
        low, high = self.times[0], self.times[-1]
        return log(high / min(max(seconds, low), high)) / log(high / low)


def letter(index: int) -> str:
    return chr(ord("A") + index)


def as_text(lines: Sequence[PlotLine]) -> str:
    axes = _Axes(lines)
    cells = [[" "] * (_COLUMNS + 1) for _ in range(_ROWS + 1)]

    def put(x: float, y: float, mark: str) -> None:
        cells[round(y * _ROWS)][round(x * _COLUMNS)] = mark

    for line in lines:
        points = [(axes.x(result.throughput), axes.y(result.p99)) for result in _shown(line)]
        for (x, y), (to_x, to_y) in pairwise(points):
            steps = max(round(abs(to_x - x) * _COLUMNS / 2), round(abs(to_y - y) * _ROWS), 1)
            for step in range(steps):
                put(x + (to_x - x) * step / steps, y + (to_y - y) * step / steps, ".")
    for index, line in reversed(list(enumerate(lines))):
        for result in _shown(line):
            mark = letter(index)
            put(
                axes.x(result.throughput),
                axes.y(result.p99),
                mark if _sure(result) else mark.lower(),
            )
    labels = {round(axes.y(time) * _ROWS): label for time, label in axes.time_labels.items()}
    rows = [f"{'p99':>8}"]
    rows += [f"{labels.get(at, ''):>8} |{''.join(row)}".rstrip() for at, row in enumerate(cells)]
    scale = ""
    for rate in axes.rates:
        scale = scale.ljust(10 + round(axes.x(rate) * _COLUMNS) - len(_rate(rate)) // 2)
        scale += _rate(rate)
    rows += [f"{'+':>10}{'-' * (_COLUMNS + 1)}", f"{scale} a second", ""]
    rows += [f"  {letter(index)}  {line.label}" for index, line in enumerate(lines)]
    if not all(_sure(result) for line in lines for result in _shown(line)):
        rows.append("  Small letters rest on batches unlike those in the trace.")
    return "\n".join(rows)


def as_svg(title: str, lines: Sequence[PlotLine]) -> str:
    axes = _Axes(lines)
    right, bottom = _LEFT + _WIDTH, _TOP + _HEIGHT
    width, height = right + 36, bottom + 100 + 22 * len(lines)

    def text(x: float, y: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="system-ui, sans-serif" font-size="13">',
        f"<title>{escape(title)}</title>",
        "<style>:root{--paper:#fff;--ink:#24292f;--grid:#e3e6ea}"
        "@media(prefers-color-scheme:dark){:root{--paper:#14171c;--ink:#dde1e6;--grid:#2b313a}}"
        "text{fill:var(--ink)}.paper{fill:var(--paper)}.grid{stroke:var(--grid)}</style>",
        f'<rect class="paper" fill="#fff" width="{width}" height="{height}"/>',
        f'<g font-size="16" font-weight="600">{text(_LEFT, 28, title)}</g>',
        text(_LEFT - 10, 28, "p99", "end"),
        text(_LEFT + _WIDTH / 2, bottom + 42, "answers a second", "middle"),
    ]
    for rate in axes.rates:
        x = _LEFT + axes.x(rate) * _WIDTH
        parts.append(f'<path class="grid" stroke="#ddd" d="M{x:.1f} {_TOP}V{bottom}"/>')
        parts.append(text(x, bottom + 20, _rate(rate), "middle"))
    for time, label in axes.time_labels.items():
        y = _TOP + axes.y(time) * _HEIGHT
        parts.append(f'<path class="grid" stroke="#ddd" d="M{_LEFT} {y:.1f}H{right}"/>')
        parts.append(text(_LEFT - 10, y + 4, label, "end"))
    for index, line in reversed(list(enumerate(lines))):
        colour, results, y = _COLOURS[index], _shown(line), bottom + 68 + 22 * index
        points = [
            (
                f"{_LEFT + axes.x(r.throughput) * _WIDTH:.1f}",
                f"{_TOP + axes.y(r.p99) * _HEIGHT:.1f}",
            )
            for r in results
        ]
        parts.append(f'<g stroke="{colour}" fill="{colour}" stroke-width="2">')
        for pair, (start, end) in zip(pairwise(results), pairwise(map(" ".join, points))):
            dashes = "" if all(map(_sure, pair)) else ' stroke-dasharray="4 4"'
            parts.append(f'<path d="M{start}L{end}"{dashes}/>')
        for result, (cx, cy) in zip(results, points):
            hollow = "" if _sure(result) else ' class="paper"'
            tip = f"p99 {duration(result.p99)}" if result.p99 < inf else f"{result.lost:.0%} lost"
            tip = f"{result.throughput:,.0f} a second, {tip}"
            parts.append(f'<circle cx="{cx}" cy="{cy}" r="4"{hollow}><title>{tip}</title></circle>')
        parts.append(f'<path d="M{_LEFT} {y - 4}h22"/></g>')
        parts += [text(_LEFT - 10, y, letter(index), "end"), text(_LEFT + 30, y, line.label)]
    key = "Hollow points rest on batches unlike those in the trace."
    return "\n".join([*parts, text(_LEFT, height - 24, key), "</svg>\n"])


def _shown(line: PlotLine) -> list[Result]:
    """A setting that loses requests has a p99 that only looks good, so it is off the scale."""
    return [r if r.lost <= MOST_LOST else replace(r, p99=inf) for r in line.results if r.throughput]


def _sure(result: Result) -> bool:
    return result.guessed <= MOST_GUESSED


def _round_numbers(least: float, most: float) -> list[float]:
    powers = range(floor(log10(least)) - 1, ceil(log10(most)) + 2)
    return [float(f"{step}e{power}") for power in powers for step in (1, 2, 5)]


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:g}"


def _time(seconds: float) -> str:
    return f"{seconds:g} s" if seconds >= 1 else f"{seconds * 1e3:g} ms"
