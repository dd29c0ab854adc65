"""The response cache, and the requests that wait for an identical one to finish."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from greenroom_actors.core.request import InputSpec, Request
from greenroom_actors.core.response import Response, respond, respond_marked
from greenroom_runtime.tensors.host import Array, Tensor, as_bytes, as_tensor, byte_size, send_home

MAX_HASHED_BYTES = 16 * 2**20  # Hashing runs on the loop, at about a millisecond a megabyte.
_ENTRY_OVERHEAD_BYTES = 512


class CachedResponse(Struct, frozen=True, gc=False):
    outputs: dict[str, Array]
    parameters: Mapping[str, bool | int | str]


class Flight(Struct, eq=False):
    """One run that identical requests share. The leader is the one in the queue."""

    key: bytes
    level: int
    leader: Request
    followers: dict[Request, None] = {}


class Cache:
    """Each load of a model has its own, so an answer never outlives the weights that gave it."""

    def __init__(self, max_bytes: int) -> None:
        self.nbytes = 0
        self.flights: dict[tuple[bytes, int], Flight] = {}
        self.members: dict[Request, Flight] = {}
        self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, tuple[CachedResponse, int]] = OrderedDict()

    def get(self, key: bytes) -> CachedResponse | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: bytes, cached: CachedResponse) -> None:
        nbytes = _ENTRY_OVERHEAD_BYTES + sum(map(byte_size, cached.outputs.values()))
        nbytes += sum(len(name) + len(str(value)) for name, value in cached.parameters.items())
        if nbytes > self._max_bytes or key in self._entries:
            return
        self._entries[key] = cached, nbytes
        self.nbytes += nbytes
        while self.nbytes > self._max_bytes:
            self.nbytes -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        self.flights.clear()
        self.members.clear()
        self._entries.clear()
        self.nbytes = 0


def cache_key(payload: Mapping[str, Tensor] | Struct, spec: InputSpec, salt: bytes) -> bytes | None:
    """None for a request that is too large to hash, or has tensors that are not host arrays."""
    if not spec.plain or spec.nbytes > MAX_HASHED_BYTES:
        return None
    if isinstance(payload, Struct):
        return hashlib.sha256(repr((payload, salt)).encode()).digest()
    names = sorted(payload)
    shapes = [(name, payload[name].dtype.name, payload[name].shape) for name in names]
    digest = hashlib.sha256(repr((shapes, spec.outputs and sorted(spec.outputs), salt)).encode())
    for name in names:
        array = payload[name]
        assert isinstance(array, np.ndarray)
        if array.dtype.hasobject:
            for item in array.flat:
                digest.update(len(item).to_bytes(8, "little") + item)
        else:
            digest.update(as_bytes(array).data)
    return digest.digest()


def copy_outputs(response: Response) -> CachedResponse:
    outputs = {name: np.array(as_tensor(value)) for name, value in response.items()}
    return CachedResponse(outputs, response.parameters)


def respond_from(cached: CachedResponse, request: Request) -> Response:
    made = respond_marked(request, cached.parameters) if cached.parameters else respond(request)
    for name, array in cached.outputs.items():
        made[name] = send_home(array.copy(), request.spec.home)
    return made
