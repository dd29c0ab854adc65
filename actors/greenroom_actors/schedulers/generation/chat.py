"""A prompt that is a conversation: its messages, its tools, and the calls that a reply may make."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from greenroom_actors.core.errors import InvalidRequest

T = TypeVar("T")

MAX_MESSAGES = 4096
MAX_TOOLS = 256
TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,128}"

_MESSAGE_BYTES = 64  # About what a template spends on one.


class Function(Struct, frozen=True):
    name: str
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Struct, frozen=True, kw_only=True):
    """The calls that a reply may make."""

    functions: list[Function]
    required: bool = False
    parallel: bool = True
    restricted: bool = False  # The model is shown more tools than these.

    @property
    def strict(self) -> bool:
        return any(function.strict for function in self.functions)

    @property
    def constrained(self) -> bool:
        """Whether it takes a grammar to hold the model to this."""
        return self.required or self.restricted or not self.parallel or self.strict

    def allows(self, name: str, calls_so_far: int) -> bool:
        return (self.parallel or not calls_so_far) and any(f.name == name for f in self.functions)


class ChatRequest(Struct, frozen=True):
    """Everything that the chat template is given."""

    messages: Sequence[Mapping[str, Any]]
    nbytes: int = 0  # About how much it holds.
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: ToolChoice | None = None
    template_kwargs: Mapping[str, Any] = {}


class _Tool(Struct):
    type: Literal["function"]
    function: Function


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], Meta(min_length=1, max_length=MAX_TOOLS)]


class _OneFunction(Struct, tag="function"):
    function: Function


class _SomeFunctions(Struct, tag="allowed_tools"):
    allowed_tools: _AllowedTools


def read_chat(
    prompt: Any,
    tools: Any = None,
    tool_choice: Any = "auto",
    parallel_tool_calls: Any = True,
    template_kwargs: Any = None,
) -> Any:
    """A list of messages as a `ChatRequest`. Any other prompt stays as it is."""
    if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
        if tools or template_kwargs or tool_choice not in ("auto", "none", None):
            raise InvalidRequest(
                "tools, tool_choice and chat_template_kwargs need a prompt of chat messages."
            )
        return prompt
    if len(prompt) > MAX_MESSAGES:
        raise InvalidRequest(
            f"The chat has {len(prompt)} messages, and the limit is {MAX_MESSAGES}. Send fewer."
        )
    if not all(isinstance(message, Mapping) and "role" in message for message in prompt):
        raise InvalidRequest('Each chat message is a dict like {"role": ..., "content": ...}.')
    choice = _read_choice(tools or (), tool_choice or "auto", parallel_tool_calls)
    shown = () if choice is None else tools
    kwargs = _read("chat_template_kwargs", template_kwargs or {}, dict[str, Any])
    values = [*(value for message in prompt for value in message.values()), *shown]
    nbytes = sum(len(str(value)) for value in [*values, *kwargs.values()])
    return ChatRequest(prompt, nbytes + _MESSAGE_BYTES * len(prompt), shown, choice, kwargs)


def _read_choice(tools: Any, given: Any, parallel: Any) -> ToolChoice | None:
    parallel = _read("parallel_tool_calls", parallel, bool)
    functions = _read_functions(tools)
    forms: Any = Literal["auto", "none", "required"] | _OneFunction | _SomeFunctions
    match choice := _read("tool_choice", given, forms):
        case _OneFunction(function):
            names, required, parallel = [function.name], True, False
        case _SomeFunctions(allowed):
            names, required = [t.function.name for t in allowed.tools], allowed.mode == "required"
        case _:
            if choice == "none" or (choice == "auto" and not functions):
                return None
            names, required = list(functions), choice == "required"
    if not functions:
        raise InvalidRequest("tool_choice asks for a call, and there are no tools.")
    if missing := [name for name in names if name not in functions]:
        raise InvalidRequest(f"tool_choice names {missing[0]!r:.200}, which is not among tools.")
    chosen = [functions[name] for name in dict.fromkeys(names)]
    return ToolChoice(
        functions=chosen,
        required=required,
        parallel=parallel,
        restricted=len(chosen) < len(functions),
    )


def _read_functions(tools: Any) -> dict[str, Function]:
    if isinstance(tools, Sequence) and len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"There are {len(tools)} tools, and the limit is {MAX_TOOLS}.")
    functions: dict[str, Function] = {}
    for tool in _read("tools", tools, list[_Tool]):
        if not re.fullmatch(TOOL_NAME, name := tool.function.name):
            raise InvalidRequest(
                f"A tool's name has 1 to 128 letters, digits and _.:/-, unlike {name!r:.200}."
            )
        if functions.setdefault(name, tool.function) is not tool.function:
            raise InvalidRequest(f"Two tools are named {name!r}. Rename one.")
    return functions


def _read(what: str, value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        shape = ' A function is {"type": "function", "function": {"name": ...}}.'
        hint = shape if what in ("tools", "tool_choice") else ""
        raise InvalidRequest(f"{what} has a mistake: {error}.{hint}") from None
