"""The class that models extend."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Struct

from greenroom_actors.config import ModelConfig
from greenroom_actors.core.batch import Batch
from greenroom_actors.core.request import SequenceId


class InstanceInfo(Struct, frozen=True):
    """What `Model.load` is told: the instance's index, "cpu" or "cuda:N", and the config."""

    index: int
    device: str
    config: ModelConfig


class Model:
    """A model with a life cycle. Each instance runs its own shallow copy of the object.

    A plain `execute` runs on the instance's thread and an `async def` on the event loop; either
    may be a generator, to answer many times. The other hooks but `configure` may be `async def`.
    """

    input_memory: Sequence[str] = ("device",)
    """On a GPU, where inputs may be put, tried in order: "device", "pinned" or "host"."""

    def configure(self, config: ModelConfig | None) -> ModelConfig:
        """Return the config to serve with, given the one passed to `engine.load`.

        It is called once, before any copy is made. An override runs on a thread, so it may read
        files.
        """
        return config or ModelConfig()

    def load(self, instance: InstanceInfo) -> Any:
        """Get this copy ready. If it raises, the load fails."""

    def execute(self, batch: Batch) -> Any:
        """Return a mapping of name to array, or a list with a mapping or error for each request."""
        raise NotImplementedError(f"{type(self).__name__} must define execute(self, batch).")

    def destination(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        """On a GPU, return a tensor to gather this input into, (tensor, event), or None.

        Nothing is written until the event has fired. Never `async def`; see docs/guide/gpu.md.
        """

    def release(self, sequence_id: SequenceId, why: str) -> Any:
        """Called exactly once for each sequence, before its slot is used again."""

    def unload(self) -> Any:
        """Free what `load` made."""


class FastModel(Model):
    """One that tries quicker ways to its answer as it loads."""

    fast_paths: Mapping[str, str]  # For each way, "used" or why not.


class FunctionModel(Model):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.execute = function  # type: ignore[method-assign, assignment]


def overrides(model: Model, hook: str) -> bool:
    return getattr(getattr(model, hook), "__func__", None) is not getattr(Model, hook)


def is_async(function: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(layer) or inspect.isasyncgenfunction(layer)
        for layer in _layers(function)
    )


def is_generator(function: Callable[..., Any]) -> bool:
    return any(
        inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer)
        for layer in _layers(function)
    )


def _layers(function: Callable[..., Any]) -> tuple[object, ...]:
    while isinstance(function, partial):
        function = function.func
    return function, type(function).__call__
