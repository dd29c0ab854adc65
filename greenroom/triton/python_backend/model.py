"""Runs a `TritonPythonModel`: each instance imports the file and makes its own."""

from __future__ import annotations

import asyncio
import inspect
import json
import logging
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from greenroom.triton.python_backend.auto_complete import AutoCompleteConfig
from greenroom.triton.python_backend.collector import ReceivedRequest, RequestCollector
from greenroom.triton.python_backend.context import BackendContext, ModelControl
from greenroom.triton.python_backend.modules import ModelModules
from greenroom_actors.batcher.link import error_for_all
from greenroom_actors.collector.layout import BatchLayout
from greenroom_actors.collector.validate import TensorValidator
from greenroom_actors.config import ModelConfig
from greenroom_actors.config.export import triton_config
from greenroom_actors.core.errors import ConfigError, blame, copies
from greenroom_actors.core.model import InstanceInfo, Model
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_runtime.threads import ModelLoop

log = logging.getLogger("greenroom")


class PythonModel(Model):
    def __init__(self, control: ModelControl, name: str, version: int, file: Path) -> None:
        self._make_context = partial(BackendContext, control, name, version, file.parent)
        self._name = name
        self._version = version
        self._file = file
        # Written for a process of its own, a model may not start safely on two threads at once.
        self._starting = threading.Lock()

    def configure(self, config: ModelConfig | None) -> ModelConfig:
        config = config or ModelConfig()
        if config.batch_input or config.batch_output:
            raise ConfigError(
                "A Python model gets its requests apart, so it has no batch_input or batch_output."
            )
        if "EXECUTION_ENV_PATH" in config.parameters:
            log.warning("Model %r runs in this Python, not in its EXECUTION_ENV_PATH.", self._name)
        with self._imported(self._make_context()) as model_class:
            complete = getattr(model_class, "auto_complete_config", None)
            if complete is None:
                return config
            completed = complete(AutoCompleteConfig(config, self._name))
        if not isinstance(completed, AutoCompleteConfig):
            raise ConfigError(f"{self._file}: auto_complete_config must return its argument.")
        return completed.config

    def load(self, instance: InstanceInfo) -> None:
        kind, _, gpu = instance.device.partition(":")
        found = "cuda:all" if kind == "cuda" else "cpu"  # Triton tells a model what "auto" came to.
        groups = [
            replace(group, device=found) if group.device == "auto" else group
            for group in instance.config.instance_group
        ]
        told = triton_config(replace(instance.config, instance_group=groups), self._name)
        arguments = {
            "model_config": json.dumps(told),
            "model_instance_kind": "GPU" if kind == "cuda" else "CPU",
            "model_instance_name": f"{self._name}_0_{instance.index}",
            "model_instance_device_id": gpu or "0",
            "model_repository": str(self._file.parent.parent),
            "model_version": str(self._version),
            "model_name": self._name,
        }
        self._decoupled = instance.config.decoupled
        self._loop_thread: ModelLoop | None = None
        self._context = self._make_context()
        with self._starting, ExitStack() as opened:
            self._model = opened.enter_context(self._imported(self._context))()
            if hasattr(self._model, "initialize"):
                self._model.initialize(arguments)
            self._opened = opened.pop_all()

    def execute(self, batch: Any) -> Any:
        requests: list[ReceivedRequest] = batch
        try:
            returned = self._model.execute(list(requests))
            if not inspect.iscoroutine(returned):
                return returned
            if not self._decoupled:
                return self._start(returned).result()
            self._start(returned).add_done_callback(partial(self._ended, requests))
        except BaseException as raised:
            if not (self._decoupled or any(request.sender for request in requests)):
                raise
            self._fail(requests, raised)  # Some may have answered, so the batch cannot run again.
        return None

    def unload(self) -> None:
        with self._opened:
            model, self._model = self._model, None
            if hasattr(model, "finalize"):
                model.finalize()

    @contextmanager
    def _imported(self, context: BackendContext) -> Iterator[Any]:
        with _current_loop(), closing(ModelModules(context)) as modules:
            found = getattr(modules.open(self._file), "TritonPythonModel", None)
            if not hasattr(found, "execute"):
                raise ConfigError(
                    f"{self._file} must define a class TritonPythonModel with "
                    "execute(self, requests)."
                )
            yield found

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        """An `async def execute` may block, so it gets a loop of its own."""

        async def contained() -> Any:
            try:
                return await work
            except Exception:
                raise
            except BaseException as raised:  # A task cannot carry these.
                raise RuntimeError(type(raised).__name__) from raised

        if (runs := self._loop_thread) is None:
            runs = self._loop_thread = ModelLoop(f"greenroom {self._name} loop")
            if runs.thread.ident and not self._decoupled:
                self._context.blocking_threads.add(runs.thread.ident)
            self._opened.callback(runs.stop)
        return asyncio.run_coroutine_threadsafe(contained(), runs.loop)

    def _ended(self, requests: list[ReceivedRequest], running: Future[Any]) -> None:
        if not running.cancelled() and (raised := running.exception()) is not None:
            self._fail(requests, raised)

    def _fail(self, requests: list[ReceivedRequest], raised: BaseException) -> None:
        error = error_for_all(requests[0].job, blame(f"Model {self._name!r}", raised), self._name)
        for request, copy in zip(requests, copies(error, len(requests))):
            request.get_response_sender().channel.close(copy)


def python_definition(model: PythonModel, config: ModelConfig) -> ModelDefinition:
    layout = BatchLayout(config)
    validator = TensorValidator(layout)
    return ModelDefinition(model, config, validator, lambda *_: RequestCollector(layout, config))


@contextmanager
def _current_loop() -> Iterator[None]:
    """Triton calls a model on a main thread, where `asyncio.get_event_loop` gives a loop."""
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    try:
        yield
    finally:
        asyncio.set_event_loop(None)
        if not loop.is_running():  # On a thread of the model's own.
            loop.close()
