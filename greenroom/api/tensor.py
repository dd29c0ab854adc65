"""Tensor models and ensembles: how they are loaded, and their handle."""

import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

from greenroom.api.handle import Handle, Loadable, SyncHandle
from greenroom.api.map import ordered_map
from greenroom.api.sequence import (
    SequenceHandle,
    SyncSequenceHandle,
    cancel_sequence,
    snapshot_sequence,
)
from greenroom.api.streaming import streaming
from greenroom.api.sync import (
    BlockingMap,
    blocking,
    blocking_map,
    blocking_plain,
    blocking_stream,
    entered,
)
from greenroom_actors.config import InstanceGroup, ModelConfig
from greenroom_actors.core.errors import ConfigError, Error
from greenroom_actors.core.model import FunctionModel, Model, overrides
from greenroom_actors.core.request import Options, Request, RequestId, SequenceId, make_options
from greenroom_actors.core.response import Response
from greenroom_actors.registry import read_off_loop
from greenroom_actors.schedulers.definition import ModelDefinition, tensor_definition

Inputs = Mapping[str, Any]


class InferOptions(TypedDict, total=False):
    """Taken as `**options`, since filling in eight defaults would cost each plain call 5%."""

    outputs: Iterable[str] | None
    priority: int
    queue_timeout: float | None
    request_id: RequestId | None
    cache_salt: str | bytes
    sequence_id: SequenceId | None
    start: bool
    end: bool


class ModelHandle(Handle):
    """What `engine.load` returns. It stays valid when the model is reloaded."""

    @property
    def config(self) -> ModelConfig:
        return self._endpoint.scheduler.config

    @property
    def sync(self) -> "SyncModelHandle":
        """The same calls, blocking, for any thread but the loop's own."""
        return SyncModelHandle(self)

    async def infer(self, inputs: Inputs, **options: Unpack[InferOptions]) -> Response:
        """Run one request, and return its outputs in the library and on the device of its inputs.

        The options are `outputs`, `priority`, `queue_timeout`, `request_id`, `cache_salt`,
        `sequence_id`, `start` and `end`.

        The inputs are borrowed until the call ends. Cancelling takes the request out of the queue,
        or drops its result. Raises InvalidRequest, QueueFull, QueueTimeout, ModelError or
        Unavailable.
        """
        endpoint = self._endpoint
        if options:
            if not options.keys() <= InferOptions.__optional_keys__:
                raise TypeError(
                    f"infer() takes the options {list(InferOptions.__annotations__)}, "
                    f"not {list(options)}."
                )
            request = self.submit(inputs, make_options(**options))
        else:
            request = endpoint.scheduler.submit(inputs, None)
        try:
            return await request.reply  # type: ignore[misc, no-any-return]
        except BaseException:
            endpoint.abandon(request)
            raise

    def stream(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
        cache_salt: str | bytes = b"",
        sequence_id: SequenceId | None = None,
        start: bool = False,
        end: bool = False,
    ) -> AbstractAsyncContextManager[AsyncIterator[Response]]:
        """For a model that answers many times. Entering admits the request; leaving cancels it."""
        step = sequence_id, start, end
        options = make_options(
            request_id, priority, queue_timeout, outputs, cache_salt, *step, stream=True
        )
        return streaming(self._endpoint, partial(self.submit, inputs, options))

    def sequence(
        self, sequence_id: SequenceId | None = None, *, resume: bytes | None = None
    ) -> SequenceHandle:
        """`async with` this to hold a stateful sequence, new or resumed from a snapshot."""
        return SequenceHandle(self._endpoint, sequence_id, resume, self.find_loop)

    def cancel_sequence(self, sequence_id: SequenceId) -> None:
        """End a sequence now. Its unanswered steps fail with InvalidRequest."""
        cancel_sequence(self._endpoint, sequence_id)

    async def snapshot(self, sequence_id: SequenceId) -> bytes:
        """A sequence's state between two steps, for `model.sequence(resume=...)`."""
        return await snapshot_sequence(self._endpoint, sequence_id)

    @overload
    def map(
        self,
        inputs: Iterable[Inputs] | AsyncIterable[Inputs],
        *,
        outputs: Iterable[str] | None = None,
        priority: int = 0,
        queue_timeout: float | None = None,
        return_exceptions: Literal[False] = False,
    ) -> AsyncGenerator[Response, None]: ...
    @overload
    def map(
        self,
        inputs: Iterable[Inputs] | AsyncIterable[Inputs],
        *,
        outputs: Iterable[str] | None = None,
        priority: int = 0,
        queue_timeout: float | None = None,
        return_exceptions: bool,
    ) -> AsyncGenerator[Response | Error, None]: ...
    def map(
        self,
        inputs: Iterable[Inputs] | AsyncIterable[Inputs],
        *,
        outputs: Iterable[str] | None = None,
        priority: int = 0,
        queue_timeout: float | None = None,
        return_exceptions: bool = False,
    ) -> AsyncGenerator[Response | Error, None]:
        """Responses in order, with a few batches in flight.

        An input's error is raised in its place, or with `return_exceptions` given in its place.
        """
        options = None
        if outputs is not None or priority or queue_timeout is not None:
            options = make_options(None, priority, queue_timeout, outputs)
        return ordered_map(self._endpoint, inputs, options, return_exceptions)

    async def update(self, *, instance_group: Sequence[InstanceGroup]) -> None:
        """Change the instances under load. Those that go first finish what they hold."""
        await self._engine.registry.resize(self._endpoint, instance_group)

    def submit(self, inputs: Inputs, options: Options) -> Request:
        """For greenroom's servers, which make options of their own."""
        owner = None if options.start else options.sequence_id  # A START is for the newest load.
        return self._endpoint.scheduler_for(owner).submit(inputs, options)


