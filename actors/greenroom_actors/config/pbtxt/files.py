"""The text of a config, and the data files that lie beside it."""

import os
import re
from pathlib import Path

from greenroom_actors.config.pbtxt.block import Block
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.text import decode_text

MAX_FILE_BYTES = 2**20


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
    lines = [line.lstrip("\ufeff") for line in re.split(r"\r{0,2}\n|\r", text)]
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise ConfigError(
                f"{path}:{number}: holds a NUL byte, so this is not a text file. A config is "
                "protobuf text, saved as UTF-8."
            )
    return lines


def find_data_file(block: Block, field: str, folder_name: str, least_bytes: int) -> Path:
    """The file that `field` names, which must lie in that folder beside the config."""
    name = block.take(field)
    folder = Path(os.path.realpath(block.file.parent / folder_name))
    try:
        path = Path(os.path.realpath(folder / name))
        size = path.stat().st_size if path.is_relative_to(folder) and path.is_file() else None
    except (OSError, ValueError):
        size = None
    if size is None:
        block.refuse(
            f"{field} {name!r} must be a file inside {folder_name}/ beside the config; a path or "
            "link that leaves that folder is not followed",
            field,
        )
    if size < least_bytes:
        block.refuse(
            f"{field} {name!r} holds {size:,} bytes, but its type and dims need {least_bytes:,}",
            field,
        )
    return path
