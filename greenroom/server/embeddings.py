"""Vectors for a request's texts, for OpenAI's route and TEI's. One load of the model gives all."""

import secrets
from contextlib import aclosing
from typing import Any

import numpy as np

from greenroom.api.batched import FunctionHandle
from greenroom.api.encoders.handles import EmbedderHandle
from greenroom.server.limits import ServerLimits, check_texts
from greenroom_actors.core.errors import InvalidRequest, ModelError, Unavailable
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_runtime.tensors.host import Array

_ATTEMPTS = 3


def new_request_id() -> str:
    return f"req-{secrets.token_hex(12)}"


def text_list(field: str, given: str | list[Any], limits: ServerLimits) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequest(
            f"{field} must be text, since the model has a tokenizer of its own. For LangChain's "
            "OpenAIEmbeddings, pass check_embedding_ctx_length=False."
        )
    check_texts(field, texts, limits)
    return texts


def check_finite(model: str, values: Array) -> None:
    """JSON has no way to write the others."""
    if not np.isfinite(values).all():
        raise ModelError(f"Model {model!r} returned NaN or infinity.")


async def embed(
    embedder: EmbedderHandle, texts: list[str], prompt_name: str | None, options: dict[str, Any]
) -> tuple[Array, int]:
    """The vectors, and the tokens that the model read."""
    if prompt_name is not None and prompt_name not in (prompts := embedder.info.prompts):
        raise InvalidRequest(
            f"prompt_name must be one of the model's prompts, {list(prompts)}, not "
            f"{prompt_name!r:.80}. For any other prompt, put it in front of the text."
        )
    given = texts[0] if len(texts) == 1 else texts  # One text takes a shorter path than a list.
    encoded = await embedder.embed_with_usage(given, prompt=prompt_name, **options)
    check_finite(embedder.name, encoded.result)
    return np.atleast_2d(encoded.result), encoded.tokens


async def embed_with_function(
    endpoint: Endpoint, function: FunctionHandle[str, Any], texts: list[str], priority: int
) -> list[Array]:
    """The texts go in a few batches at a time. If a reload comes between them, all go again."""
    caller = function.with_options(priority=priority)
    for _ in range(_ATTEMPTS):
        load, vectors = endpoint.scheduler, []
        async with aclosing(caller.map(texts)) as results:
            async for result in results:
                if endpoint.scheduler is not load and len(texts) > 1:
                    break
                vectors.append(_vector(function.name, result))
            else:
                return vectors
    raise Unavailable(f"Model {function.name!r} was reloaded {_ATTEMPTS} times in one request.")


def _vector(model: str, returned: Any) -> Array:
    try:
        vector = np.asarray(returned.tolist() if hasattr(returned, "detach") else returned)
    except ValueError:  # Ragged.
        vector = np.empty(())
    if vector.ndim != 1 or not np.can_cast(vector.dtype, np.float32, "same_kind"):
        raise InvalidRequest(
            f"Model {model!r} is no embedding model: for a text, it returned a "
            f"{type(returned).__name__} that is not a flat vector of numbers."
        )
    check_finite(model, vector := vector.astype(np.float32))
    return vector
