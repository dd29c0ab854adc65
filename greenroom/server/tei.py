"""The routes of Text Embeddings Inference (TEI), with Cohere's shape for reranking.

TEI serves one model, so its requests name none. Here a route takes the only model of its kind, or
the one named by the field `model` or by the prefix /models/{name}.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from msgspec import Meta, Raw, Struct
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from greenroom.api.encoders.handles import (
    ClassifierHandle,
    EmbedderHandle,
    EncoderHandle,
    RerankerHandle,
)
from greenroom.server.embeddings import check_finite, embed, new_request_id, text_list
from greenroom.server.errors import ErrorReply, NotFound
from greenroom.server.frontend import LARGE_VALUES, Frontend, release
from greenroom.server.http.disconnect import CancelOnDisconnect
from greenroom.server.http.json_text import read_fields
from greenroom.server.http.requests import PERMIT, read_json
from greenroom.server.http.responses import json_response
from greenroom.server.limits import MAX_TEXTS, check_prompt, check_texts
from greenroom_actors.core.errors import InvalidRequest

H = TypeVar("H", bound=EncoderHandle)
Json = dict[str, Any]
Answer = Callable[[Request, Json, str], Awaitable[object]]
"""From a request, its JSON and the id that it runs under, to its reply."""

_MODEL = "/models/{name:path}"
_PATHS = "/", "/embed", "/predict", "/rerank", "/v1/rerank", "/v2/rerank", "/info"
_KINDS = {
    EmbedderHandle: "gr.Embedder",
    RerankerHandle: "gr.Reranker",
    ClassifierHandle: "gr.Classifier",
    EncoderHandle: "gr.Embedder, gr.Reranker or gr.Classifier",
}
_ERROR_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Overloaded"}
_Positive = Annotated[int, Meta(ge=1)]


class EncoderBody(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    priority: int = 0
    truncate: bool = True
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    def options(self, request_id: str) -> Json:
        side = self.truncation_direction and self.truncation_direction.lower()
        truncate = self.truncate and (side or True)
        return {"truncate": truncate, "priority": self.priority, "request_id": request_id}


class EmbedBody(EncoderBody, kw_only=True):
    inputs: str | list[str | int | list[int]]
    prompt_name: str | None = None
    normalize: bool = True
    dimensions: _Positive | None = None
    encoding_format: Literal["float"] = "float"


class PredictParameters(Struct, forbid_unknown_fields=True):
    """Not TEI's, but `huggingface_hub` sends them."""

    top_k: _Positive | None = None
    function_to_apply: Literal["none"] | None = None


class PredictBody(EncoderBody, kw_only=True):
    inputs: str | list[str | list[str]]
    raw_scores: bool = False
    parameters: PredictParameters | None = None

    def items(self) -> tuple[list[list[str]], bool]:
        """Each text or pair, and whether they came as a batch. A flat list of two is a pair."""
        given = [self.inputs] if isinstance(self.inputs, str) else self.inputs
        texts = [text for text in given if isinstance(text, str)]
        items = [texts] if texts else [item for item in given if isinstance(item, list)]
        if 0 < len(texts) < len(given) or not all(len(item) in (1, 2) for item in items):
            raise InvalidRequest(
                'inputs must be a text, a pair ["a", "b"], or a batch such as [["a"], ["b", "c"]].'
            )
        return items, not texts


class RerankBody(EncoderBody, kw_only=True):
    query: str
    raw_scores: bool = False


class TeiRerankBody(RerankBody, kw_only=True):
    texts: list[str]
    return_text: bool = False


class CohereDocument(Struct, forbid_unknown_fields=True):
    text: str


class CohereRerankBody(RerankBody, kw_only=True):
    documents: list[str | CohereDocument]
    top_n: _Positive | None = None
    return_documents: bool = False
    max_tokens_per_doc: _Positive | None = None
    # These two are taken only with the value that says what happens anyway.
    rank_fields: list[Literal["text"]] = []
    max_chunks_per_doc: Literal[1] = 1


def serves(path: str) -> bool:
    return path in _PATHS or path.startswith("/models/")


def error_body(reply: ErrorReply) -> Json:
    """TEI's clients read `error`, and Cohere's `message`."""
    kind = _ERROR_TYPES.get(reply.status, "Validation")
    return {"error": reply.message, "error_type": kind, "message": reply.message}