class SyncModelHandle(SyncHandle[ModelHandle]):
    infer = blocking(ModelHandle.infer)
    stream = blocking_stream(ModelHandle.stream)
    map: BlockingMap[Response] = blocking_map(ModelHandle.map)
    cancel_sequence = blocking_plain(ModelHandle.cancel_sequence)
    snapshot = blocking(ModelHandle.snapshot)
    update = blocking(ModelHandle.update)

    @property
    def config(self) -> ModelConfig:
        return self._target.config

    @contextmanager
    def sequence(
        self, sequence_id: SequenceId | None = None, *, resume: bytes | None = None
    ) -> Iterator[SyncSequenceHandle]:
        """`with` this to hold a stateful sequence, new or resumed from a snapshot."""
        with entered(self, lambda model: model.sequence(sequence_id, resume=resume)) as (_, held):
            yield held.sync


class TensorModel(Loadable[ModelHandle]):
    """A function of a batch, a `gr.Model`, or an ensemble's config."""

    handle_type = ModelHandle

    def __init__(self, model: object) -> None:
        self._model = model

    async def define(self, name: str, config: ModelConfig | None) -> ModelDefinition:
        if not isinstance(self._model, ModelConfig):
            model = _as_model(self._model)
            return tensor_definition(model, await _configure(name, model, config))
        if config is not None or not self._model.ensemble_scheduling:
            raise ConfigError(
                "Only an ensemble is loaded from a config alone. For any other model, write "
                "engine.load(name, model, config)."
            )
        return tensor_definition(Model(), self._model)


def _as_model(model: object) -> Model:
    if isinstance(model, Model):
        if not overrides(model, "execute"):
            raise ConfigError(f"{type(model).__name__} must define execute(self, batch).")
        return model
    if isinstance(model, Handle | SyncHandle):
        raise ConfigError(f"{model!r} is a handle. Load the model or the function itself.")
    if inspect.isclass(model):
        raise ConfigError(f"Load an object, not a class: write {model.__name__}().")
    if any(cls.__module__ == "torch.nn.modules.module" for cls in type(model).__mro__):
        raise ConfigError("Wrap a PyTorch module for loading: gr.TorchModel(module).")
    if not callable(model):
        raise ConfigError(
            f"A model is a function, a gr.Model or a @batched function, not a "
            f"{type(model).__name__}. For an ONNX file, write gr.OnnxModel(path)."
        )
    return FunctionModel(model)


async def _configure(name: str, model: Model, config: ModelConfig | None) -> ModelConfig:
    if config is not None and not isinstance(config, ModelConfig):
        raise ConfigError(f"config must be a gr.ModelConfig, not a {type(config).__name__}.")
    if config is not None and config.ensemble_scheduling:
        raise ConfigError("An ensemble has no model of its own. Write engine.load(name, config).")
    if not overrides(model, "configure"):
        return model.configure(config)
    configured = await read_off_loop(name, lambda: model.configure(config))
    if not isinstance(configured, ModelConfig):
        raise ConfigError(f"configure must return a gr.ModelConfig, not {configured!r}.")
    return configured
