"""A stub's main function. It imports the model, and calls it on the main thread."""

import asyncio
import inspect
import io
import json
import os
import socket
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from greenroom_runtime.threads import ModelLoop

from .auto_complete import AutoCompleteConfig
from .link import EngineLink, process, read_messages
from .requests import AnswerRules, ReceivedRequest
from .values import InferenceResponse, TritonModelException
from .wire import Message, Returned, WireRequest, WireResponse, pack_exception


class Misuse(Exception):
    """The model broke the backend's contract. Its message is for the caller, as it is."""


class Stub:
    """Each public method but `answer` is a call that the engine makes."""

    def __init__(self, connection: socket.socket) -> None:
        self.link = EngineLink(connection, self._start_readiness_check)
        self._class: Any = None
        self._model: Any = None
        self._name = ""
        self._rules = AnswerRules(False, False, 0)
        self._requests: list[ReceivedRequest] = []
        self._loop_thread: ModelLoop | None = None
        self._loop_lock = threading.Lock()

    def answer(self, call: Message) -> None:
        try:
            self.link.tell("returned", getattr(self, call[0])(*call[1:]))
        except Misuse as misuse:
            self.link.tell("misused", str(misuse), self._has_senders())
        except BaseException as raised:
            self.link.tell("raised", pack_exception(raised), self._has_senders())
        self._requests = []  # Only now, so that the engine hears of their senders' ends later.
        if self.link.inherited:  # The model forked, and this copy has come back from its code.
            os._exit(0)

    def import_model(self, file: str, version: int) -> bool:
        """Says whether the model completes its config."""
        self._class = getattr(_import(Path(file), version), "TritonPythonModel", None)
        if not hasattr(self._class, "execute"):
            raise Misuse(
                f"{file} must define a class TritonPythonModel with execute(self, requests)."
            )
        return hasattr(self._class, "auto_complete_config")

    def auto_complete(self, config: str) -> str:
        completed = self._class.auto_complete_config(AutoCompleteConfig(config))
        if not isinstance(completed, AutoCompleteConfig):
            raise Misuse("The model's auto_complete_config must return its argument.")
        return json.dumps(completed.as_dict())

    def initialize(self, arguments: dict[str, str], rules: tuple[bool, bool, int]) -> bool:
        """Says whether the model has a readiness check."""
        self._name, self._rules = arguments["model_instance_name"], AnswerRules(*rules)
        self._model = self._class()
        if hasattr(self._model, "initialize"):
            self._model.initialize(arguments)
        return hasattr(self._model, "is_ready")

    def execute(self, first_key: int, packed: list[WireRequest]) -> Returned:
        if not packed:
            return []
        rules = self._rules
        requests = [ReceivedRequest(key, each, rules) for key, each in enumerate(packed, first_key)]
        self._requests = requests
        returned = self._model.execute(list(requests))
        if inspect.iscoroutine(returned):
            running, returned = self._start(returned), None
            if rules.decoupled:  # It goes on beside the next batches.
                running.add_done_callback(partial(self._ended, first_key, requests))
            else:
                returned, raised = running.result()
                if raised is not None:
                    raise raised
        if returned is None:
            returned = [None] * len(requests)
        if rules.decoupled and returned != [None] * len(requests):
            raise Misuse(
                f"Python model {self._name!r} is using the decoupled mode and the execute "
                "function must return None. Answer with each request's response sender."
            )
        if not (listed := isinstance(returned, list | tuple)) or len(returned) != len(requests):
            what = f"list of {len(returned)}" if listed else type(returned).__name__
            raise Misuse(
                f"The model returned a {what}. Return a list with an InferenceResponse for each "
                f"of the {len(requests)} requests."
            )
        return [(_answer(*pair), pair[0].rescheduled) for pair in zip(requests, returned)]

    def finalize(self) -> None:
        try:
            if hasattr(self._model, "finalize"):
                self._model.finalize()
        finally:
            if self._loop_thread is not None:
                self._loop_thread.stop()

    def _has_senders(self) -> bool:
        return any(request.sender for request in self._requests)

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[tuple[Any, BaseException | None]]:
        """On a loop that runs between batches too, for the tasks that a model starts."""
        with self._loop_lock:
            if (runs := self._loop_thread) is None:
                runs = self._loop_thread = ModelLoop("greenroom model loop")
                if runs.thread.ident and not self._rules.decoupled:
                    process.blocking_threads.add(runs.thread.ident)
        return asyncio.run_coroutine_threadsafe(_outcome(work), runs.loop)

    def _ended(self, first_key: int, requests: list[ReceivedRequest], running: Future[Any]) -> None:
        if not running.cancelled() and (raised := running.result()[1]) is not None:
            self.link.tell("raised_later", first_key, len(requests), pack_exception(raised))
            raised.__traceback__ = None  # Its frames hold the requests.

    def _start_readiness_check(self) -> None:
        threading.Thread(target=self._check_readiness, daemon=True).start()

    def _check_readiness(self) -> None:
        try:
            if inspect.iscoroutine(ready := self._model.is_ready()):
                ready, raised = self._start(ready).result()
                if raised is not None:
                    raise raised
            problem = None if ready is True else f"its is_ready returned {ready!r:.80}"
        except BaseException as error:
            problem = f"its is_ready raised {type(error).__name__}"
        self.link.tell("readiness", problem)


def serve(calls: socket.socket, connection: socket.socket, forks: socket.socket) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or a crash would lose what was printed.
    stub = Stub(connection)
    process.connect(stub.link, forks)
    process.blocking_threads.add(threading.get_ident())
    asyncio.set_event_loop(asyncio.new_event_loop())
    read_messages(calls, stub.answer)


async def _outcome(work: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    """Its result or what it raised, since a task cannot carry SystemExit and the like."""
    try:
        return await work, None
    except BaseException as raised:
        return None, raised


def _answer(request: ReceivedRequest, entry: object) -> WireResponse | str | None:
    if entry is None:
        request.get_response_sender()  # The engine is told if it is dropped unused.
        return None
    if request.rescheduled:  # In Triton's words, to the letter.
        return "Expected a None object in the execute function return list for reschduled request."
    if not isinstance(entry, InferenceResponse):
        return (
            f"The model returned a {type(entry).__name__} for a request; answer with an "
            "InferenceResponse."
        )
    if request.sender is not None:
        try:
            request.sender.count(True, final=True)
        except TritonModelException as refusal:
            return str(refusal)
    return entry.packed()


def _import(file: Path, version: int) -> object:
    """As Triton does: as a module of a package that is named for the version."""
    process.model_dir = str(file.parent)
    # The service's own folders may well hold a model.py or a utils.py, so they go last.
    own = [entry for entry in sys.path if entry in (sys.path[1], "", ".", os.getcwd())]
    others = [entry for entry in sys.path if entry not in own]
    sys.path[:] = *others, str(file.parent), str(file.parent.parent), *own
    # A .pyc would litter the repository, and can miss an edit within the same second.
    sys.dont_write_bytecode = True
    package = ModuleSpec(str(version), None, is_package=True)
    package.submodule_search_locations = [str(file.parent)]
    sys.modules[package.name] = module_from_spec(package)
    spec = spec_from_file_location(f"{version}.{file.stem.replace('.', '_')}", file)
    if spec is None or spec.loader is None:
        raise Misuse(f"{file} cannot be imported, since its name does not end in .py.")
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
