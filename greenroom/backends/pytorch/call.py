"""Between named tensors and a module's own way of being called and of answering."""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from greenroom_actors.core.errors import InvalidRequest, WrongReturn

_INDEXED = re.compile(r".*__(\d+)")  # Triton's convention: INPUT__0, OUTPUT__1.
_Kind = inspect.Parameter


class ForwardSignature:
    """Matches input names to the parameters of `forward`. `order` is the config's."""

    def __init__(self, module: Any, order: Sequence[str]) -> None:
        parameters = _parameters(module)
        self._script_types = _script_types(module)
        by_position = _Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD
        named = [p for p in parameters if p.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]
        self._order = list(order)
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self._positional = [p.name for p in named if p.kind in by_position]
        self._positional_only = [p.name for p in named if p.kind is _Kind.POSITIONAL_ONLY]
        self._any_args = any(p.kind is _Kind.VAR_POSITIONAL for p in parameters)
        self._any_keywords = any(p.kind is _Kind.VAR_KEYWORD for p in parameters)
        self._takes_dict = self._script_types == ["Dict[str, Tensor]"]
        self._plans: dict[tuple[str, ...], tuple[list[str], list[str]]] = {}

    def arguments(self, inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        if self._takes_dict:
            return [dict(inputs)], {}
        if (plan := self._plans.get(names := tuple(inputs))) is None:
            if len(self._plans) >= 256:  # With no config, callers choose the names.
                self._plans.clear()
            plan = self._plans[names] = self.plan(names)
        if "List[str]" in self._script_types:
            inputs = {name: _as_text(name, tensor) for name, tensor in inputs.items()}
        return [inputs[name] for name in plan[0]], {name: inputs[name] for name in plan[1]}

    def plan(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        """Which inputs go by position, and which by keyword. Raises InvalidRequest."""
        if self._takes_dict:
            return list(names), []
        others = [name for name in names if name not in self.names]
        keywords = [name for name in names if name in self.names]
        complete = all(name in names for name in self.required)
        # A wrapper's forward(*args, **kwargs) does not say which it wants. One input, or inputs
        # that are numbered, suit a position best.
        wrapper = self._any_args and not self.names
        numbered = all(map(_INDEXED.fullmatch, others))
        if complete and (
            not others or (self._any_keywords and not (wrapper and (len(names) == 1 or numbered)))
        ):
            first = [name for name in self._positional_only if name in names]
            if first == self._positional_only[: len(first)]:
                return first, [name for name in names if name not in first]
        elif (ordered := self._in_order(others)) is not None:
            taken = self._positional[: len(ordered)]
            fits = self._any_args or len(taken) == len(ordered)
            missing = {*self.required} - {*taken, *keywords}
            if fits and not missing and not {*keywords} & {*taken, *self._positional_only}:
                return ordered, keywords
        raise InvalidRequest(
            f"The inputs {list(names)} do not fit forward({', '.join(self.names) or '...'}), "
            f"which requires {self.required}. Name each input after its parameter, or list the "
            "inputs in the config in forward's order."
        )

    def can_take(self, name: str, others: Sequence[str]) -> bool:
        """Whether `name` can go by keyword, beside the inputs `others`."""
        if name in self.names:
            unnamed = sum(other not in self.names for other in others)
            return name not in self._positional[:unnamed]
        return self._takes_dict or (self._any_keywords and {*self.required} <= {*others})

    def _in_order(self, names: list[str]) -> list[str] | None:
        """Never a request's own order: its neighbours in the batch may have used another."""
        if indices := _indices(names):
            whole = sorted(indices.values()) == list(range(len(names)))
            return sorted(names, key=indices.__getitem__) if whole else None
        if not self._order:
            return names if len(names) == 1 else None
        front = [name for name in self._order if name not in self.names][: len(names)]
        return front if set(front) == set(names) else None  # A gap would shift the rest.


def name_outputs(returned: Any, listed: Sequence[str]) -> dict[str, Any]:
    """Name each tensor that `forward` returned. `listed` is the config's outputs."""
    if (fields := _fields(returned)) is not None:
        outputs = dict(leaf for name, value in fields for leaf in _leaves(name, value))
        if not listed or not isinstance(returned, tuple) or outputs.keys() >= set(listed):
            return outputs
    single = not isinstance(returned, tuple | list) or _is_text(returned)
    values = [returned] if single else returned
    own = ["output"] if single else [f"output_{index}" for index in range(len(values))]
    outputs = dict(leaf for name, value in zip(own, values) for leaf in _leaves(name, value))
    if not outputs:
        raise WrongReturn(
            f"The module returned a {type(returned).__name__} with no tensor in it. Return a "
            "tensor, or a tuple, dict or dataclass of tensors."
        )
    if outputs.keys() >= set(listed):
        return outputs
    flat = list(outputs.values())
    indices = _indices(listed) or {name: index for index, name in enumerate(listed)}
    return {name: flat[index] for name, index in indices.items() if index < len(flat)}


def _parameters(module: Any) -> list[inspect.Parameter]:
    forward = getattr(module, "_orig_mod", module).forward  # Look through torch.compile.
    if schema := getattr(forward, "schema", None):  # TorchScript has no Python signature.
        return [
            _Kind(
                argument.name.partition(".")[0],
                _Kind.KEYWORD_ONLY if argument.kwarg_only else _Kind.POSITIONAL_OR_KEYWORD,
                default=None if argument.has_default_value() else _Kind.empty,
            )
            for argument in schema.arguments[1:]
        ]
    try:
        return list(inspect.signature(forward).parameters.values())
    except (TypeError, ValueError):
        return [_Kind("args", _Kind.VAR_POSITIONAL), _Kind("kwargs", _Kind.VAR_KEYWORD)]


def _script_types(module: Any) -> list[str]:
    """Triton gives TorchScript all inputs as one Dict[str, Tensor], and BYTES as a List[str]."""
    schema = getattr(module.forward, "schema", None)
    return [str(argument.type) for argument in schema.arguments[1:]] if schema else []


def _as_text(name: str, tensor: Any) -> Any:
    if not (isinstance(tensor, np.ndarray) and tensor.dtype.hasobject):
        return tensor
    try:
        return [item.decode() for item in tensor.flat]
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"Input {name!r} must be UTF-8 text, but is not: {error}.") from error


def _indices(names: Sequence[str]) -> dict[str, int] | None:
    indices = {name: int(match[1]) for name in names if (match := _INDEXED.fullmatch(name))}
    return indices if len(indices) == len(names) else None


def _fields(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, Mapping):
        return [(str(name), item) for name, item in value.items()]
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple) and (names := getattr(value, "__match_args__", None)):
        return list(zip(names, value))  # A named tuple, or the result of torch.topk and its like.
    return None


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Nested names are joined by dots. What is not a tensor, such as None, is left out."""
    if hasattr(value, "__dlpack__"):
        yield name, value
    elif _is_text(value):
        yield name, np.array(value, object)
    else:
        fields = _fields(value)
        if fields is None and isinstance(value, tuple | list):
            fields = [(str(index), item) for index, item in enumerate(value)]
        for field, item in fields or ():
            yield from _leaves(f"{name}.{field}", item)


def _is_text(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | bytes)
