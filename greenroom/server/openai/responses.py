"""`/v1/responses`, with no stored state. A request is read as the chat that it stands for.

A response is a list of items: reasoning, a message, and function calls. A stream opens each in
turn, adds to it and closes it, and a whole reply is what the same events leave behind.
"""

import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, to_builtins
from msgspec.json import encode

from greenroom.server.http.json_text import read_fields
from greenroom.server.http.responses import NamedEvent
from greenroom.server.openai.replies import Json, ReplyWriter
from greenroom.server.openai.requests import (
    IGNORED_FIELDS,
    ChatBody,
    ChatMessage,
    ContentPart,
    JsonSchema,
    ResponseFormat,
    SamplingBody,
    StrictBody,
    joined_text,
)
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.output.results import Completion, ToolCall
from greenroom_actors.schedulers.generation.sampling import MAX_TOP_LOGPROBS

NO_STATE = "This server stores nothing. Send the whole conversation as input."

_STATEFUL_FIELDS = "previous_response_id", "conversation", "prompt", "background"
_LOGPROBS = "message.output_text.logprobs"
_FUNCTION_FIELDS = "name", "description", "parameters", "strict"
# For each kind of item: the start of its id, and the name that its events share.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class InputItem(Struct):
    """Not strict: clients send back an item as they got it."""

    type: str | None = None
    role: str | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None


class TextFormat(StrictBody):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextOptions(StrictBody):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(StrictBody):
    effort: str | None = None
    summary: str | None = None  # There is none. The reasoning itself is given.


