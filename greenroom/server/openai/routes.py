"""The routes under /v1, and vLLM's two for tokens. They raise, and the app answers an error."""

import time
from functools import partial
from typing import Any, TypeVar

from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from greenroom.api.batched import FunctionHandle
from greenroom.api.encoders.handles import EmbedderHandle, EncoderHandle
from greenroom.api.handle import Handle
from greenroom.api.llm.handle import LLMHandle
from greenroom.server.embeddings import embed, embed_with_function, new_request_id, text_list
from greenroom.server.errors import NotFound
from greenroom.server.frontend import LARGE_VALUES, Frontend
from greenroom.server.http.disconnect import CancelOnDisconnect
from greenroom.server.http.json_text import read_fields
from greenroom.server.http.request_log import DETAILS
from greenroom.server.http.requests import PERMIT, read_json
from greenroom.server.http.responses import EventStream, json_response
from greenroom.server.limits import ServerLimits, check_prompt
from greenroom.server.openai.adapters import adapter_names, find_adapter
from greenroom.server.openai.audio import AudioRoutes
from greenroom.server.openai.choices import Choices
from greenroom.server.openai.errors import error_body
from greenroom.server.openai.replies import (
    ChatWriter,
    CompletionWriter,
    Json,
    ReplyWriter,
    write_embeddings,
)
from greenroom.server.openai.requests import (
    IGNORED_FIELDS,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    EmbeddingBody,
    TokenizeBody,
    prompt_length,
    samplings,
)
from greenroom.server.openai.responses import NO_STATE, ResponseWriter, read_response_body
from greenroom_actors.core.errors import InvalidRequest, NotLoaded, too_long
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.schedulers.generation.spec import Tokenizer
from greenroom_runtime.tensors.host import Array

Body = TypeVar("Body")

_MANY = 256  # Of messages or stop strings: too many to go through on the loop.
TOKENIZER_PATHS = "/tokenize", "/detokenize"


