"""The `greenroom` command."""

import argparse
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="greenroom", description="Batching for asyncio services.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="embed sentences with and without batching")
    demo.add_argument("--sentences", type=_count, default=768, help="how many (default: 768)")
    demo.add_argument("--callers", type=_count, default=64, help="how many at once (default: 64)")
    check = commands.add_parser("check", help="say what a Triton config.pbtxt means")
    check.add_argument("file", help="the config.pbtxt, or the folder that holds it")
    options = parser.parse_args(arguments)
    try:
        if options.command == "demo":
            from greenroom._demo.show import demo as run_demo

            return run_demo(options.sentences, options.callers)
        from greenroom._check import check as run_check

        return run_check(options.file)
    except ImportError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)
