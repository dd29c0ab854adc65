"""Starts a stub, makes calls of it, and notices its end."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from greenroom.triton import stub
from greenroom.triton.python_backend.senders import SenderTable
from greenroom.triton.python_backend.services import LinkProtocol, ModelControl
from greenroom.triton.stub.triton_python_backend_utils.wire import Message, frame, unpack_exception
from greenroom_actors.core.errors import ConfigError, InstanceLost
from greenroom_runtime.processes import Child
from greenroom_runtime.threads import post

READINESS_SECONDS = 5
MAX_FORKS = 256  # That have used the engine, and are still running.
_EXIT_SECONDS = 3  # For its `atexit` functions and its threads.


class StubClient:
    """Calls are answered in order. Once the process has gone, each gets ("lost", an error)."""

    def __init__(self, control: ModelControl, name: str, version: int, file: Path) -> None:
        self.name, self.version, self.file = name, version, file
        self.senders = SenderTable(name)
        self.on_loss: Callable[[InstanceLost], object] | None = None  # After the last replies.
        self._new_link = partial(LinkProtocol, control, (name, version), self.senders)
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Callable[[Message], object]] = deque()
        self._child: Child | None = None
        self._calls: asyncio.Transport | None = None
        self._link: LinkProtocol | None = None
        self._forks: set[asyncio.Task[None]] = set()
        self._readiness: asyncio.Future[str | None] | None = None
        self._completes: bool | None = None
        self._killed = False
        self._ended: asyncio.Future[None] = self._loop.create_future()

    async def start(self) -> bool:
        """Import the model, unless that is done. Says whether it has `auto_complete_config`."""
        if self._completes is None:
            await self._connect()
            self._completes = bool(await self.ask("import_model", str(self.file), self.version))
        return self._completes

    def send(self, call: Message, on_reply: Callable[[Message], object]) -> None:
        if self._ended.done():
            self._loop.call_soon(on_reply, ("lost", self._loss()))
            return
        assert self._calls is not None
        self._waiting.append(on_reply)
        for piece in frame(call):
            if not self._calls.is_closing():
                self._calls.write(piece)

    async def ask(self, *call: Any) -> Any:
        """Raises what the model raised, ConfigError or InstanceLost."""
        reply: asyncio.Future[Message] = self._loop.create_future()
        self.send(call, lambda message: None if reply.done() else reply.set_result(message))
        verb, value, *_ = await reply
        if verb == "returned":
            return value
        if verb == "raised":
            raise unpack_exception(value)
        raise ConfigError(value) if verb == "misused" else value

    async def readiness_problem(self) -> str | None:
        """One check runs at a time, beside the batches, and all who ask meanwhile share it."""
        assert self._link is not None
        if self._readiness is None or self._readiness.done():
            self._readiness = self._loop.create_future()
            self._link.send("check_readiness")
        done, _ = await asyncio.wait([self._readiness], timeout=READINESS_SECONDS)
        return done.pop().result() if done else f"its is_ready took over {READINESS_SECONDS} s"

    async def close(self) -> None:
        """Let it exit, or kill it, and wait until it has gone."""
        if self._link is None:
            return
        try:
            if self._calls is not None and not self._calls.is_closing():
                self._calls.write_eof()
            await asyncio.wait([self._ended], timeout=_EXIT_SECONDS)
        finally:
            self.kill()
        await asyncio.shield(self._ended)

    def kill(self) -> None:
        self._killed = True
        if self._child is not None:
            self._child.kill()

    async def _connect(self) -> None:
        if os.name != "posix":
            raise ConfigError("A model.py needs Linux or macOS. Make it a gr.Model.")
        if self._killed:
            raise self._loss()
        loop, exited = self._loop, self._loop.create_future()
        self._child = child = Child(
            "triton_python_backend_utils.main:serve",
            sockets=3,
            path=[*stub.__path__, *sys.path],
            on_exit=partial(post, loop, exited.set_result, None),
        )
        calls, link, forks = child.sockets
        protocol = self._new_link(self._on_message)
        try:
            self._calls, _ = await loop.create_unix_connection(asyncio.Protocol, sock=calls)
            await loop.create_unix_connection(lambda: protocol, sock=link)
        except BaseException:
            self.kill()
            for end in (link, forks) if self._calls else child.sockets:
                end.close()
            raise
        self._link = protocol
        forks.setblocking(False)
        loop.add_reader(forks, self._accept_fork, forks)
        protocol.lost.add_done_callback(lambda _: self.kill())
        asyncio.gather(protocol.lost, exited).add_done_callback(lambda _: self._on_end(forks))

    def _accept_fork(self, forks: socket.socket) -> None:
        data, descriptors, *_ = socket.recv_fds(forks, 1, 1)
        if not data:
            self._loop.remove_reader(forks)
        for descriptor in descriptors:
            if len(self._forks) >= MAX_FORKS:
                os.close(descriptor)
                continue
            os.set_inheritable(descriptor, False)
            self._forks.add(task := self._loop.create_task(self._serve_fork(descriptor)))
            task.add_done_callback(self._forks.discard)

    async def _serve_fork(self, descriptor: int) -> None:
        link, connection = self._new_link(self._on_message), socket.socket(fileno=descriptor)
        transport, _ = await self._loop.create_unix_connection(lambda: link, sock=connection)
        try:
            await asyncio.shield(link.lost)
        finally:
            transport.abort()

    def _on_message(self, message: Message) -> None:
        if message[0] != "readiness":
            self._waiting.popleft()(message)
        elif self._readiness is not None:
            self._readiness.set_result(message[1])

    def _on_end(self, forks: socket.socket) -> None:
        self._ended.set_result(None)
        self._loop.remove_reader(forks)
        forks.close()
        if self._calls is not None:
            self._calls.abort()
        for task in self._forks:
            task.cancel()
        if self._readiness is not None and not self._readiness.done():
            self._readiness.set_result("its process has ended")
        while self._waiting:
            self._waiting.popleft()(("lost", self._loss()))
        if self.on_loss is not None:
            self.on_loss(self._loss())
        self.senders.fail_all(self._loss())

    def _loss(self) -> InstanceLost:
        how = f"{self._child.pid} {self._child.ending}" if self._child else "was stopped"
        return InstanceLost(f"Model {self.name!r} lost its worker: process {how}.")
