"""What a server takes from its clients, and how much of it at once."""

from collections.abc import Collection, Sized
from dataclasses import dataclass, fields

from greenroom.server.errors import TooLarge
from greenroom_actors.config.checks import Fields
from greenroom_actors.core.errors import InvalidRequest, QueueFull

MAX_TEXTS = 2048


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """The limits of `inference_app` and `grpc_server`; docs/reference/routes.md describes each."""

    max_body_bytes: int = 64 * 2**20
    max_tensor_bytes: int = 64 * 2**20
    max_values: int = 2**22
    max_nesting: int = 64
    max_prompt_length: int = 2**20
    max_audio_seconds: float = 3600
    max_requests: int = 4096
    max_held_bytes: int = 2**30
    max_connections: int = 8192
    body_timeout: float = 60
    idle_timeout: float = 75  # Longer than load balancers wait, so that they close first.

    def __post_init__(self) -> None:
        checks = Fields(self)
        for field in fields(self):
            if field.type is int:
                checks.whole(field.name, 1)
            else:
                checks.seconds(field.name)
                checks.positive(field.name)
        if self.max_nesting > 256:
            checks.refuse(f"max_nesting is {self.max_nesting}, and the most is 256")
        if self.max_body_bytes >= 2**31:
            checks.refuse(f"max_body_bytes is {self.max_body_bytes}, and must be below 2 GiB")
        if self.max_held_bytes < self.max_body_bytes:
            checks.refuse(
                f"max_held_bytes ({self.max_held_bytes}) is below max_body_bytes "
                f"({self.max_body_bytes}), so the largest body could never be taken"
            )


def check_prompt(length: int, limits: ServerLimits) -> None:
    """`length` counts characters, or token ids."""
    if length > limits.max_prompt_length:
        raise TooLarge(
            f"The prompt's length is {length:,}, and max_prompt_length is "
            f"{limits.max_prompt_length:,}. Shorten it, or raise the limit."
        )


def check_texts(field: str, texts: Collection[Sized], limits: ServerLimits) -> None:
    """Those of one request to embed, rank or classify."""
    if not 0 < len(texts) <= MAX_TEXTS:
        raise InvalidRequest(f"{field} has {len(texts)} texts. Send 1 to {MAX_TEXTS} at a time.")
    check_prompt(max(map(len, texts)), limits)


@dataclass(slots=True)
class ModelShare:
    requests: int = 0
    nbytes: int = 0


class Capacity:
    """The requests that one server has in hand, and the bytes that they came in."""

    def __init__(self, limits: ServerLimits) -> None:
        self.limits = limits
        self.requests = 0
        self.nbytes = 0
        self.shares: dict[str, ModelShare] = {}

    def hold(self, nbytes: int) -> None:
        if self.nbytes + nbytes > self.limits.max_held_bytes:
            raise QueueFull(
                f"The server's requests hold {self.nbytes:,} bytes, and max_held_bytes is "
                f"{self.limits.max_held_bytes:,}. Try again later, or raise the limit."
            )
        self.nbytes += nbytes


class RequestPermit:
    """One request's share of a server's capacity. Taking more than there is raises QueueFull."""

    __slots__ = ("_capacity", "_model", "_nbytes")

    def __init__(self, capacity: Capacity) -> None:
        if capacity.requests >= capacity.limits.max_requests:
            raise QueueFull(
                f"The server has {capacity.requests:,} requests in hand, which is max_requests. "
                "Try again later, or raise the limit."
            )
        capacity.requests += 1
        self._capacity = capacity
        self._nbytes = 0
        self._model: str | None = None

    def add(self, nbytes: int) -> None:
        self._capacity.hold(nbytes)
        self._nbytes += nbytes

    def assign(self, model: str) -> None:
        """Count the request towards a model that shares the server. Call it after the last `add`.

        A model may hold three times what is still free. So one that is overloaded stops at three
        quarters of the server, two at six sevenths, and an idle one finds room.
        """
        capacity, limits = self._capacity, self._capacity.limits
        if (share := capacity.shares.get(model)) is None:
            share = capacity.shares[model] = ModelShare()
        free_requests = limits.max_requests - capacity.requests
        free_bytes = limits.max_held_bytes - capacity.nbytes
        if share.requests > 3 * free_requests or share.nbytes > 3 * free_bytes:
            raise QueueFull(
                f"Model {model!r} has {share.requests:,} requests of {share.nbytes:,} bytes in "
                "hand, and the rest of max_requests and max_held_bytes is kept for other models. "
                "Try again later, or raise the limits."
            )
        share.requests += 1
        share.nbytes += self._nbytes
        self._model = model

    def release(self) -> None:
        capacity = self._capacity
        capacity.requests -= 1
        capacity.nbytes -= self._nbytes
        if self._model is not None:
            share = capacity.shares[self._model]
            share.requests -= 1
            share.nbytes -= self._nbytes
            if not share.requests:
                del capacity.shares[self._model]
