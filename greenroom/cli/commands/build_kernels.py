"""`greenroom build-kernels`."""

import argparse
import sys

HELP = "compile the CPU kernels ahead of time, for an image that has no C compiler"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "They go to $GREENROOM_KERNEL_CACHE, or else to ~/.cache/greenroom."


def run(options: argparse.Namespace) -> int:
    try:
        from greenroom.backends.hf.native.library import NoKernels, build_all
    except ImportError as error:
        raise ImportError(f"{error}. Run: pip install 'greenroom[torch]'") from error
    try:
        for library in build_all():
            print(library, flush=True)
    except NoKernels as why:
        print(f"The kernels were not built: {why}", file=sys.stderr)
        return 1
    return 0
