"""LoRA adapters as OpenAI's clients name them: in a request's `model`."""

from collections import Counter
from collections.abc import Mapping

from greenroom.api.handle import Handle
from greenroom.api.llm.handle import LLMHandle
from greenroom_actors.core.errors import InvalidRequest, NotLoaded

_NAMES_SHOWN = 20


def adapter_names(handles: Mapping[str, Handle]) -> dict[str, tuple[str, str]]:
    """Each (model, adapter), by the adapter's name, or by MODEL:ADAPTER if that one is shared."""
    pairs = _pairs(handles)
    uses = Counter([*handles, *(adapter for _, adapter in pairs)])
    named = {pair[1] if uses[pair[1]] == 1 else ":".join(pair): pair for pair in pairs}
    return {name: pair for name, pair in named.items() if name not in handles}


def find_adapter(handles: Mapping[str, Handle], name: str, no_model: NotLoaded) -> tuple[str, str]:
    """The model and the adapter. Raises NotLoaded or InvalidRequest."""
    found = [pair for pair in _pairs(handles) if name in (pair[1], ":".join(pair))]
    if len(found) > 1:
        choices = " or ".join(repr(":".join(pair)) for pair in found)
        raise InvalidRequest(f"Several models have an adapter {name!r}. Ask for {choices}.")
    if found:
        return found[0]
    if names := list(adapter_names(handles)):
        more = ", and more" if len(names) > _NAMES_SHOWN else ""
        raise NotLoaded(f"{no_model} Their adapters are {names[:_NAMES_SHOWN]}{more}.") from None
    raise no_model


def _pairs(handles: Mapping[str, Handle]) -> list[tuple[str, str]]:
    return [
        (name, adapter)
        for name, model in handles.items()
        if isinstance(model, LLMHandle)
        for adapter in model.adapters
    ]
