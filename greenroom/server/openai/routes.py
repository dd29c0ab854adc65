"""The routes under /v1. They raise, and the app turns an error into a response."""

import re
import time
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from greenroom.api.batched import FunctionHandle
from greenroom.api.encoders.handles import EmbedderHandle, EncoderHandle
from greenroom.api.handle import Handle
from greenroom.api.llm.handle import LLMHandle
from greenroom.server.embeddings import embed, embed_with_function, new_request_id, text_list
from greenroom.server.errors import ErrorReply, NotFound
from greenroom.server.frontend import LARGE_VALUES, Frontend
from greenroom.server.http.disconnect import CancelOnDisconnect
from greenroom.server.http.json_text import read_fields
from greenroom.server.http.requests import PERMIT, read_json
from greenroom.server.http.responses import EventStream, json_response
from greenroom.server.openai.choices import Choices
from greenroom.server.openai.replies import ChatWriter, CompletionWriter, Json, write_embeddings
from greenroom.server.openai.requests import (
    IGNORED_FIELDS,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    prompt_length,
    samplings,
)
from greenroom_actors.core.errors import InvalidRequest, too_long
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_runtime.tensors.host import Array

Body = TypeVar("Body")

_MANY = 256  # Of messages, stop strings or log-probabilities: too many to go through on the loop.
_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
# The library's errors name its own arguments. A client knows them by these names.
_HTTP_NAMES = {
    "Sampling: ": "",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "json_schema": "response_format",
    "end_id and ignore_eos": "ignore_eos",
}
_PYTHON_NAME = re.compile(rf"""(?<![\w"'`.])({"|".join(_HTTP_NAMES)})""")


def error_body(reply: ErrorReply) -> Json:
    message, code = reply.message, _ERROR_CODES.get(reply.status)
    if reply.status == 400:
        message = _PYTHON_NAME.sub(lambda found: _HTTP_NAMES[found[0]], message)
    if reply.token_limit is not None:  # LiteLLM searches for the words, LangChain for the code.
        code = "context_length_exceeded"
        asked = ""
        if tokens := reply.tokens:
            asked = (
                f" However, you requested {sum(tokens)} tokens ({tokens[0]} in the messages, "
                f"{tokens[1]} in the completion)."
            )
        message = (
            f"This model's maximum context length is {reply.token_limit} tokens.{asked} Please "
            f"reduce the length of the messages or completion. {message} ({code})"
        )
    kind = "server_error" if reply.status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class OpenAIRoutes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._created = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/embeddings", self._embeddings, methods=["POST"]),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
        ]

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self._names()))})

    async def _model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in (names := self._names()):
            raise NotFound(f"No model named {name!r} serves these routes. The models are {names}.")
        return json_response(self._card(name))

    async def _completions(self, request: Request) -> Response:
        body = await self._read(request, CompletionBody)
        return await self._generate(request, body, len(body.prompt) > LARGE_VALUES)

    async def _chat(self, request: Request) -> Response:
        body = await self._read(request, ChatBody)
        return await self._generate(request, body, len(body.messages) > _MANY)

    async def _generate(
        self, request: Request, body: ChatBody | CompletionBody, large: bool
    ) -> Response:
        frontend = self._frontend
        _, llm = frontend.find(body.model, permit=request.scope[PERMIT])
        if not isinstance(llm, LLMHandle):
            raise InvalidRequest(
                f"This route needs a language model, and model {body.model!r} is not one."
            )
        large = large or body.n * len(body.stop or ()) > _MANY
        pairs = await frontend.run(large, self._prompts_and_samplings, body)
        writer = (
            ChatWriter(body)
            if isinstance(body, ChatBody)
            else CompletionWriter(body, [prompt for prompt, _ in pairs])
        )
        choices = Choices(llm, body, pairs, writer)
        if body.stream:
            return EventStream(choices.events(), error_body)
        with CancelOnDisconnect(request.receive):
            results = await choices.results()
            large = sum(len(result.logprobs or ()) for result in results) > _MANY // 8
            return json_response(await frontend.run(large, writer.whole, results))

    def _prompts_and_samplings(self, body: ChatBody | CompletionBody) -> list[tuple[Any, Any]]:
        """Those of each choice, in the order of their indices."""
        prompts, most = body.prompts(), self._frontend.limits.max_prompt_length
        if (length := max(map(prompt_length, prompts))) > most:
            raise too_long(
                f"The prompt has {length:,} characters or token ids, and the server's "
                f"max_prompt_length is {most:,}.",
                token_limit=most,
            )
        each = samplings(body)
        return [(prompt, sampling) for prompt in prompts for sampling in each]

    async def _embeddings(self, request: Request) -> Response:
        frontend, body = self._frontend, await self._read(request, EmbeddingBody)
        endpoint, model = frontend.find(body.model, permit=request.scope[PERMIT])
        texts, request_id = text_list("input", body.input, frontend.limits), None
        vectors: Array | list[Array]
        with CancelOnDisconnect(request.receive):
            if isinstance(model, EmbedderHandle):
                options = {
                    "dimensions": body.dimensions,
                    # As OpenAI's are, a shortened vector is scaled to length 1.
                    "normalize": body.dimensions not in (None, model.info.dimensions),
                    "truncate": body.truncate is not False,
                    "priority": body.priority,
                    "request_id": (request_id := new_request_id()),
                }
                vectors, tokens = await embed(model, texts, body.prompt_name, options)
            else:  # A function has its own tokenizer, if any, so no count is known here.
                vectors, tokens = await _call_function(endpoint, model, body, texts), 0
            large = len(vectors) * len(vectors[0]) > LARGE_VALUES
            reply = await frontend.run(large, write_embeddings, body, vectors, tokens, request_id)
        return json_response(reply, headers={"x-request-id": request_id} if request_id else None)

    async def _read(self, request: Request, kind: type[Body]) -> Body:
        document = await read_json(request, self._frontend)
        large = isinstance(messages := document.get("messages"), list) and len(messages) > _MANY
        return await self._frontend.run(large, read_fields, document, kind, IGNORED_FIELDS)

    def _names(self) -> list[str]:
        kinds = LLMHandle, FunctionHandle, EncoderHandle
        return sorted(n for n, each in self._frontend.handles().items() if isinstance(each, kinds))

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "greenroom"}


async def _call_function(
    endpoint: Endpoint, model: Handle, body: EmbeddingBody, texts: list[str]
) -> list[Array]:
    if not isinstance(model, FunctionHandle):
        raise InvalidRequest(
            "This route needs a gr.Embedder or a @batched function from text to a vector, and "
            f"model {body.model!r} is neither."
        )
    if body.prompt_name is not None or body.truncate is not None:
        raise InvalidRequest(
            f"Model {body.model!r} is a function, so it takes no prompt_name or truncate."
        )
    vectors = await embed_with_function(endpoint, model, texts, body.priority)
    for vector in vectors:
        if body.dimensions not in (None, len(vector)):
            raise InvalidRequest(
                f"dimensions is {body.dimensions}, and model {body.model!r} gives {len(vector)}. "
                "Leave it out."
            )
    return vectors
