"""What the engine does for a model.py's code, over the link from its process."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, cast

from msgspec import Struct

from greenroom.observe.custom_metrics import CustomMetrics
from greenroom.triton.python_backend.calls import ModelCalls
from greenroom.triton.python_backend.senders import SenderTable
from greenroom.triton.stub.triton_python_backend_utils.wire import (
    FrameReader,
    Message,
    WireException,
    frame,
    unpack_exception,
)
from greenroom_actors.core.errors import Error, NotLoaded
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import Registry
from greenroom_runtime.logs import log_exception

_model_log = logging.getLogger("greenroom.models")


class ModelControl(Struct, frozen=True):
    """What a model.py may do with the engine."""

    registry: Callable[[], Registry]  # A forked engine has a new one.
    metrics: CustomMetrics
    load: Callable[..., Awaitable[None]]
    unload: Callable[..., Awaitable[None]]
    readiness_problem: Callable[[Endpoint], Awaitable[str | None]]


class LinkProtocol(asyncio.BufferedProtocol):
    """The engine's end of a link. What the process held goes when the link does.

    A message that is no question or notice is a reply to the engine, and goes to `on_reply`.
    """

    def __init__(
        self,
        control: ModelControl,
        model: tuple[str, int],
        senders: SenderTable,
        on_reply: Callable[[Message], object],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[None] = self._loop.create_future()
        self._control = control
        self._name = model[0]
        self._senders = senders
        self._on_reply = on_reply
        self._reader = FrameReader(self._on_message)
        self._calls = calls = ModelCalls(control.registry, model)
        self._families: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._handlers: dict[str, Callable[..., Any]] = {
            "ask": self._ask,
            "respond": senders.respond,
            "let_go": senders.let_go,
            "raised_later": self._raised_later,
            "is_cancelled": senders.is_cancelled,
            "wait_for_reader": senders.wait_for_reader,
            "infer": calls.infer,
            "open_stream": calls.open_stream,
            "read_stream": calls.read_stream,
            "cancel_stream": calls.cancel_stream,
            "is_ready": self._is_ready,
            "load": self._load,
            "unload": self._unload,
            "log": lambda level, text: _model_log.log(level, "%s", text),
            "hold_family": self._hold_family,
            "release_family": self._release_family,
            "add_series": control.metrics.add_series,
            "record": control.metrics.record,
            "metric_value": control.metrics.value,
        }

    def send(self, *message: Any) -> None:
        for piece in frame(message):
            if not self._transport.is_closing():
                self._transport.write(piece)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._reader.get_buffer()

    def buffer_updated(self, nbytes: int) -> None:
        self._reader.buffer_updated(nbytes)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set_result(None)
        for task in self._tasks:
            task.cancel()
        self._calls.close()
        for name in list(self._families.elements()):
            self._release_family(name)

    def _on_message(self, message: Message) -> None:
        if (handle := self._handlers.get(message[0])) is None:
            self._on_reply(message)
        else:
            handle(*message[1:])

    def _ask(self, number: int, verb: str, arguments: tuple[Any, ...]) -> None:
        async def answer() -> None:
            try:
                value = self._handlers[verb](*arguments)
                self.send("answer", number, await value if inspect.isawaitable(value) else value)
            except Exception as error:
                if not isinstance(error, Error):
                    log_exception(f"Model {self._name!r} could not be given its {verb}", error)
                self.send("refusal", number, str(error))

        self._tasks.add(task := self._loop.create_task(answer()))
        task.add_done_callback(self._tasks.discard)

    def _raised_later(self, first_key: int, count: int, raised: WireException) -> None:
        self._senders.fail_later(range(first_key, first_key + count), unpack_exception(raised))

    async def _is_ready(self, name: str, version: int) -> bool:
        try:
            endpoint = self._control.registry().find(name, None if version == -1 else version)
        except NotLoaded:
            return False
        return await self._control.readiness_problem(endpoint) is None

    async def _load(self, name: str, config: str, files: Mapping[str, bytes]) -> None:
        await self._apart(partial(self._control.load, name, config=config, files=files))

    async def _unload(self, name: str, dependents: bool) -> None:
        unloading = self._apart(partial(self._control.unload, name, dependents=dependents))
        if name == self._name:  # It cannot end before this call has.
            unloading.cancel()
        else:
            await unloading

    def _apart(self, work: Callable[[], Awaitable[None]]) -> asyncio.Future[None]:
        """It goes on even if the future is cancelled, or the process that asked has ended."""
        return self._control.registry().supervisor.spawn(work)

    def _hold_family(self, name: str, description: str, kind: str) -> None:
        self._control.metrics.hold(name, description, kind)
        self._families[name] += 1

    def _release_family(self, name: str) -> None:
        self._families[name] -= 1
        self._control.metrics.release(name)
