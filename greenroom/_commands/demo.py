"""`greenroom demo`."""

import argparse

from greenroom._commands import count

HELP = "embed sentences with and without batching"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sentences", type=count, default=768, help="how many (default: 768)")
    parser.add_argument("--callers", type=count, default=64, help="how many at once (default: 64)")


def run(options: argparse.Namespace) -> int:
    from greenroom._demo.show import demo

    return demo(options.sentences, options.callers)
