"""One signal asks the server to stop, and a second kills it."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = signal.SIGINT, signal.SIGTERM


@contextmanager
def stop_on_signal(stop: Callable[[], object]) -> Iterator[None]:
    """Call `stop` at the first SIGINT or SIGTERM.

    The second is left to the system, so it needs neither the loop nor the GIL, which a model may
    hold for ever. That lasts past the block, since Python waits for threads as it exits.
    """

    def first(number: int, frame: object) -> None:
        earlier.clear()
        for each in _SIGNALS:
            # A container's first process is never killed by a signal's default action.
            signal.signal(each, _exit if os.getpid() == 1 else signal.SIG_DFL)
        stop()

    earlier = {number: signal.signal(number, first) for number in _SIGNALS}
    _reset_on_delivery()
    try:
        yield
    finally:
        for number, handler in list(earlier.items()):
            signal.signal(number, handler)


def _exit(number: int, frame: object) -> None:
    os._exit(128 + number)


def _reset_on_delivery() -> None:
    """For a GIL that is held before the first signal, so that Python's handler never runs.

    With glibc's `sysv_signal`, the system itself restores the default action after one signal.
    """
    if sys.platform != "linux" or os.getpid() == 1 or not hasattr(ctypes.pythonapi, "sysv_signal"):
        return
    current = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    for number in _SIGNALS:
        ctypes.pythonapi.sysv_signal(int(number), ctypes.c_void_p(current(number)))
