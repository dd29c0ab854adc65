"""Reads and writes trace files."""

import gzip
import json
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec

from greenroom.observe.tracefile.format import FORMAT, VERSION, SavedTrace
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.text import decode_text

MAX_BYTES = 2**30

_PIECE_BYTES = 2**20


class TraceFileError(ConfigError):
    """A file cannot be read as a trace."""


class _Header(msgspec.Struct):
    format: Any = None
    version: Any = None


def to_json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=_plain_scalar)
    except UnicodeEncodeError:  # A name or an id holds half of a surrogate pair.
        plain = msgspec.to_builtins(value, enc_hook=_plain_scalar)
        return json.dumps(plain, ensure_ascii=False).encode(errors="replace")


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """A name that ends in .gz is compressed. A failed write leaves an older file as it was."""
    target = Path(path)
    if target.suffix.lower() == ".gz":
        content = gzip.compress(content, compresslevel=1)
    if target.exists() and not target.is_file():  # Such as a pipe, which must not be replaced.
        target.write_bytes(content)
        return
    target = target.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        if target.exists():  # One that its owner has made private stays so.
            partial.touch(target.stat().st_mode & 0o777 | 0o200)
        partial.write_bytes(content)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def refuse_overwriting(trace_path: str, flag: str, out: str) -> None:
    if os.path.exists(out) and os.path.samefile(trace_path, out):
        raise ConfigError(f"{out} is the trace itself. Give {flag} another name.")


def save(trace: SavedTrace, path: str | os.PathLike[str]) -> None:
    write_whole(path, to_json(trace))


def load(path: str | os.PathLike[str]) -> SavedTrace:
    """Raises TraceFileError, whatever is wrong."""
    name = os.fspath(path)
    remedy = "engine.save_trace(path) writes one."
    try:
        content = _read(name)
        header = msgspec.json.decode(content, type=_Header)
    except OSError as error:
        raise TraceFileError(f"Cannot read {name}: {error.strerror or error}.") from None
    except (msgspec.DecodeError, UnicodeError, EOFError, zlib.error, RecursionError) as error:
        raise TraceFileError(f"{name} is not a whole greenroom trace ({error}). {remedy}") from None
    if header.format != FORMAT:
        raise TraceFileError(f"{name} is JSON, but not a greenroom trace. {remedy}")
    if header.version != VERSION:
        raise TraceFileError(
            f"{name} is a trace of version {header.version!r}, and this greenroom reads version "
            f"{VERSION}. Open it with the greenroom that saved it, or a later one."
        )
    try:
        trace = msgspec.json.decode(content, type=SavedTrace)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise TraceFileError(f"{name} is damaged: {error}.") from None
    if missing := _missing(trace):
        raise TraceFileError(f"{name} is damaged: it refers to {missing}, which it does not hold.")
    return trace


def _plain_scalar(value: Any) -> Any:
    """A config or an id may be given as NumPy's scalars, or as a subclass such as an enum."""
    if isinstance(value, str):
        return str(value)
    return int(value) if isinstance(value, Integral) else float(value)


def _read(name: str) -> str:
    with open(name, "rb") as file:
        zipped = file.peek(2)[:2] == b"\x1f\x8b"
        source, content = gzip.GzipFile(fileobj=file) if zipped else file, bytearray()
        while piece := source.read(_PIECE_BYTES):  # One read would claim all of MAX_BYTES.
            content += piece
            if len(content) > MAX_BYTES:
                raise TraceFileError(f"{name} holds more than {MAX_BYTES:,} bytes, the limit.")
    return decode_text(content)


def _missing(trace: SavedTrace) -> str | None:
    batches = [*trace.earlier_batches, *trace.batches]
    requests = [*trace.earlier_requests, *trace.requests]
    memories = trace.memories.values()
    refusals = [*trace.refusals, *(each for memory in memories for each in memory.refused)]
    forms = {entry.form for entry in requests} | {entry.form for entry in refusals}
    ran = {number for entry in requests for number in (entry.batch, entry.first_batch)}
    ran.update(number for memory in memories for number in memory.running)
    kept = {story.request for memory in memories for story in (*memory.slowest, *memory.failed)}
    kept.update(number for memory in memories for number in (*memory.sample, *memory.live))
    kept.update(number for memory in memories for own in memory.levels.values() for number in own)
    checks: list[tuple[str, Iterable[object]]] = [
        ("form", forms - {None, *range(len(trace.forms))}),
        ("batch", (ran | {b.retry_of for b in batches}) - {None, *(b.number for b in batches)}),
        ("a batch before", {b.number for b in batches if (b.retry_of or 0) >= b.number}),
        ("request", kept - {entry.number for entry in requests}),
        ("the memory of", {model.key for model in trace.models} - trace.memories.keys()),
    ]
    return next((f"{what} {first!r}" for what, absent in checks for first in absent), None)
