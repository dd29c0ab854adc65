"""Answers the embeddings route from a `@batched` function of text."""

import base64
from contextlib import aclosing
from typing import Any

import numpy as np

from greenroom.api.batched import FunctionHandle
from greenroom.server.openai.bodies import EmbeddingBody
from greenroom.server.openai.replies import Json
from greenroom_actors.core.errors import InvalidRequest, ModelError


async def embed(function: FunctionHandle[str, Any], body: EmbeddingBody, texts: list[str]) -> Json:
    if body.priority:
        function = function.with_options(priority=body.priority)
    data: list[Json] = []
    async with aclosing(function.map(texts)) as vectors:  # type: ignore[type-var]
        async for vector in vectors:
            embedding = _encoded(vector, body)
            data.append({"object": "embedding", "index": len(data), "embedding": embedding})
    # The function has its own tokenizer, if any, so no count is known here.
    usage = {"prompt_tokens": 0, "total_tokens": 0}
    return {"object": "list", "model": body.model, "data": data, "usage": usage}


def _encoded(returned: Any, body: EmbeddingBody) -> str | list[float]:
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
    vector = vector.astype("<f4")
    if not np.isfinite(vector).all():
        raise ModelError(f"Model {body.model!r} returned a vector that holds NaN or infinity.")
    if body.encoding_format == "base64":
        return base64.b64encode(vector.tobytes()).decode()
    return list(vector.tolist())
