"""A model.py, as the engine loads it."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from weakref import WeakSet

from greenroom.triton.python_backend.client import StubClient
from greenroom.triton.python_backend.collector import RequestCollector
from greenroom.triton.python_backend.executor import StubExecutor
from greenroom.triton.python_backend.services import ModelControl
from greenroom_actors.collector.layout import BatchLayout
from greenroom_actors.collector.validate import TensorValidator
from greenroom_actors.config import ModelConfig
from greenroom_actors.config.export import Json
from greenroom_actors.config.instances import Worker
from greenroom_actors.core.errors import ConfigError, blame
from greenroom_actors.core.model import Model
from greenroom_actors.instance.executors.base import WorkerTerms
from greenroom_actors.registry import read_off_loop
from greenroom_actors.schedulers.definition import ModelDefinition

log = logging.getLogger("greenroom")


class PythonModel(Model, Worker):
    """It is its own placement, since each instance runs in a stub whatever the config says."""

    def __init__(self, control: ModelControl, name: str, version: int, file: Path) -> None:
        self._control = control
        self._name = name
        self._new_stub = partial(StubClient, control, name, version, file)
        self._spare: StubClient | None = None
        self._executors: WeakSet[StubExecutor] = WeakSet()

    async def complete(self, read_document: Callable[[], Json]) -> Json | None:
        """What `auto_complete_config` makes of the config, or None if the model has none.

        The stub goes to the first instance, so that the model is not imported twice. Call
        `discard` once the load has ended.
        """
        self._spare = stub = self._new_stub()
        try:
            if not await stub.start():
                return None
            document = await read_off_loop(self._name, read_document)
            completed: Json = json.loads(await stub.ask("auto_complete", json.dumps(document)))
            return completed
        except (ConfigError, ImportError):
            raise
        except Exception as raised:
            raise blame(f"Model {self._name!r}, while loading,", raised)  # noqa: B904

    def discard(self) -> None:
        if self._spare is not None:
            self._spare.kill()
            self._spare = None

    def definition(self, config: ModelConfig) -> ModelDefinition:
        if "EXECUTION_ENV_PATH" in config.parameters:
            log.warning("Model %r runs in this Python, not in its EXECUTION_ENV_PATH.", self._name)
        collector = RequestCollector(layout := BatchLayout(config))
        return ModelDefinition(self, config, TensorValidator(layout), lambda *_: collector)

    def device_problem(self, device: str) -> str | None:
        return None

    def make_executor(self, terms: WorkerTerms) -> StubExecutor:
        stub, self._spare = self._spare or self._new_stub(), None
        self._executors.add(
            executor := StubExecutor(terms, stub, self._control.registry().supervisor)
        )
        return executor

    async def readiness_problem(self) -> str | None:
        """What the `is_ready` of any instance has against it."""
        problems = await asyncio.gather(*(each.readiness_problem() for each in self._executors))
        return next(filter(None, problems), None)
