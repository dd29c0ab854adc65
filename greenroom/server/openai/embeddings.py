"""The embeddings route's work: vectors from a `@batched` function, and their reply."""

import base64
from collections.abc import Iterable
from contextlib import aclosing
from typing import Any

import numpy as np
from msgspec import Raw
from msgspec.json import encode

from greenroom.api.batched import FunctionHandle
from greenroom.server.openai.requests import EmbeddingBody
from greenroom_actors.core.errors import InvalidRequest, ModelError, Unavailable
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_runtime.tensors.host import Array

_ATTEMPTS = 3


async def call_function(
    endpoint: Endpoint, function: FunctionHandle[str, Any], body: EmbeddingBody, texts: list[str]
) -> list[Array]:
    """The texts go in a few batches at a time. If a reload comes between them, all go again."""
    caller = function.with_options(priority=body.priority)
    for _ in range(_ATTEMPTS):
        load, vectors = endpoint.scheduler, []
        async with aclosing(caller.map(texts)) as results:  # type: ignore[type-var]
            async for result in results:
                if endpoint.scheduler is not load and len(texts) > 1:
                    break
                vectors.append(_vector(result, body))
            else:
                return vectors
    raise Unavailable(f"Model {body.model!r} was reloaded {_ATTEMPTS} times during the request.")


def write_reply(body: EmbeddingBody, vectors: Iterable[Array], tokens: int) -> bytes:
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(vector, body)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return encode({"object": "list", "model": body.model, "data": data, "usage": usage})


def _encoded(vector: Array, body: EmbeddingBody) -> Raw:
    if not np.isfinite(vector).all():
        raise ModelError(f"Model {body.model!r} returned a vector that holds NaN or infinity.")
    if body.encoding_format == "base64":
        return Raw(b'"%b"' % base64.b64encode(vector.tobytes()))
    return Raw(encode(vector.tolist()))


def _vector(returned: Any, body: EmbeddingBody) -> Array:
    try:
        vector = np.asarray(returned.tolist() if hasattr(returned, "detach") else returned)
    except ValueError:  # Ragged.
        vector = np.empty(())
    if vector.ndim != 1 or not np.can_cast(vector.dtype, np.float32, "same_kind"):
        raise InvalidRequest(
            f"Model {body.model!r} is no embedding model: for a text, it returned a "
            f"{type(returned).__name__} that is not a flat vector of numbers."
        )
    if body.dimensions not in (None, len(vector)):
        raise InvalidRequest(
            f"dimensions is {body.dimensions}, and model {body.model!r} gives {len(vector)}. "
            "Leave it out."
        )
    return vector.astype("<f4")
