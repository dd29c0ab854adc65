"""`greenroom tune`."""

import argparse
import sys
import textwrap
from math import isfinite

from greenroom.cli.commands import count

HELP = "replay a saved trace with other settings, and print the ones to use"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a trace, as engine.save_trace writes it")
    parser.add_argument("--model", help="a name, or name/version (default: the busiest)")
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument(
        "--load",
        type=_above_zero,
        default=1,
        metavar="TIMES",
        help="seek the lowest latency at this many times the recorded traffic (default: 1)",
    )
    goal.add_argument(
        "--p99",
        type=_above_zero,
        metavar="SECONDS",
        help="seek the most throughput within this p99 instead",
    )
    parser.add_argument("--instances", type=count, help="how many (default: as recorded)")
    parser.add_argument(
        "--traffic",
        choices=["open", "closed"],
        help="closed if each caller waited for its answer before it sent again (default: inferred)",
    )
    parser.add_argument("--svg", metavar="FILE", help="also write the plot to this file")


def run(options: argparse.Namespace) -> int:
    from greenroom.observe import tracefile
    from greenroom.observe.tracefile.files import refuse_overwriting, write_whole
    from greenroom.tools.tune import plot, report
    from greenroom.tools.tune.recording import read_recording
    from greenroom.tools.tune.search import Search
    from greenroom_actors.core.errors import ConfigError

    try:
        trace = tracefile.load(options.file)
        if options.svg is not None:
            refuse_overwriting(options.file, "--svg", options.svg)
        recording = read_recording(trace, options.model, options.traffic)
        search = Search(recording, options.load, options.p99, options.instances)
        print(report.summary(search), end="\n\n", flush=True)
        chosen = search.run()
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 1
    scores = report.shortlist(search, chosen)
    lines = report.lines(search, scores)
    print(plot.as_text(lines), report.comparison(search, scores), sep="\n\n", end="\n\n")
    print(report.advice(search, chosen))
    for caveat in report.caveats(search, chosen):
        print(f"\n{textwrap.fill(f'Note: {caveat}', 100)}")
    if options.svg is not None:
        try:
            write_whole(options.svg, plot.as_svg(f"Model {recording.name!r}", lines).encode())
        except OSError as error:
            print(f"Cannot write {options.svg}: {error.strerror}.", file=sys.stderr)
            return 1
    return 0


def _above_zero(text: str) -> float:
    try:
        if isfinite(number := float(text)) and 1e-6 <= number <= 1e6:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, such as 0.05, not {text!r}")
