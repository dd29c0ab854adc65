"""Protobuf text to blocks.

Protobuf supplies the schema, the tokens and the values. The walk over them is ours, because its own
parser keeps no line numbers, and most mistakes are only found after parsing.
"""

from collections.abc import Iterator, MutableMapping, MutableSequence
from pathlib import Path
from typing import Any, NoReturn

from greenroom_actors.config.pbtxt.block import Block, quote, suggest
from greenroom_actors.config.pbtxt.schema import config_descriptor, text_format

_CLOSERS = {"{": "}", "<": ">"}


def parse(file: Path, lines: list[str]) -> Block:
    root = Block(config_descriptor(), file, 1)
    _Parser(lines).read_fields([root], closer="")
    return root


def parse_into(root: Block, text: str, line: int) -> None:
    """Add fields, as if they were all on that line of the file."""
    _Parser([*[""] * (line - 1), text]).read_fields([root], closer="")


class _Parser:
    def __init__(self, lines: list[str]) -> None:
        self._line = 1  # That of the next token, since the tokenizer reads no further ahead.
        self._format = text_format()
        self._tokens = self._format.Tokenizer(self._count(lines))

    def _count(self, lines: list[str]) -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            if line.strip():
                self._line = number
            yield line

    def read_fields(self, open_blocks: list[Block], closer: str) -> None:
        block, tokens = open_blocks[-1], self._tokens
        while tokens.token != closer:
            if not tokens.token.replace("-", "_").isidentifier():
                closing = f" or the {closer!r} that closes line {block.line}" if closer else ""
                self._expected(block, f"a field name{closing}")
            self._read_field(open_blocks)
            if not tokens.TryConsume(","):
                tokens.TryConsume(";")

    def _read_field(self, open_blocks: list[Block]) -> None:
        block, tokens = open_blocks[-1], self._tokens
        name = tokens.token
        if (field := block.descriptor.fields_by_name.get(name)) is None:
            block.refuse_at(self._line, _unknown_field(name, open_blocks))
        repeated = isinstance(getattr(block.values, name), MutableSequence | MutableMapping)
        if not repeated:
            self._check_first(block, field)
        block.lines.setdefault(name, line := self._line)
        tokens.NextToken()
        if not tokens.TryConsume(":") and not field.message_type:
            self._expected(block, f"':' after {name}")
        if not (repeated and tokens.TryConsume("[")):
            self._read_value(open_blocks, field, repeated, line)
        elif not tokens.TryConsume("]"):
            self._read_value(open_blocks, field, repeated, self._line)
            while not tokens.TryConsume("]"):
                if not tokens.TryConsume(","):
                    self._expected(block, f"',' or the ']' that closes {name} of line {line}")
                self._read_value(open_blocks, field, repeated, self._line)

    def _check_first(self, block: Block, field: Any) -> None:
        # To protobuf, a plain field that was given its default is still unset.
        if field.name in block.lines and (field.has_presence or getattr(block.values, field.name)):
            block.refuse_at(
                self._line,
                f"{field.name} was already given on line {block.lines[field.name]}; keep one",
            )
        for rival in field.containing_oneof.fields if field.containing_oneof else ():
            if rival.name in block.lines:
                block.refuse_at(
                    self._line,
                    f"{field.name} cannot be combined with {rival.name} on line "
                    f"{block.lines[rival.name]}; keep one",
                )

    def _read_value(self, open_blocks: list[Block], field: Any, repeated: bool, line: int) -> None:
        block, tokens = open_blocks[-1], self._tokens
        if field.message_type:
            if (closer := _CLOSERS.get(tokens.token)) is None:
                self._expected(block, f"'{{' to open {field.name}")
            inner = Block(field.message_type, block.file, line, block.full_name(field.name))
            block.inner.setdefault(field.name, []).append(inner)
            tokens.NextToken()
            self.read_fields([*open_blocks, inner], closer)
            tokens.NextToken()
            return
        token, line = tokens.token, self._line
        try:
            value = self._read_plain(field)
            if repeated:
                getattr(block.values, field.name).append(value)
            else:
                setattr(block.values, field.name, value)
        except (self._format.ParseError, ValueError, OverflowError):
            block.refuse_at(line, _wrong_value(field, token))

    def _read_plain(self, field: Any) -> Any:
        tokens = self._tokens
        match field.cpp_type:
            case field.CPPTYPE_STRING:
                return tokens.ConsumeString()
            case field.CPPTYPE_BOOL:
                return tokens.ConsumeBool()
            case field.CPPTYPE_ENUM:
                if (number := tokens.ConsumeEnum(field)) not in field.enum_type.values_by_number:
                    raise ValueError(number)
                return number
        # Triton's parser, unlike this tokenizer, lets a minus sign stand apart from its number.
        sign = -1 if tokens.TryConsume("-") else 1
        if "_" in tokens.token:  # Python would read 1_000, and Triton would not.
            raise ValueError(tokens.token)
        if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
            return sign * tokens.ConsumeFloat()
        return sign * tokens.ConsumeInteger()

    def _expected(self, block: Block, expected: str) -> NoReturn:
        block.refuse_at(self._line, f"expected {expected}, but found {_found(self._tokens.token)}")


def _unknown_field(name: str, open_blocks: list[Block]) -> str:
    *outer, block = open_blocks
    problem = f"there is no field {quote(name)}"
    if any(name in other.descriptor.fields_by_name for other in outer):
        return f"{problem} here; is the '}}' that closes line {block.line} missing?"
    fields = block.descriptor.fields
    homes = [f.name for f in fields if f.message_type and name in f.message_type.fields_by_name]
    names = [field.name for field in fields]
    if homes and name.removesuffix("s") not in names:  # "inputs" is a slip for "input".
        return f"{problem} here; it belongs inside {' or '.join(homes)}"
    return problem + (suggest(name, names) or f"; the fields here are {', '.join(names) or 'none'}")


def _wrong_value(field: Any, token: str) -> str:
    hint = ""
    match field.cpp_type:
        case field.CPPTYPE_STRING:
            wanted = "text in quotes that close on the same line"
        case field.CPPTYPE_BOOL:
            wanted = "true or false"
        case field.CPPTYPE_ENUM:
            names = [value.name for value in field.enum_type.values if value.name != "TYPE_INVALID"]
            wanted = f"one of {', '.join(names)}, without quotes"
            hint = suggest(token.strip("\"'"), names)
        case field.CPPTYPE_FLOAT | field.CPPTYPE_DOUBLE:
            wanted = "a number"
        case field.CPPTYPE_UINT32 | field.CPPTYPE_UINT64:
            bits = 32 if field.cpp_type == field.CPPTYPE_UINT32 else 64
            wanted = f"a whole number from 0 to {2**bits - 1}"
        case _:
            wanted = f"a whole number of {32 if field.cpp_type == field.CPPTYPE_INT32 else 64} bits"
    return f"{field.name} takes {wanted}, but found {_found(token)}{hint}"


def _found(token: str) -> str:
    if not token:
        return "the end of the file"
    if any("\udc80" <= character <= "\udcff" for character in token):
        return "bytes that are not UTF-8 (save the file as UTF-8)"
    if token in "\u2018\u2019\u201c\u201d":
        return f'the curly quote {token} (use a straight ")'
    if token == "\x1b":
        return "a terminal escape code (was this copied from coloured output?)"
    if token == "/":
        return "'/' (a comment starts with #)"
    return quote(token)
