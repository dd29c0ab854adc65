"""The LoRA adapters that a model's requests may name.

A request takes its adapter as it is admitted, and holds it to its end. So one that is replaced or
unloaded finishes the requests that have it, and its weights go with the last of them.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from greenroom_actors.core.errors import ConfigError, InvalidRequest
from greenroom_actors.schedulers.generation.spec import ModelSpec, Tokenizer

MAX_ADAPTERS = 1024

_MAX_NAME_LENGTH = 256
_NAMES_SHOWN = 20


class LoraAdapter(Struct, frozen=True, eq=False):
    digest: bytes  # Of its weights. Cached keys and values belong to this, and never to a name.
    weights: Any  # In the form that the model applies.
    text: tuple[ModelSpec, Tokenizer] | None = None  # With a chat template or end token of its own.


AdapterReader = Callable[[str], LoraAdapter]
"""From a folder, or a name on the Hub. It runs on a thread, and raises ConfigError."""


def check_adapter(name: object, source: object) -> str:
    """Gives the source as text. Raises ConfigError."""
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise ConfigError(
            f"An adapter's name must be 1 to {_MAX_NAME_LENGTH} printable characters, not "
            f"{name!r:.80}."
        )
    if not (isinstance(source, str | os.PathLike) and source):
        raise ConfigError(
            f"Adapter {name!r} needs a folder or a name on the Hub, not {source!r:.80}."
        )
    return os.fsdecode(source)


def check_count(count: int) -> None:
    """Raises ConfigError."""
    if count > MAX_ADAPTERS:
        raise ConfigError(
            f"That would be {count} adapters, and a model may have {MAX_ADAPTERS}. Unload some."
        )


def find(adapters: Mapping[str, LoraAdapter], name: object) -> LoraAdapter:
    """Raises InvalidRequest."""
    if isinstance(name, str) and name in adapters:
        return adapters[name]
    names = sorted(adapters)
    has = ", ".join(map(repr, names[:_NAMES_SHOWN])) + ", and more" * (len(names) > _NAMES_SHOWN)
    raise InvalidRequest(
        f"The model has no adapter named {name!r:.80}. It has {has or 'none'}. Add one with "
        "load_adapter."
    )
