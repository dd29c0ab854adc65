"""Keeps an output within a JSON schema, through llguidance."""

import json
from collections.abc import Mapping
from typing import Any, Self

import llguidance
import llguidance.hf
import numpy as np
from numpy.typing import NDArray

from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.spec import ModelSpec

MAX_SCHEMA_BYTES = 256 * 2**10
# llguidance follows references by recursion, and past some 3,000 levels it ends the process.
MAX_SCHEMA_LEVELS = 1500
# The time to compile an object grows with the square of its properties.
MAX_OBJECT_PROPERTIES = 1024
MAX_SCHEMA_PROPERTIES = 5000


class JsonGrammar:
    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int) -> None:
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
        return type(self)(self._matcher.deep_copy(), self._vocab_size)

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = self._matcher.get_error().partition("\n")[0]
            raise InvalidRequest(f"json_schema cannot be followed: {problem}")


class Grammars:
    """Starts grammars over one model's vocabulary."""

    def __init__(self, tokenizer: Any, spec: ModelSpec) -> None:
        self._vocab_size = spec.vocab_size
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

    def start(self, schema: Mapping[str, Any] | str) -> JsonGrammar:
        if isinstance(self._vocabulary, str):
            raise InvalidRequest(
                f"json_schema cannot be used with this model's tokenizer: {self._vocabulary}"
            )
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(
                _within_limits(schema),
                # Given the chance, a small model writes white space until its length runs out.
                {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            )
        except InvalidRequest:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"json_schema is not JSON: {error}") from None
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        started = JsonGrammar(matcher, self._vocab_size)
        started.allowed()  # The first mask is the slowest, and shows a schema that is too wide.
        return started


def _within_limits(schema: Mapping[str, Any] | str) -> str:
    text = schema if isinstance(schema, str) else json.dumps(dict(schema))
    if len(text) > MAX_SCHEMA_BYTES:
        raise InvalidRequest(
            f"json_schema has {len(text)} characters, and the limit is {MAX_SCHEMA_BYTES}."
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
            f"json_schema is {depth} deep with {len(targets)} different $refs, so it could nest "
            f"{levels} levels, and the limit is {MAX_SCHEMA_LEVELS}. Use fewer definitions."
        )
    if max(widths) > MAX_OBJECT_PROPERTIES or sum(widths) > MAX_SCHEMA_PROPERTIES:
        raise InvalidRequest(
            f"json_schema has {sum(widths)} properties, {max(widths)} of them in one object. The "
            f"limits are {MAX_SCHEMA_PROPERTIES} and {MAX_OBJECT_PROPERTIES}. Use fewer."
        )
    return text


def _properties(node: dict[str, Any]) -> int:
    named = node.get("properties"), node.get("required")
    return max(len(names) if isinstance(names, dict | list) else 0 for names in named)
