"""`greenroom check`."""

import argparse

HELP = "say what a Triton config.pbtxt means"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="the config.pbtxt, or the folder that holds it")


def run(options: argparse.Namespace) -> int:
    from greenroom.triton.check import check

    return check(options.file)
