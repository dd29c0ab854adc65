"""The handles through which callers use a loaded text encoder.

A list is split into a few requests, which are all admitted before the call first waits. So it
meets the model's limits as one call, and one load answers it, even across a swap.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from itertools import islice
from typing import Any, Generic, TypedDict, TypeVar, Unpack, cast, overload

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from greenroom.api.handle import Handle, SyncHandle
from greenroom.api.map import ordered_map
from greenroom.api.sync import blocking, blocking_map
from greenroom.backends.encoder import head
from greenroom.backends.encoder.tokenizer import Text
from greenroom.backends.encoder.validator import EncoderInfo, Texts, TextValidator, Truncate
from greenroom_actors.batcher.admission import Admission
from greenroom_actors.config import DynamicBatching, ModelConfig
from greenroom_actors.config.checks import is_whole
from greenroom_actors.core.errors import Error, InvalidRequest, Unavailable
from greenroom_actors.core.request import Options, Request, RequestId, make_options
from greenroom_actors.core.response import Response

T = TypeVar("T")
Floats = NDArray[np.float32]
Labels = dict[str, float]

_MOST_AT_ONCE = 1024  # Requests. To admit more in one go would hold the loop.


class EncodeOptions(TypedDict, total=False):
    truncate: Truncate
    priority: int
    queue_timeout: float | None
    request_id: RequestId | None
    cache_salt: str | bytes


class ScoreOptions(EncodeOptions, total=False):
    prompt: str | None
    raw_scores: bool


class ClassifyOptions(EncodeOptions, total=False):
    raw_scores: bool


class EmbedOptions(EncodeOptions, total=False):
    prompt: str | None
    dimensions: int | None
    normalize: bool


class Encoded(Struct, Generic[T], frozen=True):
    """A call's result, with what it took."""

    result: T
    tokens: int  # That the model read, with prompts and special tokens.
    truncated: int  # How many texts were cut.
    request_id: RequestId | None  # For `engine.explain`. An empty list has none.


class EncoderHandle(Handle):
    """What the three kinds share. Each stays valid when its model is reloaded.

    Every call takes `truncate`, `priority`, `queue_timeout`, `request_id` and `cache_salt`.
    Cancelling a call takes its texts out of the queue. It raises InvalidRequest, QueueFull,
    QueueTimeout, ModelError or Unavailable.
    """

    _option_names: frozenset[str]

    @property
    def info(self) -> EncoderInfo:
        return self._validator.info

    @property
    def config(self) -> ModelConfig:
        return self._endpoint.scheduler.config

    @property
    def _validator(self) -> TextValidator:
        if not isinstance(validator := self._endpoint.scheduler.validator, TextValidator):
            raise Unavailable(self._endpoint.closed)  # A stopped model keeps no tokenizer.
        return validator

    def _finisher(self, validator: TextValidator, asked: Mapping[str, Any]) -> Callable[[Any], Any]:
        """Check a call's own options. Gives what turns the model's rows into its results."""
        raise NotImplementedError

    def _options(self, asked: Mapping[str, Any]) -> Options | None:
        if not asked:
            return None
        if unknown := asked.keys() - self._option_names:
            raise TypeError(f"The options are {sorted(self._option_names)}, not {sorted(unknown)}.")
        return make_options(
            asked.get("request_id"),
            asked.get("priority", 0),
            asked.get("queue_timeout"),
            cache_salt=asked.get("cache_salt", b""),
        )

    async def _one(self, text: Text, asked: Mapping[str, Any]) -> Encoded[Any]:
        options, endpoint = self._options(asked), self._endpoint
        finish = self._finisher(self._validator, asked)
        request = endpoint.scheduler.submit(_texts((text,), asked), options)
        try:
            response: Response = await request.reply  # type: ignore[misc]
        except BaseException:
            endpoint.cancel(request)
            raise
        ((tokens, _, truncated),) = response["counts"].tolist()
        return Encoded(finish(response["rows"])[0], tokens, truncated, response.id)

    async def _many(self, items: Sequence[Any], asked: Mapping[str, Any]) -> Encoded[Any]:
        options = self._options(asked)
        while True:
            validator, config = self._validator, self.config
            finish, info = self._finisher(validator, asked), validator.info
            validator.check(_texts((), asked), options)
            # The cache answers whole requests, so with one each text goes alone.
            runs = validator.runs(items, 1 if config.response_cache else info.max_batch_size)
            rows = np.empty((len(items), info.max_dimensions), np.float32)
            counts = np.empty((len(items), 3), np.int32)
            request_id, at_once = None, _most_at_once(config, options)
            while (window := list(islice(runs, at_once))) and validator is self._validator:
                requests = [_texts(tuple(items[run]), asked, run.start) for run in window]
                for run, response in zip(window, await self._all(requests, options)):
                    rows[run], counts[run] = response["rows"], response["counts"]
                    request_id = response.id
            if not window:  # Otherwise the model was swapped, in a list too long to go at once.
                tokens, _, truncated = counts.sum(axis=0).tolist()
                return Encoded(finish(rows), tokens, truncated, request_id)

    async def _all(self, texts: list[Texts], options: Options | None) -> list[Response]:
        """The last request waits longest, so it carries the call's id."""
        endpoint, unnamed = self._endpoint, options and replace(options, request_id=None)
        calls: list[tuple[Request, Any]] = []
        try:
            for own in texts:
                request = endpoint.scheduler.submit(own, options if own is texts[-1] else unnamed)
                calls.append((request, request.reply))
            return [await reply for _, reply in calls]
        except BaseException:
            for request, reply in calls:
                endpoint.cancel(request)
                if reply.done() and not reply.cancelled():
                    reply.exception()  # Keeps asyncio from logging an error that no one wanted.
            raise

    async def _map(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        asked: Mapping[str, Any],
        return_exceptions: bool,
    ) -> AsyncGenerator[Any, None]:
        if isinstance(items, str) or asked.get("request_id") is not None:
            raise InvalidRequest("map takes many texts, so neither one string nor a request_id.")
        options, finishers = self._options(asked), deque[Callable[[Any], Any]]()

        def request(item: Any) -> Texts:
            finishers.append(self._finisher(self._validator, asked))  # Of the load that answers it.
            return _texts((item,), asked)

        requests: Iterable[Texts] | AsyncIterable[Texts] = (
            (request(item) async for item in items)
            if isinstance(items, AsyncIterable)
            else map(request, items)
        )
        responses = ordered_map(self._endpoint, requests, options, return_exceptions)
        async with aclosing(responses):
            async for response in responses:
                finish = finishers.popleft()
                yield response if isinstance(response, Error) else finish(response["rows"])[0]


