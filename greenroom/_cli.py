"""The `greenroom` command."""

import argparse
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="greenroom", description="Batching for asyncio services.")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="say what a Triton config.pbtxt means")
    check.add_argument("file", help="the config.pbtxt, or the folder that holds it")
    options = parser.parse_args(arguments)
    try:
        from greenroom._check import check as run_check

        return run_check(options.file)
    except ImportError as error:
        print(error, file=sys.stderr)
        return 1
