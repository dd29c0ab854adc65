"""Checks and tidying for the fields of a frozen config class."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import NoReturn

from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.tensors.dtypes import type_name

MAX_SECONDS = 10**9


class Fields:
    """Checks one field at a time, and stores it back in its plain, immutable form."""

    def __init__(self, config: object, label: str = "") -> None:
        self._config = config
        self._owner = type(config).__name__ + (f" {label!r}" if label else "")

    def refuse(self, problem: str) -> NoReturn:
        raise ConfigError(f"{self._owner}: {problem}.")

    def store(self, field: str, value: object) -> None:
        object.__setattr__(self._config, field, value)

    def text(self, field: str, *, empty: bool = False) -> None:
        if not isinstance(value := getattr(self._config, field), str) or not (value or empty):
            self._expected(field, "a string" if empty else "a string that is not empty")

    def device(self, field: str) -> None:
        device = str(getattr(self._config, field)).lower()
        if not re.fullmatch(r"cpu|auto|cuda(:(\d+|all))?", device):
            self._expected(field, "'cpu', 'cuda', 'cuda:N', 'cuda:all' or 'auto'")
        self.store(field, "cuda:0" if device == "cuda" else device)

    def flag(self, *fields: str) -> None:
        for field in fields:
            if not isinstance(getattr(self._config, field), bool):
                self._expected(field, "True or False")

    def whole(self, field: str, least: int = 0) -> None:
        if not is_whole(value := getattr(self._config, field), least):
            self._expected(field, f"a whole number, {least} or more")
        self.store(field, int(value))

    def wholes(self, field: str, least: int) -> None:
        values = self._listed(field, "whole numbers")
        if not all(is_whole(value, least) for value in values):
            self._expected(field, f"a list of whole numbers, each {least} or more")
        self.store(field, tuple(int(value) for value in values))  # type: ignore[call-overload]

    def seconds(self, field: str) -> None:
        if not is_seconds(getattr(self._config, field)):
            self._expected(field, f"a number of seconds from 0 to {MAX_SECONDS:,}")

    def positive(self, field: str, unit: str = "number of seconds") -> None:
        """For a limit that None turns off."""
        value = getattr(self._config, field)
        if value is not None and not (is_seconds(value) and value > 0):
            self._expected(field, f"a {unit} above 0, or None")

    def share(self, field: str) -> None:
        if not is_seconds(value := getattr(self._config, field)) or value > 1:
            self._expected(field, "a share from 0 to 1")
        self.store(field, float(value))

    def choice(self, field: str, choices: Iterable[str], prefix: str = "") -> None:
        name = str(getattr(self._config, field)).upper().removeprefix(prefix)
        if name not in choices:
            self._expected(field, f"one of {', '.join(choices)}")
        self.store(field, name)

    def data_type(self, field: str = "data_type") -> None:
        try:
            self.store(field, type_name(getattr(self._config, field)))
        except ValueError as error:
            self.refuse(str(error))

    def one(self, field: str, kind: type) -> None:
        if (value := getattr(self._config, field)) is not None and not isinstance(value, kind):
            self._expected(field, f"a gr.{kind.__name__}")

    def many(self, field: str, kind: type) -> None:
        values = self._listed(field, f"gr.{kind.__name__}")
        if not all(isinstance(value, kind) for value in values):
            self._expected(field, f"a list of gr.{kind.__name__}")
        self.store(field, values)

    def mapping(self, field: str) -> None:
        if not isinstance(value := getattr(self._config, field), Mapping):
            self._expected(field, "a mapping")
        self.store(field, dict(value))

    def unique(self, what: str, names: Iterable[str]) -> None:
        seen = set()
        for name in names:
            if name in seen:
                self.refuse(f"{name!r} names more than one {what}")
            seen.add(name)

    def _listed(self, field: str, items: str) -> tuple[object, ...]:
        value = getattr(self._config, field)
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            self._expected(field, f"a list of {items}")
        try:
            return tuple(value)
        except TypeError:  # An array with no dimensions only claims to be iterable.
            self._expected(field, f"a list of {items}")

    def _expected(self, field: str, expected: str) -> NoReturn:
        self.refuse(f"{field} must be {expected}, not {getattr(self._config, field)!r}")


def is_whole(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def plain_str(text: str) -> str:
    """Without its subclass, such as an enum's or NumPy's, which another process may not know."""
    return str.__str__(text)


def is_seconds(value: object) -> bool:
    if not isinstance(value, Real) or isinstance(value, bool):
        return False
    return bool(value <= MAX_SECONDS and not value < 0)  # float() could overflow.


def to_ns(seconds: float) -> int:
    """Settings are in seconds, and everything else is in whole nanoseconds."""
    return round(seconds * 1e9)
