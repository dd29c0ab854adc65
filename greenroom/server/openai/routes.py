"""The routes under /v1. They raise, and the app turns an error into a response."""

import re
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from greenroom.api.batched import FunctionHandle
from greenroom.api.encoders.handles import EmbedderHandle
from greenroom.api.llm.handle import LLMHandle
from greenroom.server.errors import ErrorReply, NotFound
from greenroom.server.frontend import LARGE_VALUES, Frontend
from greenroom.server.http.disconnect import CancelOnDisconnect
from greenroom.server.http.requests import PERMIT, read_json
from greenroom.server.http.responses import EventStream, json_response
from greenroom.server.limits import check_texts
from greenroom.server.openai import embeddings
from greenroom.server.openai.choices import Choices
from greenroom.server.openai.replies import ChatWriter, CompletionWriter, Json
from greenroom.server.openai.requests import (
    IGNORED_FIELDS,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    prompt_length,
    samplings,
)
from greenroom_actors.core.errors import InvalidRequest, too_long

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
    if reply.token_limit is not None:  # LiteLLM looks for these words, and LangChain for the code.
        code = "context_length_exceeded"
        asked = ""
        if tokens := reply.tokens:
            asked = (
                f" However, you requested {sum(tokens)} tokens ({tokens[0]} in the messages, "
                f"{tokens[1]} in the completion)."
            )
        message = (
            f"This model's maximum context length is {reply.token_limit} tokens.{asked} Please "
            f"reduce the length of the messages or completion. {message}"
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
        body = await read_json(request, self._frontend, CompletionBody, IGNORED_FIELDS)
        return await self._generate(request, body, len(body.prompt) > LARGE_VALUES)

    async def _chat(self, request: Request) -> Response:
        body = await read_json(request, self._frontend, ChatBody, IGNORED_FIELDS)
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
        frontend = self._frontend
        body = await read_json(request, frontend, EmbeddingBody, IGNORED_FIELDS)
        endpoint, model = frontend.find(body.model, permit=request.scope[PERMIT])
        if not isinstance(model, FunctionHandle | EmbedderHandle):
            raise InvalidRequest(
                f"This route needs a @batched function from text to a vector, and model "
                f"{body.model!r} is not one."
            )
        check_texts("input", texts := body.texts(), frontend.limits)
        with CancelOnDisconnect(request.receive):
            if isinstance(model, EmbedderHandle):
                done = await model.embed_with_usage(
                    texts, dimensions=body.dimensions, priority=body.priority
                )
                vectors, tokens = list(done.result), done.tokens
            else:  # A function has its own tokenizer, if any, so no count is known here.
                vectors, tokens = await embeddings.call_function(endpoint, model, body, texts), 0
            large = len(vectors) * len(vectors[0]) > LARGE_VALUES
            return json_response(
                await frontend.run(large, embeddings.write_reply, body, vectors, tokens)
            )

    def _names(self) -> list[str]:
        handles = self._frontend.handles().items()
        return sorted(n for n, handle in handles if isinstance(handle, LLMHandle | FunctionHandle))

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "greenroom"}
