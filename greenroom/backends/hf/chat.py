"""A checkpoint's chat template, and the formats in which its model reasons and calls tools.

A format is recognised by what the template writes for a made-up call, so a fine-tuned model needs
no list to be on. Any other is read by transformers' parser, if there is a response template for it.
"""

import hashlib
import inspect
import json
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.chat import ChatRequest, ToolChoice
from greenroom_actors.schedulers.generation.output.parser import (
    CALL_ID_LENGTH,
    ReasoningFormat,
    ReplyFormat,
    ReplyParser,
    ToolFormat,
    new_call_id,
    with_parts,
)
from greenroom_actors.schedulers.generation.output.results import Completion, OutputParser, ToolCall
from greenroom_actors.schedulers.generation.sampling import Sampling

# Each with what shows it in a rendered chat. The first that matches counts.
_TOOL_FORMATS = {
    r"\[TOOL_CALLS\].*\[ARGS\]": ToolFormat(start="[TOOL_CALLS]", name_end="[ARGS]"),
    r"\[TOOL_CALLS\]": ToolFormat(start="[TOOL_CALLS]", listed=True),  # Mistral, before the above.
    r'<tool_call>\s*\{\s*"': ToolFormat(start="<tool_call>", end="</tool_call>"),  # Hermes, Qwen.
    r"<\|tool_call\|> followed by": ToolFormat(start="<|tool_call|>", listed=True),  # Granite 3.
    r'\{"name": "probe_tool", "parameters": \{"probe_key"': ToolFormat(  # Llama 3.
        start="<|python_tag|>", bare=True, arguments_key="parameters"
    ),
}
_PLAIN_JSON = ToolFormat(bare=True)  # For a call that is forced on a model with no format here.
_REASONING_FORMATS = ReasoningFormat("<think>", "</think>"), ReasoningFormat("[THINK]", "[/THINK]")
_REASONING_FIELDS = "reasoning", "reasoning_content", "thinking"
_CALL_SHAPE = {"function": {"name": "{name}", "arguments": "{content}"}}
_HARMONY = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "reasoning": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {
            "open": ["<|channel|>final<|message|>", "<|channel|>commentary<|message|>"],
            "close": "<|end|>",
        },
        "tool_calls": {
            "open_pattern": r"to=functions\.(?P<name>[^\s<]++).*?<\|message\|>",
            "close": "<|call|>",
            "content": "json",
            "repeats": True,
            "transform": _CALL_SHAPE,
        },
    },
}
_QWEN_XML = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning": {"open": "<think>", "close": "</think>"},
        "content": {},
        "tool_calls": {
            "open_pattern": r"<tool_call>\s*+<function=(?P<name>[^\s>]++)>",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^\n>]++)>\n?(?P<value>.*?)\n?</parameter>"
            },
            "repeats": True,
            "transform": _CALL_SHAPE,
        },
    },
}
# For tokenizers that bring no response template, by what shows in the chat template's source.
_RESPONSE_TEMPLATES = {"<|channel|>final<|message|>": _HARMONY, "<parameter=": _QWEN_XML}
# The arguments of `apply_chat_template` that a request may set. The others are not the template's.
_OPEN_ARGUMENTS = {"documents", "add_generation_prompt", "continue_final_message"}
_PROMPT_END_TOKENS = 16