class TeiRoutes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._answers: dict[str, Answer] = {
            "/embed": self._embed,
            "/predict": self._predict,
            "/v1/rerank": self._rerank,
            "/v2/rerank": self._rerank,
            "/rerank": self._rerank,
            "/": self._by_kind,
        }

    def routes(self) -> list[Route]:
        return [
            *(Route(path, partial(self._post, path), methods=["POST"]) for path in self._answers),
            Route("/info", self._info),
            Route(f"{_MODEL}/info", self._info),
            Route(f"{_MODEL}/health", self._health),
            Route(_MODEL, self._post_to_model, methods=["POST"]),
        ]

    async def _post_to_model(self, request: Request) -> Response:
        """The rest of the path is a name and then a route, unless all of it names a model."""
        path, route = request.path_params["name"], "/"
        if path not in self._frontend.engine:
            route = next(filter(path.endswith, self._answers), route)
            request.path_params["name"] = path.removesuffix(route)
        return await self._post(route, request)

    async def _post(self, route: str, request: Request) -> Response:
        document, request_id = await read_json(request, self._frontend), new_request_id()
        with CancelOnDisconnect(request.receive):
            reply = await self._answers[route](request, document, request_id)
        return json_response(reply, headers={"x-request-id": request_id})

    async def _by_kind(self, request: Request, document: Json, request_id: str) -> object:
        """`huggingface_hub` posts every task to the address that it was given."""
        if "query" in document:
            return await self._rerank(request, document, request_id)
        name = self._name(request, document.get("model"), EmbedderHandle, ClassifierHandle)
        if not isinstance(self._frontend.find(name)[1], ClassifierHandle):
            return await self._embed(request, document, request_id)
        if isinstance(text := document.get("inputs"), str):  # It expects a batch's reply.
            document["inputs"] = [[text]]
        return await self._predict(request, document, request_id)

    async def _embed(self, request: Request, document: Json, request_id: str) -> object:
        body, frontend = read_fields(document, EmbedBody), self._frontend
        embedder = self._model(request, body, EmbedderHandle)
        texts = text_list("inputs", body.inputs, frontend.limits)
        options = {"dimensions": body.dimensions, "normalize": body.normalize}
        vectors, _ = await embed(
            embedder, texts, body.prompt_name, options | body.options(request_id)
        )
        return await frontend.run(
            vectors.size > LARGE_VALUES,
            lambda: encode([Raw(encode(vector.tolist())) for vector in vectors]),
        )

    async def _predict(self, request: Request, document: Json, request_id: str) -> object:
        body, frontend = read_fields(document, PredictBody), self._frontend
        classifier = self._model(request, body, ClassifierHandle)
        (items, is_batch), asked = body.items(), body.parameters or PredictParameters()
        check_texts("inputs", [max(item, key=len) for item in items], frontend.limits)
        results = await classifier.classify(
            [item[0] if len(item) == 1 else (item[0], item[1]) for item in items],
            raw_scores=body.raw_scores or asked.function_to_apply == "none",
            **body.options(request_id),
        )

        def write() -> bytes:
            rows = []
            for labels in results:
                check_finite(classifier.name, np.array(list(labels.values())))
                row = [{"score": score, "label": label} for label, score in labels.items()]
                rows.append(encode(row[: asked.top_k]))
            return encode(list(map(Raw, rows))) if is_batch else rows[0]

        return await frontend.run(len(results) * (8 + len(results[0])) > LARGE_VALUES, write)

    async def _rerank(self, request: Request, document: Json, request_id: str) -> object:
        """Each of the three paths takes either shape, and answers in the one that came."""
        if document.get("documents") is not None:
            return await self._rerank_as_cohere(request, document, request_id)
        body = read_fields(document, TeiRerankBody)
        reranker = self._model(request, body, RerankerHandle)
        ranks, _ = await self._ranks(reranker, body, "texts", body.texts, request_id)
        return [
            {"index": at, "score": score} | ({"text": body.texts[at]} if body.return_text else {})
            for at, score in ranks
        ]

    async def _rerank_as_cohere(self, request: Request, document: Json, request_id: str) -> Json:
        body = read_fields(document, CohereRerankBody)
        reranker = self._model(request, body, RerankerHandle)
        if body.max_tokens_per_doc and body.max_tokens_per_doc < reranker.info.max_seq_len:
            raise InvalidRequest(
                f"max_tokens_per_doc cannot be below {reranker.info.max_seq_len}, where the model "
                "cuts a query with its document. Leave it out, or shorten the documents."
            )
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        ranks, tokens = await self._ranks(reranker, body, "documents", texts, request_id)
        results = [
            {"index": at, "relevance_score": score}
            | ({"document": {"text": texts[at]}} if body.return_documents else {})
            for at, score in ranks[: body.top_n]
        ]
        return {"id": request_id, "results": results, "meta": {"tokens": {"input_tokens": tokens}}}

    async def _ranks(
        self,
        reranker: RerankerHandle,
        body: RerankBody,
        field: str,
        texts: list[str],
        request_id: str,
    ) -> tuple[list[tuple[int, float]], int]:
        """Each text's index and score, best first, and the tokens that the model read."""
        check_texts(field, texts, self._frontend.limits)
        check_prompt(len(body.query), self._frontend.limits)
        encoded = await reranker.score_with_usage(
            body.query, texts, raw_scores=True, **body.options(request_id)
        )
        check_finite(reranker.name, logits := encoded.result.astype(np.float64))
        # Both protocols promise a score from 0 to 1, whatever activation the checkpoint names.
        scores = logits if body.raw_scores else np.exp(-np.logaddexp(0, -logits))
        order = np.argsort(-logits, kind="stable")
        return list(zip(order.tolist(), scores[order].tolist())), encoded.tokens

    async def _info(self, request: Request) -> Response:
        """Of the first encoder, unless the path names one."""
        name = request.path_params.get("name") or self._names(EncoderHandle)[0]
        info = self._find(name, EncoderHandle, request).info
        labels = info.labels or ("LABEL_0",)
        of_labels = {
            "id2label": {str(at): label for at, label in enumerate(labels)},
            "label2id": {label: at for at, label in enumerate(labels)},
        }
        pooling = {"pooling": ",".join(info.pooling).replace("lasttoken", "last_token")}
        kind = {"embedding": pooling} if info.kind == "embedder" else {info.kind: of_labels}
        return json_response(
            {
                "model_id": info.source,
                "model_sha": info.revision,
                "model_dtype": info.dtype,
                "served_model_name": name,
                "model_type": kind,
                "max_concurrent_requests": self._frontend.limits.max_requests,
                "max_input_length": info.max_seq_len,
                "max_batch_tokens": info.max_num_tokens,
                "max_batch_requests": info.max_batch_size,
                "max_client_batch_size": MAX_TEXTS,
                "auto_truncate": True,
                "tokenization_workers": 1,
                "version": release(),
                "sha": None,
                "docker_label": None,
            }
        )

    async def _health(self, request: Request) -> Response:
        self._frontend.check_ready(request.path_params["name"])
        return Response()

    def _model(self, request: Request, body: EncoderBody, kind: type[H]) -> H:
        return self._find(self._name(request, body.model, kind), kind, request)

    def _find(self, name: str, kind: type[H], request: Request) -> H:
        _, handle = self._frontend.find(name, permit=request.scope.get(PERMIT))
        if not isinstance(handle, kind):
            raise InvalidRequest(f"This route needs a {_KINDS[kind]}, and {name!r} is not one.")
        return handle

    def _name(self, request: Request, named: object, *kinds: type[EncoderHandle]) -> str:
        """The path comes first, since some clients always send a model of their own choosing."""
        if name := request.path_params.get("name", named):
            return str(name)
        if len(names := self._names(*kinds)) > 1:
            raise InvalidRequest(
                f'The models {names} all serve this route. Name one in the field "model", or put '
                f"/models/{names[0]} before the route."
            )
        return names[0]

    def _names(self, *kinds: type[EncoderHandle]) -> list[str]:
        handles = self._frontend.handles().items()
        if names := [name for name, handle in handles if isinstance(handle, kinds)]:
            return names
        raise NotFound(f"No {' or '.join(_KINDS[kind] for kind in kinds)} is loaded.")
