"""The engine and model on whose behalf a model.py's code is running."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from greenroom.triton.python_backend.values import TritonModelException
from greenroom_actors.core.errors import Unavailable
from greenroom_actors.registry import Registry
from greenroom_runtime.threads import run_on_loop

T = TypeVar("T")

CONTEXT_KEY = "__greenroom_context__"  # In the builtins of a model's own modules.


class ModelControl(Struct, frozen=True):
    """What a model.py may do with the engine: call its models, and load and unload them."""

    registry: Registry
    load: Callable[[str], Coroutine[Any, Any, None]]
    unload: Callable[..., Coroutine[Any, Any, None]]


class BackendContext:
    """Made on the thread that will call the model."""

    def __init__(self, control: ModelControl, name: str, version: int, folder: Path) -> None:
        self.control = control
        self.registry = control.registry
        self.name = name
        self.version = version
        self.folder = folder
        self.blocking_threads = {threading.get_ident()}  # While these wait, so does the instance.

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        try:
            return asyncio.run_coroutine_threadsafe(work, self.registry.supervisor.loop)
        except RuntimeError:
            work.close()
            raise Unavailable("The engine has stopped.") from None

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Block this thread until the engine's loop has done the work."""
        try:
            return run_on_loop(self.registry.supervisor.loop, work)
        except CancelledError:
            raise Unavailable("The engine has stopped.") from None


def calling_context() -> BackendContext:
    """That of the nearest model code on the stack, which is true on the model's own threads too."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(context := frame.f_builtins.get(CONTEXT_KEY), BackendContext):
            return context
        frame = frame.f_back
    raise TritonModelException("This works only in the code of a model that greenroom has loaded.")
