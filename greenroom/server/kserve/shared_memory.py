"""The regions of system shared memory that clients have registered.

A region is read and written as a file, and never mapped: a client that shrank a mapped one would
kill the server with SIGBUS. An input is copied, so its client cannot change it under the model.
"""

import os
import re
import stat
from io import FileIO
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct

from greenroom.api.engine import Engine
from greenroom.server.errors import NotFound
from greenroom.server.kserve.calls import MAX_NAME_LENGTH, SharedRange
from greenroom.triton.errors import AlreadyExists
from greenroom_actors.core.errors import InvalidRequest, QueueFull

MAX_REGIONS = 512  # Each holds a file open.

_FOLDER = "/dev/shm"
_KEY = re.compile(r"/*([^/\0]{1,255})")


class _Region(Struct, frozen=True):
    key: str
    offset: int
    byte_size: int
    file: FileIO


class SharedRegions:
    """An engine's, whichever of its servers a client calls. Only the loop touches them."""

    def __init__(self) -> None:
        self._regions: dict[str, _Region] = {}

    def __del__(self) -> None:
        self.unregister("")

    def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise InvalidRequest(f"A region's name needs 1 to {MAX_NAME_LENGTH} characters.")
        if name in self._regions:
            raise AlreadyExists(f"shared memory region {name!r} already in manager. Unregister it.")
        if len(self._regions) >= MAX_REGIONS:
            raise QueueFull(f"The server has {MAX_REGIONS} regions, its limit. Unregister some.")
        file, size = _open(key)
        if offset + byte_size > size:
            file.close()
            raise InvalidRequest(
                f"failed to register shared memory region {name!r}: {key!r} holds {size:,} bytes, "
                f"fewer than its offset and byte_size, {offset + byte_size:,}."
            )
        self._regions[name] = _Region(key, offset, byte_size, file)

    def unregister(self, name: str) -> None:
        """With no name, all of them. A name that is not registered is no error."""
        for each in [name] if name else list(self._regions):
            if (region := self._regions.pop(each, None)) is not None:
                region.file.close()

    def status(self, name: str) -> list[dict[str, Any]]:
        if name and name not in self._regions:
            raise NotFound(f"Unable to find system shared memory region: {name!r:.300}")
        return [
            {
                "name": each,
                "key": region.key,
                "offset": region.offset,
                "byte_size": region.byte_size,
            }
            for each, region in self._regions.items()
            if name in ("", each)
        ]

    def read(self, part: SharedRange) -> bytes:
        descriptor, start = self.locate(part)
        if len(data := os.pread(descriptor, part.byte_size, start)) < part.byte_size:
            raise InvalidRequest(f"The region {part.region!r} has shrunk since it was registered.")
        return data

    def write(self, output: str, part: SharedRange, data: bytes) -> None:
        descriptor, start = self.locate(part)
        if len(data) > part.byte_size:
            raise InvalidRequest(
                f"shared memory size specified with the request for output {output!r} "
                f"({part.byte_size} bytes) should be at least {len(data)} bytes to hold the results"
            )
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.pwrite(descriptor, rest, start + len(data) - len(rest)) :]
        except OSError as error:
            problem = f"The region {part.region!r} cannot be written: {error.strerror}."
            raise InvalidRequest(problem) from None

    def locate(self, part: SharedRange) -> tuple[int, int]:
        """The file's descriptor, and where the part begins in it."""
        if (region := self._regions.get(part.region)) is None:
            raise InvalidRequest(f"Unable to find shared memory region: {part.region!r:.300}")
        if part.offset + part.byte_size > region.byte_size:
            raise InvalidRequest(
                f"Invalid offset + byte size for shared memory region: {part.region!r}. They come "
                f"to {part.offset + part.byte_size:,}, and it holds {region.byte_size:,} bytes."
            )
        return region.file.fileno(), region.offset + part.offset


_of_engines: WeakKeyDictionary[Engine, SharedRegions] = WeakKeyDictionary()


def regions_of(engine: Engine) -> SharedRegions:
    return _of_engines.setdefault(engine, SharedRegions())


def _open(key: str) -> tuple[FileIO, int]:
    """As `shm_open` does on Linux: a key names a file directly in the folder, and no link."""
    problem = "a key is a name, with no slash after its start"
    if found := _KEY.fullmatch(key):
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            file = FileIO(os.open(f"{_FOLDER}/{found[1]}", flags), "r+")
        except (OSError, ValueError) as error:
            problem = getattr(error, "strerror", "it is no file's name")
        else:
            if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                return file, status.st_size
            file.close()
            problem = "it is not shared memory"
    raise InvalidRequest(f"Unable to open shared memory region: {key!r:.300} ({problem}).")