class ResponseBody(SamplingBody, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] = []
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    metadata: dict[str, Any] | None = None
    truncation: Literal["disabled"] = "disabled"
    chat_template_kwargs: dict[str, Any] = {}

    def as_chat(self) -> ChatBody:
        return ChatBody(
            **{name: getattr(self, name) for name in SamplingBody.__struct_fields__},
            messages=self._messages(),
            max_completion_tokens=self.max_output_tokens,
            response_format=self._format(),
            tools=list(map(_chat_tool, self.tools)),
            tool_choice=_chat_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            chat_template_kwargs=self.chat_template_kwargs,
            logprobs=_LOGPROBS in self.include or self.top_logprobs > 0,
            top_logprobs=self.top_logprobs,
        )

    def _format(self) -> ResponseFormat | None:
        if self.text is None or (wanted := self.text.format) is None:
            return None
        if (wanted.type == "json_schema") is (wanted.schema is None):
            raise InvalidRequest(
                'text.format needs "type": "json_schema" and "schema", or neither.'
            )
        schema = None if wanted.schema is None else JsonSchema(schema=wanted.schema)
        return ResponseFormat(type=wanted.type, json_schema=schema)

    def _messages(self) -> list[ChatMessage]:
        messages = [ChatMessage("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, ChatMessage("user", self.input)]
        for item in self.input:
            _add_item(messages, item)
        if not messages:
            raise InvalidRequest("input has no message.")
        return messages


def read_response_body(document: Json) -> ResponseBody:
    if needs_state := [name for name in _STATEFUL_FIELDS if document.get(name)]:
        raise InvalidRequest(f"{needs_state[0]} needs stored state. {NO_STATE}")
    return read_fields(document, ResponseBody, {*IGNORED_FIELDS, *_STATEFUL_FIELDS} - {"metadata"})


def _add_item(messages: list[ChatMessage], item: InputItem) -> None:
    """The items of one turn of the assistant are one message of a chat."""
    turn = messages[-1] if messages and messages[-1].role == "assistant" else None
    match item.type or ("message" if item.role else "item_reference"):
        case "message" if turn and not turn.content and item.role == "assistant":
            turn.content = item.content
        case "message":
            messages.append(ChatMessage(item.role or "", item.content))
        case "reasoning":
            if reasoning := joined_text(item.content or ""):
                messages.append(ChatMessage("assistant", reasoning=reasoning))
        case "function_call" if item.call_id and item.name:
            if turn is None:
                messages.append(turn := ChatMessage("assistant"))
            function = {"name": item.name, "arguments": item.arguments}
            turn.tool_calls = turn.tool_calls or []
            turn.tool_calls.append({"id": item.call_id, "type": "function", "function": function})
        case "function_call_output" if item.call_id and item.output is not None:
            messages.append(ChatMessage("tool", item.output, tool_call_id=item.call_id))
        case "item_reference":
            raise InvalidRequest(f"An item with no role is an item_reference. {NO_STATE}")
        case kind:
            raise InvalidRequest(
                f"input has an item of the type {kind!r:.80} that cannot be read. It takes "
                "message, reasoning, function_call (with call_id and name) and "
                "function_call_output (with call_id and output)."
            )


def _chat_tool(tool: Any) -> Json:
    if (kind := tool.get("type") if isinstance(tool, dict) else tool) != "function":
        raise InvalidRequest(f'Only tools of the type "function" work here, not {kind!r:.80}.')
    function = {name: tool[name] for name in _FUNCTION_FIELDS if tool.get(name) is not None}
    return {"type": "function", "function": function}


def _chat_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.get("type") != "allowed_tools" or not isinstance(choice.get("tools"), list):
        return _chat_tool(choice)
    allowed = {"mode": choice.get("mode"), "tools": list(map(_chat_tool, choice["tools"]))}
    return {"type": "allowed_tools", "allowed_tools": allowed}


class ResponseWriter(ReplyWriter):
    def __init__(self, body: ResponseBody, chat: ChatBody) -> None:
        super().__init__(chat, "resp_")
        repeated = "model", "instructions", "max_output_tokens", "metadata", "temperature", "top_p"
        repeated_tools = "tools", "tool_choice", "parallel_tool_calls"
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "text": to_builtins(body.text) or {"format": {"type": "text"}},
            **{name: getattr(body, name) for name in repeated + repeated_tools},
        }
        self._num_events = 0
        self._item: Json | None = None  # The one that is open, with its text and log-probabilities.
        self._text = ""
        self._logprobs: list[Raw] = []
        self._reasoning = ""

    def whole(self, results: Iterable[Completion]) -> bytes:
        for result in results:
            list(self.chunks(0, result))
        return encode(self._response)

    def chunks(self, index: int, delta: Completion) -> Iterator[NamedEvent]:
        if self._count(index, delta):
            yield self._event("created", response=self._response)
            yield self._event("in_progress", response=self._response)
        if delta.reasoning:
            self._reasoning += delta.reasoning
            yield from self._add("reasoning", delta.reasoning)
        silent = self._item is None and delta.finish_reason and not delta.tool_calls
        if delta.text or silent or (delta.logprobs and self._is_open("message")):
            yield from self._add("message", delta.text, logprobs=self._chat_logprobs(delta))
        for call in delta.tool_calls:
            yield from self._add("function_call", call.arguments, call)
        if delta.finish_reason:
            status = "incomplete" if delta.finish_reason == "length" else "completed"
            yield from self._close(status)
            self._response |= {"status": status, "usage": self._usage()}
            if status == "incomplete":
                self._response["incomplete_details"] = {"reason": "max_output_tokens"}

    def last_chunks(self) -> Iterator[NamedEvent]:
        yield self._event(self._response["status"], response=self._response)

    def failure(self, body: Json) -> NamedEvent:
        fields = body["error"] | {"type": "error", "sequence_number": self._num_events}
        return NamedEvent(b"error", fields | body)

    def _is_open(self, kind: str, call: ToolCall | None = None) -> bool:
        item = self._item or {}
        return item.get("type") == kind and item.get("call_id") == (call and call.id)

    def _add(
        self, kind: str, text: str, call: ToolCall | None = None, **more: list[Raw]
    ) -> Iterator[NamedEvent]:
        if not self._is_open(kind, call):
            yield from self._close("completed")
            yield from self._open(kind, call)
        self._text += text
        self._logprobs += more.get("logprobs", ())
        yield self._item_event(f"{_ITEMS[kind][1]}.delta", delta=text, **more)

    def _open(self, kind: str, call: ToolCall | None) -> Iterator[NamedEvent]:
        item: Json = {"id": f"{_ITEMS[kind][0]}_{secrets.token_hex(12)}", "type": kind}
        if call is not None:
            item |= {"call_id": call.id, "name": call.name, "arguments": ""}
        elif kind == "message":
            item |= {"content": [], "role": "assistant"}
        else:
            item |= {"content": [], "summary": []}
        self._item, self._text, self._logprobs = item | {"status": "in_progress"}, "", []
        place = len(self._response["output"])
        yield self._event("output_item.added", output_index=place, item=self._item)
        if call is None:
            yield self._item_event("content_part.added", part=self._part(kind))

    def _close(self, status: str) -> Iterator[NamedEvent]:
        if (item := self._item) is None:
            return
        done, output = f"{_ITEMS[item['type']][1]}.done", self._response["output"]
        if item["type"] == "function_call":
            item["arguments"] = self._text
            yield self._item_event(done, name=item["name"], arguments=self._text)
        else:
            item["content"] = [part := self._part(item["type"])]
            yield self._item_event(done, text=self._text, logprobs=self._logprobs)
            yield self._item_event("content_part.done", part=part)
        item["status"], self._item = status, None
        yield self._event("output_item.done", output_index=len(output), item=item)
        output.append(item)

    def _part(self, kind: str) -> Json:
        part: Json = {"type": _ITEMS[kind][1], "text": self._text}
        return part | {"annotations": [], "logprobs": self._logprobs} if kind == "message" else part

    def _item_event(self, name: str, /, **fields: object) -> NamedEvent:
        assert self._item is not None
        if self._item["type"] != "function_call":
            fields["content_index"] = 0
        place = len(self._response["output"])
        return self._event(name, item_id=self._item["id"], output_index=place, **fields)

    def _event(self, name: str, /, **fields: object) -> NamedEvent:
        """Encoded now, since the item and the response go on changing."""
        head = {"type": (name := f"response.{name}"), "sequence_number": self._num_events}
        self._num_events += 1
        return NamedEvent(name.encode(), encode(head | fields))

    def _usage(self) -> Json:
        reasoned = self._reasoning and self._tokenizer.encode(self._reasoning, special_tokens=False)
        return {
            "input_tokens": self._prompt_tokens,
            "output_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            # Writing to the cache is not counted apart, since every request does.
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {
                "reasoning_tokens": min(len(reasoned), self._completion_tokens)
            },
        }
