"""One module for each subcommand, with `HELP`, `add_arguments(parser)` and `run(options)`.

A module only reads its flags and reports. The work of `serve` is in `greenroom.server.run`, that of
`check` in `greenroom.triton`, and that of `tune`, `demo` and `train_draft` in `greenroom.tools`.
"""

import argparse


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def port_number(text: str) -> int:
    if not text.isdecimal() or int(text) > 65_535:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to 65535, not {text!r}")
    return int(text)