class EmbedderHandle(EncoderHandle):
    """What `engine.load` returns for a `gr.Embedder`."""

    _option_names = EmbedOptions.__optional_keys__

    async def embed(self, texts: str | Iterable[str], **options: Unpack[EmbedOptions]) -> Floats:
        """A text's vector, or for a list of texts an array of [texts, dimensions].

        `prompt` names one of the checkpoint's prompts. `dimensions` keeps the start of each vector,
        and `normalize=True` then scales it to length 1.
        """
        return (await self.embed_with_usage(texts, **options)).result

    async def embed_with_usage(
        self, texts: str | Iterable[str], **options: Unpack[EmbedOptions]
    ) -> Encoded[Floats]:
        if isinstance(texts, str):
            return await self._one(texts, options)
        return await self._many(_listed(texts, "texts"), options)

    def map(
        self,
        texts: Iterable[str] | AsyncIterable[str],
        *,
        return_exceptions: bool = False,
        **options: Unpack[EmbedOptions],
    ) -> AsyncGenerator[Floats, None]:
        """Vectors in order, with a few batches in flight.

        An error is raised in its place, or with `return_exceptions=True` given in it.
        """
        return self._map(texts, options, return_exceptions)

    @property
    def sync(self) -> SyncEmbedderHandle:
        """The same calls, blocking, for any thread but the loop's own."""
        return SyncEmbedderHandle(self)

    def _finisher(self, validator: TextValidator, asked: Mapping[str, Any]) -> Callable[[Any], Any]:
        info = validator.info
        if (size := asked.get("dimensions")) is None:
            size = info.dimensions
        elif not is_whole(size, 1) or size > info.max_dimensions:
            raise InvalidRequest(
                f"dimensions must be a whole number from 1 to {info.max_dimensions}, not {size!r}."
            )
        scale = head.normalize if asked.get("normalize") else np.ascontiguousarray
        return lambda rows: scale(rows[:, :size])


class RerankerHandle(EncoderHandle):
    """What `engine.load` returns for a `gr.Reranker`."""

    _option_names = ScoreOptions.__optional_keys__

    async def score(
        self, query: str, documents: Iterable[str], **options: Unpack[ScoreOptions]
    ) -> Floats:
        """A score for each document, in the order given.

        With `raw_scores=True` they are logits, before the checkpoint's activation.
        """
        return (await self.score_with_usage(query, documents, **options)).result

    async def score_with_usage(
        self, query: str, documents: Iterable[str], **options: Unpack[ScoreOptions]
    ) -> Encoded[Floats]:
        if not isinstance(query, str):
            raise InvalidRequest(f"The query must be a string, not {type(query).__name__}.")
        pairs = [(query, document) for document in _listed(documents, "documents")]
        return await self._many(pairs, options)

    @property
    def sync(self) -> SyncRerankerHandle:
        """The same calls, blocking, for any thread but the loop's own."""
        return SyncRerankerHandle(self)

    def _finisher(self, validator: TextValidator, asked: Mapping[str, Any]) -> Callable[[Any], Any]:
        activation = head.identity if asked.get("raw_scores") else validator.activation
        return lambda rows: activation(rows)[:, 0]


