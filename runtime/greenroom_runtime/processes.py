"""Child interpreters that cannot outlive this process, however it ends. POSIX only."""

import faulthandler
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

_BOOT = (
    "import json, os, sys; sys.path[:] = json.loads(os.environ.pop('GREENROOM_CHILD_PATH')); "
    f"from {__name__} import _main; _main()"
)

_lifelines: set[int] = set()  # Only this process may hold them, since their closing is the signal.


class Child:
    """Runs `target`, written "module:function", on the far ends of `sockets`, in a new interpreter.

    It has `path` or this process's `sys.path`, and does not import `__main__`. It leads a process
    group, so Ctrl-C does not reach it, and what it starts ends with it. Once it has ended, reads of
    `sockets` find their end, and `on_exit` is called on a thread. The caller closes the sockets.
    """

    def __init__(
        self,
        target: str,
        *,
        sockets: int = 1,
        env: Mapping[str, str] | None = None,
        path: Sequence[str] | None = None,
        on_exit: Callable[[], object] | None = None,
    ) -> None:
        pairs = [socket.socketpair() for _ in range(sockets)]
        self.sockets = [near for near, _ in pairs]
        for near in self.sockets:
            near.settimeout(None)  # Whatever `socket.setdefaulttimeout` says.
        watched, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        passed = [watched, *(far.fileno() for _, far in pairs)]
        search_path = json.dumps([str(entry) for entry in path or sys.path])
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, target, *map(str, passed)],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **(env or {}), "GREENROOM_CHILD_PATH": search_path},
                pass_fds=passed,
                process_group=0,
            )
        except BaseException:
            _cut(self._lifeline)
            for near in self.sockets:
                near.close()
            raise
        finally:
            os.close(watched)
            for _, far in pairs:
                far.close()
        self.pid = self._process.pid
        self._ended = threading.Event()
        name = f"greenroom process {self.pid}"
        threading.Thread(target=self._reap, args=(on_exit,), name=name, daemon=True).start()

    @property
    def ending(self) -> str | None:
        """How it ended, such as "was killed by SIGSEGV", or None while it runs."""
        if (code := self._process.returncode) is None:
            return None
        if code >= 0:
            return f"exited with status {code}"
        names = {known.value: known.name for known in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"

    def kill(self) -> None:
        """Returns at once. Safe to call again, and from any thread."""
        if not self._ended.is_set():
            _kill_group(self.pid)

    def wait(self, seconds: float | None = None) -> bool:
        """Block until it has ended. Says whether it has."""
        return self._ended.wait(seconds)

    def _reap(self, on_exit: Callable[[], object] | None) -> None:
        self._process.wait()
        _kill_group(self.pid)
        _cut(self._lifeline)
        for near in self.sockets:
            try:
                near.shutdown(socket.SHUT_RDWR)  # A fork of either side may hold the far end open.
            except OSError:
                pass
        self._ended.set()
        if on_exit is not None:
            on_exit()


def _kill_group(leader: int) -> None:
    try:
        os.killpg(leader, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies.
        pass


def _cut(lifeline: int) -> None:
    _lifelines.discard(lifeline)
    os.close(lifeline)


def _after_fork() -> None:
    for lifeline in list(_lifelines):
        _cut(lifeline)


def _main() -> None:
    target, *numbers = sys.argv[1:]
    del sys.argv[1:]
    watched, *ends = map(int, numbers)
    for descriptor in watched, *ends:
        os.set_inheritable(descriptor, False)
    _die_with_parent(watched)
    if sys.stderr is not None:
        faulthandler.enable()
    module, _, function = target.partition(":")
    sockets = [socket.socket(fileno=end) for end in ends]
    for far in sockets:
        far.settimeout(None)
    getattr(importlib.import_module(module), function)(*sockets)


def _die_with_parent(watched: int) -> None:
    import fcntl

    def watch() -> None:
        os.read(watched, 1)
        _kill_group(os.getpid())

    if hasattr(fcntl, "F_SETSIG"):
        # The kernel does it, even to a process that never gives up the GIL. PR_SET_PDEATHSIG
        # would follow the thread that started us, and spare our own children.
        fcntl.fcntl(watched, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(watched, fcntl.F_SETFL, fcntl.fcntl(watched, fcntl.F_GETFL) | os.O_ASYNC)
    # For other systems, and for a parent that has already gone.
    threading.Thread(target=watch, name="greenroom lifeline", daemon=True).start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
