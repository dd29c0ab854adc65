"""The routes under /v1. They raise, and the app turns an error into a response."""

import time
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from greenroom.api.batched import FunctionHandle
from greenroom.api.engine import Engine
from greenroom.api.llm.handle import LLMHandle
from greenroom.server.failures import Failure, NotFound
from greenroom.server.http.bodies import json_response, read_json
from greenroom.server.http.disconnect import CancelOnDisconnect
from greenroom.server.http.events import EventStream
from greenroom.server.limits import ServerLimits, check_prompt
from greenroom.server.openai import generating
from greenroom.server.openai.bodies import ChatBody, CompletionBody, EmbeddingBody, GenerationBody
from greenroom.server.openai.embedding import embed
from greenroom.server.openai.replies import ChatReply, CompletionReply, Json, Reply
from greenroom_actors.core.errors import InvalidRequest

Handle = TypeVar("Handle")

_CHAT = msgspec.json.Decoder(ChatBody)
_COMPLETION = msgspec.json.Decoder(CompletionBody)
_EMBEDDING = msgspec.json.Decoder(EmbeddingBody)

_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def openai_routes(engine: Engine, limits: ServerLimits) -> list[Route]:
    api = _Api(engine, limits)
    return [
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/v1/completions", api.completions, methods=["POST"]),
        Route("/v1/chat/completions", api.chat, methods=["POST"]),
        Route("/v1/embeddings", api.embeddings, methods=["POST"]),
    ]


def error_body(failure: Failure) -> Json:
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    code = _ERROR_CODES.get(failure.status)
    return {"error": {"message": failure.message, "type": kind, "param": None, "code": code}}


class _Api:
    def __init__(self, engine: Engine, limits: ServerLimits) -> None:
        self._engine = engine
        self._limits = limits
        self._created = int(time.time())

    async def models(self, request: Request) -> Response:
        return json_response(
            {"object": "list", "data": [self._card(name) for name in self._names()]}
        )

    async def model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in (names := self._names()):
            raise NotFound(f"No model named {name!r} serves these routes. The models are {names}.")
        return json_response(self._card(name))

    async def completions(self, request: Request) -> Response:
        body = await read_json(request, _COMPLETION, self._limits)
        return await self._generate(request, body, CompletionReply)

    async def chat(self, request: Request) -> Response:
        body = await read_json(request, _CHAT, self._limits)
        return await self._generate(request, body, ChatReply)

    async def embeddings(self, request: Request) -> Response:
        body = await read_json(request, _EMBEDDING, self._limits)
        function = self._handle(
            body.model, FunctionHandle, "a @batched function from text to a vector"
        )
        texts = body.texts()
        check_prompt(max(map(len, texts)), self._limits)
        with CancelOnDisconnect(request.receive):
            return json_response(await embed(function, body, texts))

    async def _generate(
        self, request: Request, body: GenerationBody, kind: type[Reply]
    ) -> Response:
        llm = self._handle(body.model, LLMHandle, "a language model")
        choices = body.choices()
        prompts = [prompt for prompt, _ in choices]
        check_prompt(max(map(_length, prompts)), self._limits)
        reply = kind(body, prompts, llm._tokenizer)
        if body.stream:
            return EventStream(generating.streamed(llm, body, choices, reply), error_body)
        with CancelOnDisconnect(request.receive):
            return json_response(await generating.whole(llm, body, choices, reply))

    def _handle(self, name: str, kind: type[Handle], needed: str) -> Handle:
        self._engine.running()  # While it stops, 503 and not 404.
        handle: object = self._engine[name]
        if not isinstance(handle, kind):
            raise InvalidRequest(f"This route needs {needed}, and model {name!r} is not one.")
        return handle

    def _names(self) -> list[str]:
        loaded = sorted({name for name, _ in self._engine.running().endpoints})
        handles: dict[str, object] = {name: self._engine[name] for name in loaded}
        return [name for name in loaded if isinstance(handles[name], LLMHandle | FunctionHandle)]

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "greenroom"}


def _length(prompt: Any) -> int:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        return sum(len(text) for message in prompt for text in message.values())
    return len(prompt) if isinstance(prompt, str | list) else 1
