"""Reads a user's file of prompts to train on."""

import json
from pathlib import Path
from typing import Any

from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.text import decode_text


def read_prompts(path: Path) -> list[Any]:
    """A prompt on each line: text or, in a .jsonl file, JSON. Raises ConfigError."""
    suffix = path.suffix.lower()
    if suffix in (".json", ".csv", ".tsv"):
        raise ConfigError(f"{path}: give a prompt on each line, in a .txt or a .jsonl file.")
    # Not splitlines, which also splits at separators that a prompt may hold.
    lines = _read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    is_json = suffix in (".jsonl", ".ndjson")
    prompts = [
        _parse(line, f"{path}, line {number}") if is_json else line.strip()
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not prompts:
        raise ConfigError(f"{path} has no prompts.")
    return prompts


def _read_text(path: Path) -> str:
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8: it has zero bytes. Save it as UTF-8.")
    return text


def _parse(line: str, place: str) -> Any:
    try:
        prompt = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{place} is not JSON: {error}.") from None
    if isinstance(prompt, dict):
        prompt = prompt.get("messages", prompt.get("prompt"))
    if isinstance(prompt, list):  # The model writes its own last answer.
        while prompt and isinstance(prompt[-1], dict) and prompt[-1].get("role") == "assistant":
            prompt.pop()
    if not (isinstance(prompt, str | list) and prompt):
        raise ConfigError(
            f"{place} must be a string, a list of chat messages or token ids, or an object that "
            'has one as its "prompt" or "messages".'
        )
    return prompt