class OpenAIRoutes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._created = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/embeddings", self._embeddings, methods=["POST"]),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/responses", self._responses, methods=["POST"]),
            Route("/v1/responses/{rest:path}", _stored, methods=["GET", "POST", "DELETE"]),
            Route("/v1/conversations{rest:path}", _stored, methods=["GET", "POST", "DELETE"]),
            *AudioRoutes(self._frontend).routes(),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/detokenize", self._detokenize, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
        ]

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(self._cards().values())})

    async def _model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in (cards := self._cards()):
            names = list(cards)
            raise NotFound(f"No model named {name!r} serves these routes. The models are {names}.")
        return json_response(cards[name])

    async def _completions(self, request: Request) -> Response:
        body = await self._read(request, CompletionBody)
        large = len(body.prompt) > LARGE_VALUES
        return await self._generate(request, body, large, CompletionWriter(body))

    async def _chat(self, request: Request) -> Response:
        body = await self._read(request, ChatBody)
        return await self._generate(request, body, _is_large(body), ChatWriter(body))

    async def _responses(self, request: Request) -> Response:
        frontend, document = self._frontend, await read_json(request, self._frontend)
        large = isinstance(items := document.get("input"), list) and len(items) > _MANY
        body = await frontend.run(large, read_response_body, document)
        chat = await frontend.run(large, body.as_chat)
        return await self._generate(request, chat, _is_large(chat), ResponseWriter(body, chat))

    async def _generate(
        self, request: Request, body: ChatBody | CompletionBody, large: bool, writer: ReplyWriter
    ) -> Response:
        frontend, (llm, adapter) = self._frontend, self._language_model(request, body.model)
        large = large or body.n * (len(body.stop or ()) + len(body.stop_token_ids or ())) > _MANY
        pairs = await frontend.run(large, self._prompts_and_samplings, body)
        request.scope.get(DETAILS, []).append(writer.details)
        choices = Choices(frontend, llm, adapter, body, pairs, writer)
        if body.stream:
            return EventStream(choices.events(), lambda error: writer.failure(error_body(error)))
        with CancelOnDisconnect(request.receive):
            return json_response(await choices.reply())

    async def _tokenize(self, request: Request) -> Response:
        frontend, body = self._frontend, await self._read(request, TokenizeBody)
        llm, adapter = self._language_model(request, body.model)
        tokenizer, limits = llm.tokenizer_for(adapter), frontend.limits
        return json_response(await frontend.run(True, _tokenized, llm, tokenizer, body, limits))

    async def _detokenize(self, request: Request) -> Response:
        frontend, body = self._frontend, await self._read(request, DetokenizeBody)
        llm, _ = self._language_model(request, body.model)
        check_prompt(len(body.tokens), frontend.limits)
        return json_response({"prompt": await frontend.run(True, _detokenized, llm, body.tokens)})

    def _language_model(self, request: Request, name: str | None) -> tuple[LLMHandle, str | None]:
        """And the adapter, if the name is one's. With no name, the only model."""
        if name is None:
            handles = self._frontend.handles().items()
            if len(names := [n for n, each in handles if isinstance(each, LLMHandle)]) != 1:
                raise InvalidRequest(f"Give model. The language models are {names}.")
            (name,) = names
        find, adapter = partial(self._frontend.find, permit=request.scope[PERMIT]), None
        try:
            _, llm = find(name)
        except NotLoaded as error:
            name, adapter = find_adapter(self._frontend.handles(), name, error)
            _, llm = find(name)
        if not isinstance(llm, LLMHandle):
            raise InvalidRequest(
                f"This route needs a language model, and model {name!r} is not one."
            )
        return llm, adapter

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

    def _cards(self) -> dict[str, Json]:
        """By name: the models that serve these routes, and then their adapters."""
        handles, kinds = self._frontend.handles(), (LLMHandle, FunctionHandle, EncoderHandle)
        common = {"object": "model", "created": self._created, "owned_by": "greenroom"}
        cards: dict[str, Json] = {}
        for name in sorted(handles):
            if isinstance(model := handles[name], kinds):
                cards[name] = {"id": name, **common}
            if isinstance(model, LLMHandle):  # As vLLM's tools read them.
                cards[name] |= {"max_model_len": model.max_seq_len, "root": name}
        for name, (parent, _) in adapter_names(handles).items():
            cards[name] = cards[parent] | {"id": name, "parent": parent}
        return cards


def _is_large(chat: ChatBody) -> bool:
    """Tools and calls may be JSON of any size, which is gone through to measure it."""
    if len(chat.messages) > _MANY or chat.tools or chat.chat_template_kwargs:
        return True
    return any(message.tool_calls for message in chat.messages)


async def _stored(request: Request) -> Response:
    raise NotFound(f"{request.scope['path']!r:.200} needs stored state. {NO_STATE}")


def _tokenized(
    llm: LLMHandle, tokenizer: Tokenizer, body: TokenizeBody, limits: ServerLimits
) -> bytes:
    prompt = body.read_prompt()
    check_prompt(prompt_length(prompt), limits)
    if isinstance(prompt, str):
        tokens = tokenizer.encode(prompt, special_tokens=body.add_special_tokens)
    else:
        tokens = tokenizer.encode_chat(prompt)
    reply: Json = {"count": len(tokens), "max_model_len": llm.max_seq_len, "tokens": tokens}
    if body.return_token_strs:
        pieces = map(tokenizer.token_bytes, tokens)
        reply["token_strs"] = [piece.decode(errors="backslashreplace") for piece in pieces]
    return encode(reply)


def _detokenized(llm: LLMHandle, tokens: list[int]) -> str:
    if (highest := max(tokens, default=0)) >= llm.vocab_size:
        raise InvalidRequest(
            f"tokens has the id {highest}, but the model's ids run from 0 to {llm.vocab_size - 1}."
        )
    return llm.tokenizer.decode(tokens, llm.tokenizer.special_tokens)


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
