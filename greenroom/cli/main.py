"""The `greenroom` command."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from greenroom.cli import commands as _commands


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="greenroom", description="Batching for asyncio services.")
    commands = parser.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(_commands.__path__):
        module = importlib.import_module(f"{_commands.__name__}.{found.name}")
        command = commands.add_parser(
            found.name.replace("_", "-"), help=module.HELP, description=module.HELP
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ImportError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
