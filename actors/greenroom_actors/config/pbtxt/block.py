"""One `{ ... }` of a config, which knows its lines and which of its fields had an effect."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn, ParamSpec, TypeVar

from greenroom_actors.config.checks import MAX_SECONDS
from greenroom_actors.config.pbtxt.schema import message_class
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.tensors.dtypes import type_name

P = ParamSpec("P")
T = TypeVar("T")


class Block:
    """A field counts as ignored unless it is taken, so none is ever dropped in silence.

    `values` is a protobuf message with the plain fields; reading it takes nothing.
    """

    def __init__(self, descriptor: Any, file: Path, line: int, name: str = "") -> None:
        self.descriptor = descriptor
        self.file = file
        self.line = line
        self.name = name
        self.values = message_class(descriptor)()
        self.lines: dict[str, int] = {}
        self.inner: dict[str, list[Block]] = {}
        self._taken: set[str] = set()
        self._dropped_because = ""

    def take(self, field: str) -> Any:
        self._taken.add(field)
        return getattr(self.values, field)

    def blocks(self, field: str) -> list[Block]:
        self._taken.add(field)
        return self.inner.get(field, [])

    def block(self, field: str) -> Block:
        """The block given for `field`, or else an empty one."""
        if given := self.blocks(field):
            return given[0]
        descriptor = self.descriptor.fields_by_name[field].message_type
        return Block(descriptor, self.file, self.line, self.full_name(field))

    def entries(self, field: str) -> dict[Any, Block]:
        """The values of a map. As in protobuf, the last entry with a key wins."""
        entries: dict[Any, Block] = {}
        for entry in self.blocks(field):
            if (key := entry.take("key")) in entries:
                entries[key].drop("a later entry has the same key")
            entries[key] = entry
        return {key: entry.block("value") for key, entry in entries.items()}

    def required(self, field: str) -> Any:
        if not (value := self.take(field)):
            self.refuse(f"{field} is missing or empty, and must be given", field)
        return value

    def choice(self, field: str) -> str:
        names = self.descriptor.fields_by_name[field].enum_type.values_by_number
        return str(names[self.take(field)].name)

    def data_type(self) -> str:
        self.required("data_type")
        return self.make(type_name, self.choice("data_type"))

    def seconds(self, field: str) -> float:
        # The largest uint64 is a common way to write "for ever".
        return float(min(self.take(f"{field}_microseconds") / 1e6, MAX_SECONDS))

    def make(self, kind: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `kind`, and put this block's place on its complaint."""
        try:
            return kind(*args, **kwargs)
        except ValueError as error:
            raise ConfigError(f"{self.file}:{self.line}: {error}") from None

    def refuse(self, problem: str, field: str = "") -> NoReturn:
        self.refuse_at(self.lines.get(field, self.line), problem)

    def refuse_at(self, line: int, problem: str) -> NoReturn:
        label = getattr(self.values, "name", "")
        owner = f"{self.name} {quote(label)}" if label else self.name
        place = f"{self.file}:{line}: {owner}" if self.name else f"{self.file}:{line}"
        raise ConfigError(f"{place}: {problem}{'' if problem.endswith('?') else '.'}")

    def clear(self, field: str) -> int:
        """Take a field out, if it was given. Gives its line, or else the block's."""
        if field in self.lines:
            self.values.ClearField(field)
            self.inner.pop(field, None)
        return self.lines.pop(field, self.line)

    def drop(self, because: str) -> None:
        """Report the whole block as ignored."""
        self._dropped_because = because

    def ignored(self) -> Iterator[tuple[int, str]]:
        """The line and description of all that was set and had no effect."""
        if self._dropped_because:
            yield self.line, f"{self.name} (line {self.line}: {self._dropped_because})"
            return
        said = {field.name for field, _ in self.values.ListFields()} | self.inner.keys()
        for field, line in self.lines.items():
            if field in self._taken:
                for block in self.inner.get(field, ()):
                    yield from block.ignored()
            elif field in said:
                yield line, f"{self.full_name(field)} (line {line})"

    def full_name(self, field: str) -> str:
        return f"{self.name}.{field}" if self.name else field


def quote(text: str) -> str:
    """Text from the file, cut short and with its control characters escaped."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def suggest(word: str, known: Iterable[str]) -> str:
    """A clause to end a message with, or nothing where no known word is close."""
    by_lower = {name.lower(): name for name in known}
    word = word[:80].lower()
    close = [name for name in by_lower if name.endswith(f"_{word}") or name.startswith(f"{word}_")]
    close = close if len(close) == 1 else get_close_matches(word, by_lower, n=1, cutoff=0.7)
    return f"; did you mean {quote(by_lower[close[0]])}?" if close else ""
