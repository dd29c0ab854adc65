"""Splits a chat's reply into reasoning, text and tool calls, as it comes.

However the reply is cut into deltas, they join to the same parts. A call is held back until it is
whole, so that a malformed one can come back as text. Only a call that a grammar keeps well formed
is passed on as it is written.
"""

import json
import re
import secrets
import string
from collections.abc import Collection
from enum import Enum, auto

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from greenroom_actors.schedulers.generation.chat import TOOL_NAME, ToolChoice
from greenroom_actors.schedulers.generation.output.results import Completion, ToolCall

CALL_ID_LENGTH = 9  # Mistral's templates take no other, and only letters and digits.
BARE_CALL = r'\{\s*"(name|type)"'

_MAYBE_BARE_CALL = re.compile(r'\s*+(\{\s*+("\w{0,4})?)?')
_STRUCTURE = re.compile(r'\\.|["{}\[\]<]', re.DOTALL)
_LONGEST_HEAD = 256


class ToolFormat(Struct, frozen=True, kw_only=True):
    """How a family of models writes its calls. A call is JSON, with a name and arguments."""

    start: str = ""
    end: str = ""
    listed: bool = False  # One `start` is followed by a JSON list of calls.
    bare: bool = False  # A reply that begins with a call needs no `start`.
    arguments_key: str = "arguments"
    name_end: str = ""  # The name stands before this marker, and the JSON is the arguments alone.


class ReasoningFormat(Struct, frozen=True):
    start: str
    end: str


class ReplyFormat(Struct, frozen=True, kw_only=True):
    """What one reply may hold besides text."""

    reasoning: ReasoningFormat | None = None
    in_reasoning: bool = False  # The prompt has begun it.
    tools: ToolFormat | None = None
    tool_choice: ToolChoice | None = None


class _Place(Enum):
    OPENING = auto()
    REASONING = auto()
    ANSWER = auto()  # At its start, where a bare call may be.
    TEXT = auto()
    CALL = auto()
    AFTER_CALL = auto()
    BETWEEN_CALLS = auto()  # White space is dropped here, unless text follows it.


class _WrittenCall(Struct):
    name: str
    arguments: Raw = Raw()
    parameters: Raw = Raw()


class _JsonScanner:
    """Finds the end of the JSON object at `start`, reading each character once."""

    def __init__(self, start: int) -> None:
        self.start = self._position = start
        self._depth = 0
        self._in_string = False

    def find_end(self, text: str) -> int | None:
        for found in _STRUCTURE.finditer(text, self._position):
            mark, self._position = found[0], found.end()
            if mark == '"':
                self._in_string = not self._in_string
            elif self._in_string or len(mark) > 1:
                continue
            elif mark == "<":  # A marker has come too soon.
                return found.start()
            else:
                self._depth += 1 if mark in "{[" else -1
                if not self._depth:
                    return found.end()
        self._position = max(self._position, len(text) - 1)  # The last may be half an escape.
        return None