_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_PROBE_FUNCTION = {"name": "probe_tool", "description": "A tool.", "parameters": _PROBE_PARAMETERS}
_PROBE_CALL = {"name": "probe_tool", "arguments": {"probe_key": "probe_value"}}
_PROBE_CHAT: list[dict[str, Any]] = [
    {"role": "user", "content": "Hello."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "probe0000", "type": "function", "function": _PROBE_CALL}],
    },
    {"role": "tool", "tool_call_id": "probe0000", "name": "probe_tool", "content": "probe_result"},
]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self._own_arguments = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        # This is done while encoding, with settings that other threads must not see.
        sanitizes = getattr(tokenizer, "sanitize_control_tokens", False)
        self._sanitizer, self._sanitizing = sanitizes and deepcopy(tokenizer), threading.Lock()
        source, with_call = str(tokenizer.chat_template), self._probe(_PROBE_CHAT[:2])
        with_tools = self._probe(_PROBE_CHAT[:1])
        self._takes_tools = "probe_tool" in with_tools
        self._writes_results = "probe_result" in self._probe(_PROBE_CHAT)
        self._writes_calls = "probe_value" in with_call
        shown = with_tools + with_call
        self._tools = next((f for sign, f in _TOOL_FORMATS.items() if re.search(sign, shown)), None)
        self._reasoning = next(
            (f for f in _REASONING_FORMATS if f.start in source or f.end in source), None
        )
        self._response_template: Any = getattr(tokenizer, "response_template", None) or next(
            (known for sign, known in _RESPONSE_TEMPLATES.items() if sign in source), None
        )
        self._takes_effort = "reasoning_effort" in source
        self._can_reason = self._takes_effort or self._reasoning or "enable_thinking" in source

    def render(self, chat: ChatRequest) -> str | list[int]:
        """The prompt: as text, or as tokens if the checkpoint guards its control tokens."""
        if not self._tokenizer.chat_template:
            raise InvalidRequest("The model has no chat template. Give the prompt as text.")
        options = self._options(chat.template_kwargs) | {"tools": list(chat.tools) or None}
        try:
            messages = list(map(self._message, chat.messages))
            if not self._sanitizer:
                return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
            with self._sanitizing:
                return list(self._sanitizer.apply_chat_template(messages, **options)["input_ids"])
        except InvalidRequest:
            raise
        except Exception as error:  # A template may raise anything.
            raise InvalidRequest(f"The chat template refused the messages: {error}") from None

    def reply_format(self, prompt: list[int], choice: ToolChoice | None) -> ReplyFormat:
        reasoning, tools = self._reasoning, None
        if choice is not None:
            tools = self._tools if self._tools and self._takes_tools else _PLAIN_JSON
            if tools is _PLAIN_JSON and not choice.required:
                raise self._refusal()
        end = self._tokenizer.backend_tokenizer.decode(prompt[-_PROMPT_END_TOKENS:], False)
        if reasoning is not None and end.rstrip().endswith(reasoning.end):  # It is turned off.
            reasoning = None
        begun = reasoning is not None and end.rstrip().endswith(reasoning.start)
        return ReplyFormat(reasoning=reasoning, in_reasoning=begun, tools=tools, tool_choice=choice)

    def output_parser(
        self,
        prompt: list[int],
        sampling: Sampling,
        choice: ToolChoice | None,
        special_tokens: Collection[int],
    ) -> OutputParser | None:
        free = not (sampling.constrained or (choice and choice.constrained))
        template = None if self._tools or not free else self._response_template
        if template and (choice or template is not _QWEN_XML):
            if choice is not None and not self._takes_tools:
                raise self._refusal()
            functions = choice.functions if choice else ()
            parser = self._tokenizer.get_response_parser(
                template,
                prefix=self._tokenizer.backend_tokenizer.decode(prompt, False),
                tools=[{"name": f.name, "parameters": f.parameters} for f in functions],
            )
            in_json = template["fields"].get("tool_calls", {}).get("content") == "json"
            return TemplateParser(parser, choice, special_tokens, in_json)
        reply = self.reply_format(prompt, choice)
        markers = [reply.reasoning.start, reply.reasoning.end] if reply.reasoning else []
        if (tools := reply.tools) is not None:
            markers += tools.start, tools.end, tools.name_end, "[CALL_ID]"
        ids = {self._added.get(marker, -1) for marker in markers}.intersection(special_tokens)
        return ReplyParser(reply, ids) if markers else None

    def _refusal(self) -> InvalidRequest:
        cause = "The model's chat template takes no tools, so it cannot choose to call one."
        if self._takes_tools and self._response_template:
            cause = (
                "This model's own calls cannot be held to strict, allowed_tools, "
                "parallel_tool_calls=false or a schema for the reply."
            )
        elif self._takes_tools:
            cause = (
                "The model writes tool calls in a format that greenroom does not know, and its "
                "tokenizer has no response_template."
            )
        return InvalidRequest(
            f'{cause} A call can still be forced: set tool_choice to "required", or name a tool.'
        )

    def _probe(self, messages: Sequence[Mapping[str, Any]]) -> str:
        tools = [{"type": "function", "function": _PROBE_FUNCTION}]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tools, tokenize=False))
        except Exception:  # A template may raise anything, and there may be none.
            return ""

    def _options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if refused := sorted((given.keys() & self._own_arguments) - _OPEN_ARGUMENTS):
            raise InvalidRequest(f"chat_template_kwargs cannot set {refused[0]}. Leave it out.")
        options = {"add_generation_prompt": not given.get("continue_final_message")}
        if (effort := given.get("reasoning_effort")) is not None:
            if effort != "none" and not self._can_reason:
                raise InvalidRequest("The model does not reason, so leave out reasoning_effort.")
            options["enable_thinking"] = effort != "none"
        return options | dict(given)

    def _message(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """From the shape that OpenAI's clients keep to the one that templates read."""
        message = dict(given)
        if message.get("content") is None and message["role"] == "assistant":
            message["content"] = ""
        if message["role"] == "tool" and not self._writes_results:  # It would be lost, or refused.
            message["role"] = "user"
        if reasoning := message.get("reasoning"):
            message.setdefault("reasoning_content", reasoning)
            if not message["content"]:  # gpt-oss's template refuses both beside a call.
                message.setdefault("thinking", reasoning)
        if "tool_call_id" in message:
            message["tool_call_id"] = self._call_id(message["tool_call_id"])
        if calls := list(map(self._call, message.pop("tool_calls", None) or ())):
            message["tool_calls"] = calls
            if not self._writes_calls:  # The model would not know what it had called.
                written = _written(calls, self._tools or _PLAIN_JSON)
                message["content"] = f"{message['content']}\n{written}".lstrip()
        return message

    def _call(self, call: Any) -> dict[str, Any]:
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or "name" not in function:
            raise InvalidRequest(
                'Each of a message\'s tool_calls is a dict like {"id": ..., "function": {"name": '
                '..., "arguments": ...}}.'
            )
        if isinstance(arguments := function.get("arguments") or {}, str):
            with suppress(ValueError):  # A call that was cut off stays as it was written.
                arguments = json.loads(arguments)
        call = {"type": "function", **call, "function": {**function, "arguments": arguments}}
        return {**call, "id": self._call_id(call["id"])} if "id" in call else dict(call)

    def _call_id(self, given: str) -> str:
        """Mistral's templates refuse the ids that other servers and frameworks make."""
        is_mistral = self._tools is not None and self._tools.start == "[TOOL_CALLS]"
        if not is_mistral or (len(given) == CALL_ID_LENGTH and given.isalnum()):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:CALL_ID_LENGTH]


