"""Imports a model.py, and the files beside it, into a package of their own.

Triton gives each instance a process. Here, a private package keeps two models' `utils.py` apart,
gives each instance its own globals, and lets a reload see every changed file.
"""

import builtins
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from greenroom.triton.python_backend import utils
from greenroom.triton.python_backend.context import CONTEXT_KEY, BackendContext

_UTILS = "triton_python_backend_utils"

_numbers = count(1)


class ModelModules:
    def __init__(self, context: BackendContext) -> None:
        self._package = f"_greenroom_model_{next(_numbers)}"
        self._folders = [str(context.folder), str(context.folder.parent)]
        self._builtins = vars(builtins) | {"__import__": self._import, CONTEXT_KEY: context}
        self._local: dict[str, bool] = {}

    def open(self, file: Path) -> ModuleType:
        sys.modules.setdefault(_UTILS, utils)
        package = ModuleSpec(self._package, None, is_package=True)
        package.submodule_search_locations = self._folders
        sys.modules[self._package] = module_from_spec(package)
        _FINDER.open[self._package] = self._builtins
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
        importlib.invalidate_caches()
        name = f"{self._package}.{file.stem.replace('.', '_')}"
        loader = _Loader(name, str(file), self._builtins)
        spec = spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)
        loader.exec_module(module)
        return module

    def close(self) -> None:
        _FINDER.open.pop(self._package, None)
        for name in list(sys.modules):
            if name.partition(".")[0] == self._package:
                del sys.modules[name]

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if name == _UTILS:  # Many repositories hold a copy, which only Triton can complete.
            return utils
        top = name.partition(".")[0]
        if level or not self._is_local(top):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top}"]

    def _is_local(self, top: str) -> bool:
        """As in Triton, the standard library and installed packages come first."""
        if top not in self._local:
            installed = [path for path in sys.path if path.endswith("-packages")]
            own = (
                None if top in sys.stdlib_module_names else PathFinder.find_spec(top, self._folders)
            )
            self._local[top] = (
                own is not None
                and PathFinder.find_spec(top, installed) is None
                and (own.origin is not None or importlib.util.find_spec(top) is None)
            )
        return self._local[top]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, names: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = names

    def get_code(self, fullname: str) -> CodeType:
        # No .pyc: it would litter the repository, and can miss an edit within the same second.
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


class _Finder:
    def __init__(self) -> None:
        self.open: dict[str, dict[str, Any]] = {}  # Each package's builtins.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (names := self.open.get(name.partition(".")[0])) is None:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, names)
        return spec


_FINDER = _Finder()
