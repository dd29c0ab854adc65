"""Keeps an output within a JSON schema, a pattern or a tool call's form, through llguidance."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Self

import llguidance
import llguidance.hf
import numpy as np
from numpy.typing import NDArray

from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.chat import Function, ToolChoice
from greenroom_actors.schedulers.generation.output.parser import BARE_CALL, ReplyFormat, ToolFormat
from greenroom_actors.schedulers.generation.sampling import Sampling
from greenroom_actors.schedulers.generation.spec import ModelSpec

MAX_SCHEMA_BYTES = 256 * 2**10
# llguidance follows references by recursion, and past some 3,000 levels it ends the process.
MAX_SCHEMA_LEVELS = 1500
# The time to compile an object grows with the square of its properties.
MAX_OBJECT_PROPERTIES = 1024
MAX_SCHEMA_PROPERTIES = 5000

_ANY = "/(?s:.*)/"
# Given the chance, a small model writes white space until its length runs out.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Matcher:
    """`what` names the request's fields that the grammar was made from."""

    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int, what: str) -> None:
        self._what = what
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._check()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def fork(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._vocab_size, self._what)

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = self._matcher.get_error().partition("\n")[0]
            raise InvalidRequest(f"{self._what} cannot be followed: {problem}")


class Grammars:
    """Starts grammars over one model's vocabulary."""

    def __init__(self, tokenizer: Any, spec: ModelSpec) -> None:
        self._vocab_size = spec.vocab_size
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self._vocabulary: llguidance.LLTokenizer | str
        try:
            size, end_ids = max(spec.vocab_size, len(tokenizer)), list(spec.end_ids) or None
            self._vocabulary = llguidance.hf.from_tokenizer(tokenizer, size, end_ids)
        except ValueError as error:  # The model still serves every request with no schema.
            self._vocabulary = str(error)

    def token_bytes(self, token: int) -> bytes | None:
        """None for a special token, or if the tokenizer is one that llguidance cannot read."""
        if isinstance(self._vocabulary, str) or self._vocabulary.is_special_token(token):
            return None
        return self._vocabulary.decode_bytes([token])

    def start(self, sampling: Sampling, reply: ReplyFormat) -> Matcher:
        given = [n for n in ("json_schema", "regex", "choice") if getattr(sampling, n) is not None]
        what = " or ".join(given + ["a tool's schema"] * bool(reply.tool_choice))
        if isinstance(self._vocabulary, str):
            raise InvalidRequest(
                f"{what} cannot be used with this model's tokenizer: {self._vocabulary}"
            )
        try:
            grammar = _GrammarWriter(self._special_id).write(sampling, reply)
        except InvalidRequest:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"{what} is not JSON: {error}") from None
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        started = Matcher(matcher, self._vocab_size, what)
        started.allowed()  # The first mask is the slowest, and shows a schema that is too wide.
        return started

    def _special_id(self, marker: str) -> int | None:
        """The token, if llguidance does not take it for text."""
        assert not isinstance(self._vocabulary, str)
        token = self._added.get(marker)
        return token if token is not None and self._vocabulary.is_special_token(token) else None


