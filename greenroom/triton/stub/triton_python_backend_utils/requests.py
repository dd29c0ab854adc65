"""The requests that `execute` is given, and the senders that may answer them from any thread."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from .bls import InferenceRequest
from .link import process
from .values import InferenceResponse, TritonModelException, unpack_tensors
from .wire import WireRequest

COMPLETE_FINAL = 1
RELEASE_ALL, RELEASE_RESCHEDULE = 1, 2

_RESPONSE_OVERHEAD_BYTES = 512

_making_sender = threading.Lock()  # The model's own thread may ask just as `execute` returns.


class AnswerRules(NamedTuple):
    """What a model's config lets it do."""

    decoupled: bool
    iterative: bool
    window_bytes: int  # How much a sender may send before it asks whether the reader keeps up.


class ReceivedRequest(InferenceRequest):
    """One request of a batch. The engine knows it by `key`."""

    sender: InferenceResponseSender | None = None
    rescheduled = False

    def __init__(self, key: int, packed: WireRequest, rules: AnswerRules) -> None:
        self._key = key
        self._rules = rules
        self._inputs = unpack_tensors(packed[0])
        _, self._id, self._correlation_id, self._flags = packed[:4]
        self._timeout_us, self._parameters, self._outputs = packed[4:]

    def is_cancelled(self) -> bool:
        return bool(process.link.ask("is_cancelled", self._key))

    def get_response_sender(self) -> InferenceResponseSender:
        with _making_sender:
            if self.sender is None:
                self.sender = InferenceResponseSender(self._key, self._rules)
        return self.sender

    def set_release_flags(self, flags: int) -> None:
        if flags == RELEASE_RESCHEDULE and not self._rules.iterative:
            raise TritonModelException(
                "Rescheduling a request needs sequence_batching { iterative_sequence: true }."
            )
        self.rescheduled = flags == RELEASE_RESCHEDULE

    def exec(self, decoupled: bool = False) -> Any:
        raise TritonModelException("To call a model, make a new pb_utils.InferenceRequest.")

    async_exec = exec


class InferenceResponseSender:
    """Its errors are in Triton's words, since models and clients match on them."""

    def __init__(self, key: int, rules: AnswerRules) -> None:
        self._key = key
        self._rules = rules
        self._made_in = process.link
        self._lock = threading.Lock()
        self._responded = self._closed = False
        self._unchecked_bytes = 0

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if flags not in (0, COMPLETE_FINAL):
            raise TritonModelException("Unable to send response. Unsupported flag provided.")
        if not (isinstance(response, InferenceResponse) or (response is None and flags)):
            raise TritonModelException(
                f"send takes an InferenceResponse, or the final flag alone, not {response!r:.80}."
            )
        packed = response and response.packed()
        with self._lock:
            self.count(response is not None, final=bool(flags))
            if self._unchecked_bytes > self._rules.window_bytes:
                self._unchecked_bytes = 0
                process.link.ask("wait_for_reader", self._key)
            sent = process.link.tell("respond", self._key, packed, bool(flags))
            self._unchecked_bytes += sent + _RESPONSE_OVERHEAD_BYTES

    def is_cancelled(self) -> bool:
        return bool(process.link.ask("is_cancelled", self._key))

    def count(self, responds: bool, *, final: bool) -> None:
        """Note one more answer, whether it is sent or returned. Raises if there may be none."""
        problem = None
        if not self._rules.decoupled and responds and self._responded:
            problem = "Non-decoupled model cannot send more than one response."
        elif not (self._rules.decoupled or responds or self._responded):
            problem = "Non-decoupled model cannot send complete final before sending a response."
        elif self._closed:
            problem = "Response sender has been closed."
        if problem:
            raise TritonModelException(f"Unable to send response. {problem}")
        self._responded |= responds
        self._closed = final

    def __del__(self) -> None:
        if not self._closed:
            self._made_in.tell("let_go", self._key)
