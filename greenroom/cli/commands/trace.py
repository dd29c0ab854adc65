"""`greenroom trace`."""

import argparse
import os
import sys

from greenroom.cli.commands import port_number

HELP = "open a saved trace in the dashboard, or export it to Perfetto"

PORT = 8700


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a file that engine.save_trace wrote")
    parser.add_argument("--perfetto", metavar="OUT", help="write this file for Perfetto, and exit")
    add_address(parser)


def add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", help="the dashboard's address (default: 127.0.0.1)")
    parser.add_argument("--port", type=port_number, help=f"its port; 0 picks one (default: {PORT})")


def address(options: argparse.Namespace) -> tuple[str, int]:
    return options.host or "127.0.0.1", PORT if options.port is None else options.port


def run(options: argparse.Namespace) -> int:
    from greenroom_actors.core.errors import ConfigError

    if options.perfetto is not None and (options.host or options.port is not None):
        print("--perfetto serves nothing, so leave out --host and --port.", file=sys.stderr)
        return 2
    try:
        if options.perfetto is None:
            _show(options.file, *address(options))
        else:
            _export(options.file, options.perfetto)
    except (ConfigError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _show(path: str, host: str, port: int) -> None:
    import asyncio

    from greenroom.dashboard.server import listen, serve
    from greenroom.observe.tracefile import load

    trace = load(path)
    with listen(host, port) as listener:
        from greenroom.dashboard.app import make_app
        from greenroom.dashboard.sources import FileSource

        asyncio.run(serve(make_app(FileSource(trace, os.path.basename(path))), listener))


def _export(path: str, out: str) -> None:
    from greenroom.observe.tracefile.files import load, refuse_overwriting, to_json, write_whole
    from greenroom.observe.tracefile.perfetto import to_perfetto

    trace = load(path)
    refuse_overwriting(path, "--perfetto", out)
    write_whole(out, to_json(to_perfetto(trace)))
    print(
        f"Wrote {len(trace.requests)} requests and {len(trace.batches)} batches to {out}. "
        "Open it at https://ui.perfetto.dev."
    )