class ReplyParser:
    def __init__(self, reply: ReplyFormat, markers: Collection[int] = ()) -> None:
        self.markers = markers
        self._reply = reply
        self._tools = reply.tools or ToolFormat()
        self._place = _Place.REASONING if reply.in_reasoning else _Place.OPENING
        self._trims = reply.in_reasoning  # White space next to the reasoning's markers is dropped.
        self._unread = ""
        self._last = False
        self._num_calls = 0
        self._scanner: _JsonScanner | None = None
        self._name = ""  # Of the call that is being read, if it stands before the JSON.
        self._begun: ToolCall | None = None  # As much of that call as has been passed on.
        self._text = self._reasoning = ""  # These two and the next are the delta's.
        self._calls: list[ToolCall] = []

    def parse(self, delta: Completion) -> Completion:
        self._unread += delta.text
        self._last = delta.finish_reason is not None
        self._text, self._reasoning, self._calls = "", "", []
        while self._read():
            pass
        return with_parts(delta, self._text, self._reasoning, self._calls, self._num_calls)

    def _read(self) -> bool:
        """Go on from the current place. Says whether there may be more to do."""
        if self._trims:
            self._unread = self._unread.lstrip()
            self._trims = not self._unread
        match self._place:
            case _Place.OPENING:
                return self._read_opening()
            case _Place.REASONING:
                return self._read_reasoning()
            case _Place.ANSWER:
                return self._read_answer()
            case _Place.TEXT:
                return self._read_text()
            case _Place.CALL:
                return self._read_call()
            case _Place.AFTER_CALL:
                return self._read_after_call()
            case _Place.BETWEEN_CALLS:
                return bool(self._unread.strip()) and self._enter(_Place.TEXT)

    def _read_opening(self) -> bool:
        if (reasoning := self._reply.reasoning) is not None:
            if self._skip(reasoning.start):
                self._trims = True
                return self._enter(_Place.REASONING)
            if not self._last and reasoning.start.startswith(self._unread.lstrip()):
                return False
        return self._enter(_Place.ANSWER)

    def _read_reasoning(self) -> bool:
        assert self._reply.reasoning is not None
        self._reasoning += self._take_before(end := self._reply.reasoning.end)
        if not self._skip(end):
            return False
        self._trims = True
        return self._enter(_Place.ANSWER)

    def _read_answer(self) -> bool:
        if self._tools.bare and re.match(BARE_CALL, self._unread.lstrip()):
            return self._enter(_Place.CALL)
        may_be_call = not self._unread or (
            self._tools.bare and _MAYBE_BARE_CALL.fullmatch(self._unread)
        )
        return (self._last or not may_be_call) and self._enter(_Place.TEXT)

    def _read_text(self) -> bool:
        start = self._tools.start
        self._text += self._take_before(start) if start else self._take(len(self._unread))
        return bool(start) and start in self._unread and self._enter(_Place.CALL)

    def _read_call(self) -> bool:
        if self._scanner is None:
            if (head := re.match(self._head_pattern(), self._unread)) is None:
                return self._read_bad_head()
            self._scanner, self._name = _JsonScanner(head.end()), head["name"]
        start, end = self._scanner.start, self._scanner.find_end(self._unread)
        if end is None and not self._last:
            self._pass_on(self._unread[start:])
            return False
        written = self._take(len(self._unread) if end is None else end)
        if (call := self._whole_call(written[start:])) is not None:
            self._add(*call)
            self._num_calls += 1
        elif self._begun is not None:  # It was cut off, and what has been sent cannot be recalled.
            self._pass_on(written[start:])
        else:
            self._text += written
        self._scanner = self._begun = None
        return self._enter(_Place.TEXT if call is None else _Place.AFTER_CALL)

    def _head_pattern(self) -> str:
        """What stands before a call's JSON."""
        start, name_end = re.escape(self._tools.start), re.escape(self._tools.name_end)
        if name_end:
            return rf"\s*+{start}\s*+(?P<name>{TOOL_NAME})(\[CALL_ID\]\w+)?{name_end}\s*+(?=\{{)"
        return rf"\s*+({start})?\s*+[\[,;]?\s*+(?P<name>)(?=\{{)"

    def _read_bad_head(self) -> bool:
        head = self._unread.lstrip()
        if not (self._last or "{" in head or len(head) > _LONGEST_HEAD):
            return False
        self._text += self._take(len(self._unread) - len(head) + 1)
        return self._enter(_Place.TEXT)

    def _read_after_call(self) -> bool:
        tools, rest = self._tools, self._unread.lstrip()
        end = "]" if tools.listed else tools.end
        if (tools.listed or tools.bare) and rest.startswith((",", ";")):
            return self._enter(_Place.CALL)
        if (end and self._skip(end)) or not end.startswith(rest):
            return self._enter(_Place.BETWEEN_CALLS)
        return False

    def _whole_call(self, written: str) -> tuple[str, str] | None:
        """Its name and arguments, if it is well formed and the request allows it."""
        name, arguments = self._name, written
        try:
            if not name:
                call = msgspec.json.decode(written, type=_WrittenCall)
                name, arguments = call.name, bytes(call.arguments or call.parameters).decode()
                if not arguments and not self._tools.bare:  # A bare name may be a plain answer.
                    arguments = "{}"
            if isinstance(value := msgspec.json.decode(arguments), str):  # It was encoded twice.
                value = msgspec.json.decode(arguments := value)
        except (msgspec.DecodeError, RecursionError):
            return None
        return (name, arguments) if isinstance(value, dict) and self._allows(name) else None

    def _pass_on(self, written: str) -> None:
        """Give what there is of an unfinished call, if a grammar wrote it."""
        choice, name = self._reply.tool_choice, self._name
        if choice is None or not choice.constrained:
            return
        if not name:
            key = json.dumps(self._tools.arguments_key)
            if (head := re.match(rf'\{{"name": "({TOOL_NAME})", {key}: ', written)) is None:
                return
            name, written = head[1], written[head.end() :]
        if self._allows(name):
            self._add(name, written)

    def _add(self, name: str, arguments: str) -> None:
        begun = self._begun or ToolCall(index=self._num_calls, id=new_call_id(), name=name)
        if (new := arguments[len(begun.arguments) :]) or self._begun is None:
            self._calls.append(replace(begun, arguments=new))
        self._begun = replace(begun, arguments=arguments)

    def _allows(self, name: str) -> bool:
        choice = self._reply.tool_choice
        return choice is not None and choice.allows(name, self._num_calls)

    def _enter(self, place: _Place) -> bool:
        self._place = place
        return True

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken

    def _take_before(self, marker: str) -> str:
        """All that cannot be the marker, or the white space before it."""
        text = self._unread
        if (stop := text.find(marker)) < 0:
            if self._last:
                return self._take(len(text))
            places = range(max(len(text) - len(marker) + 1, 0), len(text))
            stop = next((at for at in places if marker.startswith(text[at:])), len(text))
        return self._take(len(text[:stop].rstrip()))

    def _skip(self, marker: str) -> bool:
        if found := (rest := self._unread.lstrip()).startswith(marker):
            self._unread = rest[len(marker) :]
        return found


def with_parts(
    delta: Completion, text: str, reasoning: str, calls: list[ToolCall], calls_so_far: int
) -> Completion:
    called = calls_so_far and delta.finish_reason == "stop"
    return replace(
        delta,
        text=text,
        reasoning=reasoning or None,
        tool_calls=tuple(calls),
        finish_reason="tool_calls" if called else delta.finish_reason,
    )


def new_call_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(CALL_ID_LENGTH))