class ClassifierHandle(EncoderHandle):
    """What `engine.load` returns for a `gr.Classifier`."""

    _option_names = ClassifyOptions.__optional_keys__

    @overload
    async def classify(self, texts: str, **options: Unpack[ClassifyOptions]) -> Labels: ...  # type: ignore[overload-overlap]
    @overload
    async def classify(
        self, texts: Iterable[Text], **options: Unpack[ClassifyOptions]
    ) -> list[Labels]: ...
    async def classify(self, texts: Any, **options: Unpack[ClassifyOptions]) -> Any:
        """A text's labels with their probabilities, likeliest first, or a list of those for a list.

        An item of a list may be a tuple of two texts. With `raw_scores=True` the values are logits.
        """
        return (await self.classify_with_usage(texts, **options)).result

    async def classify_with_usage(
        self, texts: str | Iterable[Text], **options: Unpack[ClassifyOptions]
    ) -> Encoded[Any]:
        if isinstance(texts, str):
            return await self._one(texts, options)
        return await self._many(_listed(texts, "texts"), options)

    def map(
        self,
        texts: Iterable[Text] | AsyncIterable[Text],
        *,
        return_exceptions: bool = False,
        **options: Unpack[ClassifyOptions],
    ) -> AsyncGenerator[Labels, None]:
        """Labels in order, with a few batches in flight.

        An error is raised in its place, or with `return_exceptions=True` given in it.
        """
        return self._map(texts, options, return_exceptions)

    @property
    def sync(self) -> SyncClassifierHandle:
        """The same calls, blocking, for any thread but the loop's own."""
        return SyncClassifierHandle(self)

    def _finisher(self, validator: TextValidator, asked: Mapping[str, Any]) -> Callable[[Any], Any]:
        activation = head.identity if asked.get("raw_scores") else validator.activation
        labels = validator.info.labels
        return lambda rows: [
            dict(sorted(zip(labels, scores), key=lambda label: -label[1]))
            for scores in activation(rows).tolist()
        ]


H_co = TypeVar("H_co", bound=EncoderHandle, covariant=True)


class SyncEncoderHandle(SyncHandle[H_co]):
    @property
    def info(self) -> EncoderInfo:
        return self._target.info


class SyncEmbedderHandle(SyncEncoderHandle[EmbedderHandle]):
    embed = blocking(EmbedderHandle.embed)
    embed_with_usage = blocking(EmbedderHandle.embed_with_usage)
    map = blocking_map(EmbedderHandle.map)


class SyncRerankerHandle(SyncEncoderHandle[RerankerHandle]):
    score = blocking(RerankerHandle.score)
    score_with_usage = blocking(RerankerHandle.score_with_usage)


class SyncClassifierHandle(SyncEncoderHandle[ClassifierHandle]):
    @overload
    def classify(self, texts: str, **options: Unpack[ClassifyOptions]) -> Labels: ...  # type: ignore[overload-overlap]
    @overload
    def classify(
        self, texts: Iterable[Text], **options: Unpack[ClassifyOptions]
    ) -> list[Labels]: ...
    def classify(self, texts: Any, **options: Unpack[ClassifyOptions]) -> Any:
        return self.run(lambda handle: handle.classify(texts, **options))

    classify_with_usage = blocking(ClassifierHandle.classify_with_usage)
    map = blocking_map(ClassifierHandle.map)


def _texts(items: tuple[Any, ...], asked: Mapping[str, Any], start: int | None = None) -> Texts:
    return Texts(items, asked.get("prompt"), asked.get("truncate", True), start)


def _listed(items: Any, name: str) -> list[Any]:
    if isinstance(items, str | bytes | Mapping | set) or not isinstance(items, Iterable):
        raise InvalidRequest(f"{name} must be a list of strings, not {type(items).__name__}.")
    return list(items)


def _most_at_once(config: ModelConfig, options: Options | None) -> int:
    """A list that is longer than its queue goes in parts, or it could never be admitted."""
    admission = Admission(cast(DynamicBatching, config.dynamic_batching))
    room = admission.most_at_once(admission.level(options), config.max_pending_requests)
    return min(_MOST_AT_ONCE, room)
