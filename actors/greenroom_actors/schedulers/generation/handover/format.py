"""A hand-over as bytes: a prefix, a header in JSON, and the prompt's keys and values."""

import json
import struct
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, Self

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.chat import ToolChoice
from greenroom_actors.schedulers.generation.output.results import PromptScores

VERSION = 1

_MAGIC = b"GRHANDOV"
_PREFIX = struct.Struct("<8sIIQQ")  # Magic, version, CRC-32 of the rest, and the rest's two sizes.
_ALIGNMENT = 16


@dataclass(frozen=True)
class Handover:
    """A request that `prefill` has begun. Give it as the prompt to `generate` or `stream`.

    To cross to another process, send `data`, and make `gr.Handover(data)` there.
    """

    data: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes | bytearray | memoryview):
            raise InvalidRequest(f"A Handover is made of bytes, not {type(self.data).__name__}.")
        object.__setattr__(self, "data", bytes(self.data))


class Array(Struct, frozen=True):
    dtype: Literal["|b1", "<i8", "<f4"]
    shape: list[int]
    data: bytes

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        dtype: Any = array.dtype.newbyteorder("<").str
        return cls(dtype, list(array.shape), array.astype(dtype).tobytes())

    def read(self) -> NDArray[Any]:
        try:
            return np.frombuffer(self.data, self.dtype).reshape(self.shape)
        except (ValueError, OverflowError) as error:
            damaged(f"one of its arrays cannot be read: {error}")


class FirstToken(Struct, frozen=True):
    """The first token. For a beam search, the candidates that its first beams come from."""

    tokens: list[int]
    logprobs: list[float] | None
    top: dict[int, float] | None


class Header(Struct, frozen=True, kw_only=True):
    model: dict[str, str]  # All that two engines must agree on, by its name in an error.
    prompt: list[int]  # The decoder's.
    chat: bool
    sampling: dict[str, Any]  # The fields that are not at their defaults, but for the bias.
    bias: tuple[Array, Array] | None  # Tokens and values.
    source: Array | None
    cross_mask: Array | None
    first: FirstToken
    cached_tokens: int
    adapter: str | None = None  # Its name. Its weights are in `model`.
    tool_choice: ToolChoice | None = None
    scores: PromptScores | None = None


class Prefilled(Struct, frozen=True):
    """What a request keeps of a hand-over. After a pre-emption it is copied in again."""

    cache: NDArray[np.uint8]
    cached_tokens: int


def pack(header: Header, cache: memoryview) -> Handover:
    # The standard library's JSON keeps infinities, and seeds of any size.
    text = json.dumps(msgspec.to_builtins(header), separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    checksum = zlib.crc32(cache, zlib.crc32(text))
    prefix = _PREFIX.pack(_MAGIC, VERSION, checksum, len(text), cache.nbytes)
    return Handover(b"".join([prefix, text, cache]))


def unpack(handover: Handover) -> tuple[Header, memoryview]:
    """Raises InvalidRequest."""
    data = memoryview(handover.data)
    if len(data) < _PREFIX.size or data[: len(_MAGIC)] != _MAGIC:
        raise InvalidRequest(
            f"These {len(data)} bytes are not a hand-over. Pass the `data` of what `prefill` "
            "returned, unchanged."
        )
    _, version, checksum, text_bytes, cache_bytes = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise InvalidRequest(
            f"The hand-over has format version {version}, and this greenroom reads version "
            f"{VERSION}. Run the same greenroom on both sides."
        )
    if len(data) != (size := _PREFIX.size + text_bytes + cache_bytes):
        damaged(f"it has {len(data)} bytes, and should have {size}")
    rest = data[_PREFIX.size :]
    if zlib.crc32(rest) != checksum:
        damaged("its checksum is wrong")
    try:
        header = msgspec.convert(json.loads(bytes(rest[:text_bytes])), Header, str_keys=True)
    except (ValueError, RecursionError) as error:
        damaged(f"its header cannot be read: {error}")
    return header, rest[text_bytes:]


def damaged(how: str) -> NoReturn:
    raise InvalidRequest(f"The hand-over is damaged: {how}. Prefill the request again.") from None
