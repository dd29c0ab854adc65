"""Pickling what is the user's own: models, items, results, state and exceptions."""

import io
import pickle
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import FunctionType
from typing import Any

import cloudpickle
from numpy import ndarray

from greenroom.workers.transport import Packed
from greenroom_actors.core.errors import InvalidRequest
from greenroom_runtime.tensors.host import Array

_LOCKS: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
}


def pack(value: object, pickler: "type[Pickler] | None" = None) -> Packed:
    """Named arrays stay as they are, for the transport to move by its fastest way."""
    if type(value) is dict and all(
        type(name) is str and type(array) is ndarray for name, array in value.items()
    ):
        return {name: _bare(array, pickler) for name, array in value.items()}
    return seal(value, pickler)


def seal(value: object, pickler: "type[Pickler] | None" = None) -> Packed:
    """What is unpacked from this shares no memory with the transport."""
    (pickler or Pickler)(file := io.BytesIO(), protocol=5).dump(value)
    return pickle.PickleBuffer(file.getvalue())


def unpack(packed: Packed) -> Any:
    if type(packed) is not dict:
        return pickle.loads(packed)
    return {
        name: ndarray(*bare) if type(bare) is tuple else _unsealed(bare)
        for name, bare in packed.items()
    }


def _bare(array: Array, pickler: "type[Pickler] | None") -> object:
    """The arguments that make it again, which pickle three times faster than the array."""
    dtype = array.dtype
    if dtype.isbuiltin == 1 and dtype.kind in "biuf" and array.size:
        whole = array if array.flags.c_contiguous else array.copy()
        return array.shape, dtype.str, pickle.PickleBuffer(whole)  # type: ignore[arg-type]
    return [seal(array, pickler)] if dtype.hasobject else array  # Objects may be the user's own.


def _unsealed(bare: Any) -> Any:
    return pickle.loads(bare[0]) if type(bare) is list else bare


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value what a worker could not import: lambdas, and the contents of `__main__`."""


class ModelPickler(Pickler):
    """What instances on threads share, each worker has for itself."""

    def reducer_override(self, value: Any) -> Any:
        if (new_lock := _LOCKS.get(kind := type(value))) is not None:
            return new_lock, ()
        if kind is weakref.WeakValueDictionary:
            return kind, (dict(value),)
        if kind is weakref.ref:  # As from a @batched method to its object.
            return partial, (_same, value())
        if kind is FunctionType and (wrapper := _importable_wrapper(value)) is not None:
            return _unwrap, wrapper
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, file := io.BytesIO())
            return _load_script, (file.getvalue(),)
        if hasattr(kind, "reduce_by_value") and not _importable_wrapper(value.__wrapped__):
            return value.reduce_by_value()  # A @batched function.
        return super().reducer_override(value)


class ReplyPickler(Pickler):
    """From a worker to its engine."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BaseException):
            return _rebuild_error, _portable_error(value)
        of_main = isinstance(value, type) and value.__module__ == "__main__"
        if of_main and "<locals>" not in value.__qualname__:
            # By value, it would overwrite the methods of the class that it was copied from.
            return _find, ("__main__", value.__qualname__)
        return super().reducer_override(value)


class _ErrorPickler(ReplyPickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, BaseException):
            return super().reducer_override(value)
        if type(value).__reduce__ is not BaseException.__reduce__:
            return NotImplemented
        # The default calls the class with `args`, which an `__init__` of its own seldom takes.
        return _new_error, (type(value), value.args), value.__dict__


def _portable_error(error: BaseException) -> tuple[bytes | None, str, str, bool, str]:
    """Pickling and printing an exception both run user code, which may raise anything."""
    try:
        pickled = bytes(seal(error, _ErrorPickler))
    except BaseException:
        pickled = None
    try:
        text, invalid = str(error), isinstance(error, InvalidRequest)
    except BaseException:
        text, invalid = "", False
    trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
    return pickled, type(error).__name__, text, invalid, trace


def _rebuild_error(pickled: bytes | None, name: str, text: str, invalid: bool, trace: str) -> Any:
    try:
        error = pickle.loads(pickled or b"")
        if str(error) != text:
            raise pickle.UnpicklingError("it holds something that was not pickled")
    except BaseException:
        error = type(name, (InvalidRequest if invalid else Exception,), {})(text)
    if trace:
        error.add_note(f"In the worker:\n{trace.rstrip()}")
    return error


def _new_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    return error


def _importable_wrapper(function: Any) -> tuple[str, str] | None:
    """Where a decorated function is found. By value, it would take its module's globals along."""
    module, name = function.__module__, getattr(function, "__qualname__", "")
    try:
        found = module != "__main__" and attrgetter(name)(sys.modules[module])
    except (KeyError, AttributeError):
        return None
    return (module, name) if getattr(found, "__wrapped__", None) is function else None


def _find(module: str, name: str) -> Any:
    __import__(module)
    return attrgetter(name)(sys.modules[module])


def _unwrap(module: str, name: str) -> Any:
    return _find(module, name).__wrapped__


def _same(value: object) -> object:
    return value


def _load_script(saved: bytes) -> object:
    return _find("torch", "jit.load")(io.BytesIO(saved))
