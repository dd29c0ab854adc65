"""Where a `@batched` function's calls go: an engine that adopted it, or a private one."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, cast

from msgspec import Struct

from greenroom._registry import TRACE_CAPACITY, Registry
from greenroom_actors.blueprint import Blueprint
from greenroom_actors.collector.items import ANY_ITEM, ItemCollector, ItemIntake
from greenroom_actors.config import ModelConfig
from greenroom_actors.errors import Unavailable
from greenroom_actors.model import FunctionModel
from greenroom_actors.shell import Shell

# Each loop's private engine, which ends when the loop cancels its tasks.
_private: dict[asyncio.AbstractEventLoop, Registry] = {}
_inherited: list[Registry] = []
_lock = threading.Lock()


class Settings(Struct, frozen=True):
    config: ModelConfig
    cost: Callable[[Any], float] | None


class _NotStarted:
    """Stands in for a shell, so that calls need no test of their own for the first use."""

    @property
    def scheduler(self) -> NoReturn:
        raise Unavailable("The function has not started.")


class FunctionQueue:
    def __init__(self, name: str, function: Callable[[Any], Any], settings: Settings) -> None:
        self.name = name
        self.shell = cast(Shell, _NotStarted())  # The one that was used last.
        self._function = function
        self._settings = settings
        self._shells: dict[asyncio.AbstractEventLoop, Shell] = {}
        weakref.finalize(self, _discard_all, self._shells).atexit = False

    def blueprint(self) -> Blueprint:
        name, (config, cost) = self.name, (self._settings.config, self._settings.cost)
        model = FunctionModel(self._function)
        return Blueprint(
            model, config, ItemIntake(cost) if cost else ANY_ITEM, lambda *_: ItemCollector(name)
        )

    def shell_for_this_loop(self) -> Shell:
        loop = asyncio.get_running_loop()
        with _lock:
            shell = self._shells.get(loop)
            if shell is None or shell.stopped:
                for old in [old for old in self._shells if old.is_closed()]:
                    del self._shells[old]
                shell = _private_engine(loop).load_now(self.name, self.blueprint())
                self._shells[loop] = shell
        self.shell = shell
        return shell

    def adopt(self, shell: Shell) -> None:
        loop = shell.supervisor.loop
        with _lock:
            before, self._shells[loop] = self._shells.get(loop), shell
        self.shell = shell
        if before is not None:
            _discard(before)


def _private_engine(loop: asyncio.AbstractEventLoop) -> Registry:
    for old in [old for old in _private if old.is_closed()]:
        _private.pop(old).supervisor.stop()
    if (registry := _private.get(loop)) is None or registry.closing:
        registry = _private[loop] = Registry({}, TRACE_CAPACITY)
    return registry


def _discard(shell: Shell) -> None:
    registry = _private.get(shell.supervisor.loop)
    if registry is not None and registry.supervisor is shell.supervisor:
        try:
            shell.supervisor.loop.call_soon_threadsafe(registry.discard, shell)
        except RuntimeError:  # The loop is closed.
            pass


def _discard_all(shells: dict[asyncio.AbstractEventLoop, Shell]) -> None:
    for shell in list(shells.values()):
        _discard(shell)


def _after_fork() -> None:
    # The child shares the parent's timers and selectors, so it must neither use nor close them.
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_private.values())
    _private.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
