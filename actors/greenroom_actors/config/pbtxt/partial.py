"""A config as it was written, which a model's backend may complete before it is checked."""

import json
import os
from collections.abc import MutableMapping, MutableSequence
from pathlib import Path
from typing import Any, Self

from greenroom_actors.config.export import Json
from greenroom_actors.config.model import ModelConfig
from greenroom_actors.config.pbtxt.block import Block
from greenroom_actors.config.pbtxt.files import read_lines
from greenroom_actors.config.pbtxt.model import read_model, read_outline
from greenroom_actors.config.pbtxt.parser import parse, parse_into
from greenroom_actors.config.pbtxt.schema import json_as_text
from greenroom_actors.core.errors import ConfigError


class PartialConfig:
    """Data and label files are looked for beside `file`. Every method raises ConfigError."""

    def __init__(self, file: Path, lines: list[str]) -> None:
        self.file = file
        self._lines = lines

    @classmethod
    def from_file(cls, file: Path) -> Self:
        return cls(file, read_lines(file))

    @classmethod
    def from_json(cls, text: str, folder: str | os.PathLike[str]) -> Self:
        return cls(Path(folder, "(the config given as JSON)"), [_as_text(text, "The config")])

    def outline(self) -> ModelConfig:
        """Enough to find the model's files. An ensemble has none, and is read whole."""
        return read_outline(parse(self.file, self._lines))

    def document(self) -> Json:
        """Triton's JSON, with the default of each plain field that was left out."""
        return _document(parse(self.file, self._lines))

    def read(self, completed: Json | None = None) -> tuple[ModelConfig, list[str]]:
        """The config and its fields with no effect. `completed` is `document()`, added to."""
        root = parse(self.file, self._lines)
        if completed is not None:
            given = _document(root)
            changed = [key for key in given | completed if given.get(key) != completed.get(key)]
            # All are cleared first, since one scheduler may take the place of another.
            places = {key: root.clear(key) for key in changed}
            for key in filter(completed.__contains__, changed):
                text = _as_text(json.dumps({key: completed[key]}), "The completed config")
                parse_into(root, text, places[key])
        return read_model(root)


def _as_text(document: str, what: str) -> str:
    try:
        return json_as_text(document)
    except ValueError as error:
        raise ConfigError(f"{what} is not a model config in Triton's JSON: {error}") from None


def _document(block: Block) -> Json:
    made: Json = {}
    for field in block.descriptor.fields:
        name, value = field.name, getattr(block.values, field.name)
        inner = [_document(each) for each in block.inner.get(name, ())]
        if isinstance(value, MutableMapping):
            made[name] = {str(entry["key"]): entry.get("value", {}) for entry in inner}
        elif isinstance(value, MutableSequence):
            made[name] = inner or [_plain(field, each) for each in value]
        elif inner:
            made[name] = inner[0]
        elif not field.has_presence or name in block.lines:
            made[name] = _plain(field, value)
    return made


def _plain(field: Any, value: Any) -> Any:
    return field.enum_type.values_by_number[value].name if field.enum_type else value
