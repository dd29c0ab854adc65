"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str, needed_for: str) -> ModuleType:
    """Import `module`, or raise an ImportError that names the extra which brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{needed_for} needs {error.name or module}, which is not installed. Install "
            f"greenroom's '{extra}' extra: pip install '.[{extra}]' in a checkout."
        ) from error
