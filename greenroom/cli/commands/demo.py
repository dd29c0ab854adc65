"""`greenroom demo`."""

import argparse
import sys

from greenroom.cli.commands import count
from greenroom.cli.commands.trace import add_address, address

HELP = "embed sentences beside ONNX Runtime, or watch three schedulers in the dashboard"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sentences", type=count, help="how many (default: 768)")
    parser.add_argument("--callers", type=count, help="how many at once (default: 64)")
    parser.add_argument(
        "--dashboard", action="store_true", help="serve the dashboard under live load instead"
    )
    add_address(parser)


def run(options: argparse.Namespace) -> int:
    others = ("sentences", "callers") if options.dashboard else ("host", "port")
    for name in others:
        if getattr(options, name) is not None:
            side = "without" if options.dashboard else "with"
            print(f"--{name} applies only {side} --dashboard.", file=sys.stderr)
            return 2
    if not options.dashboard:
        from greenroom.tools.demo.show import demo

        return demo(options.sentences or 768, options.callers or 64)
    from greenroom.dashboard.server import listen
    from greenroom.tools.demo.live import show_dashboard
    from greenroom_actors.core.errors import ConfigError

    try:
        listener = listen(*address(options))
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 1
    with listener:
        return show_dashboard(listener)
