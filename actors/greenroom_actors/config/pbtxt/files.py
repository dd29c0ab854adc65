"""The text of a config, and the data files that lie beside it."""

import os
import re
from pathlib import Path

from greenroom_actors.config.pbtxt.block import Block
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.text import decode_text

MAX_FILE_BYTES = 2**20
MAX_LABEL_BYTES = 64 * 2**20

_LINE_END = re.compile(r"\r{0,2}\n|\r")


def find_config(path: str | os.PathLike[str]) -> Path:
    return Path(path, "config.pbtxt") if os.path.isdir(path) else Path(path)


def read_lines(path: Path) -> list[str]:
    """Bytes that are not UTF-8 come back as lone surrogates, which do no harm in a comment."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{path}: cannot be read ({getattr(error, 'strerror', None) or error}). Give the "
            "path of a config.pbtxt, or of the folder that holds one."
        ) from error
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(
            f"{path}: a config may hold {MAX_FILE_BYTES:,} bytes, and this file is larger. Check "
            "that it is the config.pbtxt and not the model."
        )
    try:
        text = decode_text(data, "surrogateescape")
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path}: looks like {error.encoding.upper()} text, but byte {error.start} is not "
            "valid in that encoding. Save the config as UTF-8."
        ) from error
    # Joining files leaves a BOM at the start of a later line.
    lines = [line.lstrip("\ufeff") for line in _LINE_END.split(text)]
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise ConfigError(
                f"{path}:{number}: holds a NUL byte, so this is not a text file. A config is "
                "protobuf text, saved as UTF-8."
            )
    return lines


def read_labels(output: Block) -> list[str] | None:
    """A label for each line. None if there is no such file, which leaves the field ignored."""
    name, field = output.values.label_filename, "label_filename"
    if Path(name).anchor or ".." in Path(name).parts:
        output.refuse(f"{field} {name!r} must name a file inside the config's folder", field)
    if not os.path.isfile(path := output.file.parent / name):
        return None
    try:
        if path.stat().st_size > MAX_LABEL_BYTES:
            output.refuse(f"{field} {name!r} holds more than {MAX_LABEL_BYTES:,} bytes", field)
        text = decode_text(path.read_bytes())
    except OSError as error:
        output.refuse(f"{field} {name!r} cannot be read ({error.strerror})", field)
    except UnicodeDecodeError as error:
        output.refuse(f"{field} {name!r} is not UTF-8 at byte {error.start}; save it so", field)
    return _LINE_END.split(text.rstrip("\r\n")) if text else []


def find_data_file(block: Block, field: str, folder_name: str, least_bytes: int) -> Path:
    """The file that `field` names, which must lie in that folder beside the config."""
    name = block.take(field)
    folder = Path(os.path.realpath(block.file.parent / folder_name))
    if "\0" in name or not (path := Path(os.path.realpath(folder / name))).is_relative_to(folder):
        block.refuse(
            f"{field} {name!r} must be a file inside {folder_name}/ beside the config; a path or "
            "link that leaves that folder is not followed",
            field,
        )
    if not os.path.isfile(path):
        problem = "is not a file" if os.path.exists(path) else "is missing"
        block.refuse(f"{field} {name!r} {problem}; put it in {folder}", field)
    size = path.stat().st_size
    if size < least_bytes:
        block.refuse(
            f"{field} {name!r} holds {size:,} bytes, but its type and dims need {least_bytes:,}",
            field,
        )
    return path
