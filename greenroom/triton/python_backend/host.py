"""The engine and model on whose behalf a model.py's code is running."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from greenroom.triton.python_backend.values import TritonModelException
from greenroom_actors.core.errors import Unavailable
from greenroom_runtime.threads import run_on_loop

if TYPE_CHECKING:
    from greenroom.api.engine import Engine

T = TypeVar("T")

HOST_KEY = "__greenroom_host__"  # In the builtins of a model's own modules.


class Host:
    """Made on the thread that will call the model."""

    def __init__(self, engine: Engine, name: str, version: int, folder: Path) -> None:
        self.engine = engine
        self.registry = engine.registry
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


def calling_host() -> Host:
    """That of the nearest model code on the stack, which is true on the model's own threads too."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(host := frame.f_builtins.get(HOST_KEY), Host):
            return host
        frame = frame.f_back
    raise TritonModelException("This works only in the code of a model that greenroom has loaded.")