def _written(calls: list[dict[str, Any]], tools: ToolFormat) -> str:
    functions = [call["function"] for call in calls]
    plain = [{"name": f["name"], tools.arguments_key: f["arguments"]} for f in functions]
    if tools.listed:
        return tools.start + json.dumps(plain, ensure_ascii=False)
    lines = [(tools.start, json.dumps(call, ensure_ascii=False), tools.end) for call in plain]
    return "\n".join(line for call in lines for line in call if line)


class TemplateParser:
    """Reads a reply with transformers' `ResponseParser`. It gives each call whole.

    A call `in_json` shows by itself whether it is whole, and its closing marker may be an end id.
    """

    def __init__(
        self, parser: Any, choice: ToolChoice | None, markers: Collection[int], in_json: bool
    ) -> None:
        self.markers = markers
        self._in_json = in_json
        self._space: str | None = None  # Held until text follows it. None before any text.
        self._parser = parser  # None once it has failed. The rest is then text.
        self._choice = choice
        self._unshown = ""  # What has been read since anything came of it.
        self._shown = self._in_call = False
        self._num_calls = 0
        self._text = self._reasoning = ""  # These two and the next are the delta's.
        self._calls: list[ToolCall] = []

    def parse(self, delta: Completion) -> Completion:
        self._text, self._reasoning, self._calls = "", "", []
        # In pieces, so that a malformed call takes nothing before it with it.
        for piece in re.split(r"(?=[<\[])", delta.text):
            self._unshown += piece
            self._read(piece)
        if delta.finish_reason and self._in_call and not self._in_json:
            self._parser = None
        if delta.finish_reason:
            self._read(None)
        if self._parser is None or (delta.finish_reason and not self._shown):
            self._text, self._unshown = self._text + self._unshown, ""
        return with_parts(delta, self._text, self._reasoning, self._calls, self._num_calls)

    def _read(self, piece: str | None) -> None:
        """None is the end."""
        if self._parser is None:
            return
        try:
            for event in self._parser.finalize()[1] if piece is None else self._parser.feed(piece):
                self._take(event)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._parser = None

    def _take(self, event: dict[str, Any]) -> None:
        field, kind = event["field"], event["type"]
        if field == "tool_calls":
            self._in_call = kind != "region_close"
            if self._in_call:
                return
            for call in value if isinstance(value := event["value"], list) else [value]:
                self._add_call(call["function"]["name"], call["function"]["arguments"])
        elif kind == "region_chunk" and field in _REASONING_FIELDS:
            self._reasoning += event["text"]
        elif kind == "region_chunk":
            text = event["text"].lstrip() if self._space is None else self._space + event["text"]
            self._text += (kept := text.rstrip())
            self._space = text[len(kept) :] if text else self._space
        else:
            return
        self._unshown, self._shown = "", True

    def _add_call(self, name: str, arguments: object) -> None:
        allowed = self._choice is not None and self._choice.allows(name, self._num_calls)
        if not (allowed and isinstance(arguments, dict)):
            raise ValueError(f"The request does not allow this call of {name}.")
        if not self._in_json and self._unshown.count("<parameter=") > len(arguments):
            raise ValueError(f"An argument of {name} is not closed.")
        written = json.dumps(arguments, ensure_ascii=False)
        call = ToolCall(index=self._num_calls, id=new_call_id(), name=name, arguments=written)
        self._calls.append(call)
        self._num_calls += 1