class _GrammarWriter:
    """Writes one reply's grammar in llguidance's Lark. Each method gives a part of a rule."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id
        self._rules = [r"SPACE: /[ \n]{1,2}/"]
        self._parts: list[dict[str, Any]] = []  # The schemas, each a grammar of its own.
        self._schema_bytes = 0

    def write(self, sampling: Sampling, reply: ReplyFormat) -> str:
        answer = self._answer(sampling)
        if reply.tools is not None and reply.tool_choice is not None:
            answer = self._answer_or_calls(answer, reply.tools, reply.tool_choice)
        reasoning = ""
        if reply.reasoning is not None and reply.in_reasoning:
            reasoning = f"{self._text_until(reply.reasoning.end)} SPACE?"
        elif reply.reasoning is not None and reply.tool_choice is not None:
            start, end = self._marker(reply.reasoning.start), self._text_until(reply.reasoning.end)
            reasoning = f"({start} {end} SPACE?)?"
        lark = "\n".join([f"start: {reasoning} ({answer})", *self._rules])
        return json.dumps({"grammars": [{"name": "reply", "lark_grammar": lark}, *self._parts]})

    def _answer(self, sampling: Sampling) -> str | None:
        if sampling.regex is not None:  # As a grammar of its own, it cannot spill into this one.
            return self._part(llguidance.LLMatcher.grammar_from_regex(sampling.regex))
        if sampling.choice is not None:
            return self._terminal(" | ".join(map(_literal, sampling.choice)))
        schema: Any = sampling.json_schema
        return None if schema is None else self._json("json_schema", schema)

    def _answer_or_calls(self, answer: str | None, tools: ToolFormat, choice: ToolChoice) -> str:
        calls = self._calls(tools, choice, beside_json=answer is not None)
        marker = self._marker(tools.start)
        marked = f"{marker}? {calls}" if tools.bare and marker else f"{marker} {calls}"
        if choice.required:
            return marked
        if answer is not None:
            return f"{answer} | {marked}"
        text = f"{_ANY} & ~({_ANY} {_literal(tools.start)} {_ANY})"
        if tools.bare:
            text += rf" & ~/(\s|{BARE_CALL})(?s:.*)/"
            return f"SPACE? {self._terminal(text)}? | {marked}"
        if self._special_id(tools.start) is not None:
            return f"{self._terminal(text)}? ({marked})?"
        return f"{self._terminal(text)}? | {self._text_until(tools.start)} {calls}"

    def _calls(self, tools: ToolFormat, choice: ToolChoice, *, beside_json: bool) -> str:
        """All that follows the first marker."""
        forms = [self._call(tools, f, choice.required, beside_json) for f in choice.functions]
        self._rules.append(f"call: {' | '.join(forms)}")
        first = f"SPACE? call SPACE? {self._marker(tools.end)}" if tools.end else "SPACE? call"
        if tools.listed:
            return 'SPACE? "[" call' + ' (", " call)*' * choice.parallel + ' "]"'
        if tools.bare or not choice.parallel:  # Llama's template takes one call in a turn.
            return first
        return f"{first} (SPACE? {self._marker(tools.start)} {first})*"

    def _call(self, tools: ToolFormat, tool: Function, required: bool, beside_json: bool) -> str:
        schema = {"type": "object"}
        if required or tool.strict:
            schema |= tool.parameters or _NO_ARGUMENTS  # type: ignore[arg-type]
        # A schema that does not claim to be strict may have keywords that no grammar can follow.
        what = f"The schema of the tool {tool.name}"
        arguments = self._json(what, schema, lenient=not tool.strict)
        if tools.name_end:
            return f"{_literal(tool.name)} {self._marker(tools.name_end)} {arguments}"
        # The lexer never goes back, so the head is cut where the other way to go on would be.
        head = ["{", '"name"', ": ", f'"{tool.name}"', ", ", f'"{tools.arguments_key}"', ": "]
        pieces = head if beside_json else ["".join(head)]
        return f'{" ".join(map(_literal, pieces))} {arguments} "}}"'

    def _json(self, what: str, schema: Mapping[str, Any] | str, *, lenient: bool = False) -> str:
        text = schema if isinstance(schema, str) else json.dumps(dict(schema))
        check_schema(what, text, self._schema_bytes)
        self._schema_bytes += len(text)
        options = _SPACING | ({"lenient": True, "coerce_one_of": True} if lenient else {})
        return self._part(llguidance.LLMatcher.grammar_from_json_schema(text, options))

    def _part(self, grammar: str) -> str:
        (part,) = json.loads(grammar)["grammars"]
        self._parts.append(part | {"name": (name := f"part_{len(self._parts)}")})
        return f"@{name}"

    def _marker(self, marker: str) -> str:
        token = self._special_id(marker)
        return marker and (_literal(marker) if token is None else f"<[{token}]>")

    def _text_until(self, marker: str) -> str:
        """Any text, and then the marker."""
        if self._special_id(marker) is not None:
            text = self._terminal(f"{_ANY} & ~({_ANY} {_literal(marker)} {_ANY})")
            return f"{text}? {self._marker(marker)}"
        name = f"until_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: {_ANY} {_literal(marker)}")
        return name

    def _terminal(self, pattern: str) -> str:
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {pattern}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def check_schema(what: str, text: str, earlier_bytes: int = 0) -> None:
    """Raises InvalidRequest if it is too large to compile, with the request's earlier schemas."""
    if (total := earlier_bytes + len(text)) > MAX_SCHEMA_BYTES:
        raise InvalidRequest(
            f"{what} brings the request's schemas to {total} characters, and the limit is "
            f"{MAX_SCHEMA_BYTES}."
        )
    level, depth = [json.loads(text)], 0
    targets: set[str] = set()
    widths = [0]
    while level := [node for node in level if isinstance(node, dict | list)]:
        depth += 1
        targets.update(str(n["$ref"]) for n in level if isinstance(n, dict) and "$ref" in n)
        widths += [_properties(node) for node in level if isinstance(node, dict)]
        level = [child for n in level for child in (n.values() if isinstance(n, dict) else n)]
    if (levels := depth * (len(targets) + 1)) > MAX_SCHEMA_LEVELS:
        raise InvalidRequest(
            f"{what} is {depth} deep with {len(targets)} different $refs, so it could nest "
            f"{levels} levels, and the limit is {MAX_SCHEMA_LEVELS}. Use fewer definitions."
        )
    if max(widths) > MAX_OBJECT_PROPERTIES or sum(widths) > MAX_SCHEMA_PROPERTIES:
        raise InvalidRequest(
            f"{what} has {sum(widths)} properties, {max(widths)} of them in one object. The "
            f"limits are {MAX_SCHEMA_PROPERTIES} and {MAX_OBJECT_PROPERTIES}. Use fewer."
        )


def _properties(node: dict[str, Any]) -> int:
    named = node.get("properties"), node.get("required")
    return max(len(names) if isinstance(names, dict | list) else 0 for names in named)
