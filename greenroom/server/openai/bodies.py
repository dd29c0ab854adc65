"""What OpenAI's clients send, and what it means to a language model here."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.sampling import MAX_TOP_LOGPROBS, Sampling

MAX_CHOICES = 128
MAX_EMBEDDING_INPUTS = 2048

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default, on that route only.
_ROLES = ["system", "developer", "user", "assistant"]
_TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
_Positive = Annotated[int, Meta(ge=1)]


class _Strict(Struct, kw_only=True, forbid_unknown_fields=True):
    """A field that we do not know is refused, so that none is ignored."""


class Body(_Strict, kw_only=True):
    model: str
    user: str | None = None  # A label for the provider's records. It changes no answer.
    priority: int = 0


class StreamOptions(_Strict):
    include_usage: bool | None = None


class JsonSchema(_Strict):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body, kw_only=True):
    n: _Positive | None = None
    max_tokens: _Positive | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # Past OpenAI's own, under the names that other servers use.
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    ignore_eos: bool = False
    cache_salt: str = ""

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def prompts(self) -> list[Any]:
        """Raises InvalidRequest for what the route cannot honour."""
        raise NotImplementedError

    def top_logprobs_wanted(self) -> int | None:
        """How many alternatives to give for each token, or None for no log-probabilities."""
        raise NotImplementedError

    def token_limit(self) -> int | None:
        raise NotImplementedError

    def choices(self) -> list[tuple[Any, Sampling]]:
        """The prompt and settings of each choice, in the order of their indices."""
        prompts, each = self.prompts(), self.n or 1
        if len(prompts) * each > MAX_CHOICES:
            raise InvalidRequest(
                f"The request asks for {len(prompts) * each} choices ({each} for each prompt), and "
                f"the limit is {MAX_CHOICES}. Split it."
            )
        samplings = [self._sampling(draw) for draw in range(each)]
        return [(prompt, sampling) for prompt in prompts for sampling in samplings]

    def _sampling(self, draw: int) -> Sampling:
        top = self.top_logprobs_wanted()
        return Sampling(
            max_new_tokens=self.token_limit(),
            min_new_tokens=self.min_tokens,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=1.0 if self.top_p is None else self.top_p,
            min_p=self.min_p,
            seed=None if self.seed is None else self.seed % 2**64 + (draw << 64),
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            ignore_eos=self.ignore_eos,
            stop=self.stop or (),
            logit_bias=self.logit_bias or None,
            logprobs=False if top is None else top or True,
            json_schema=self._schema(),
        )

    def _schema(self) -> dict[str, Any] | None:
        if (wanted := self.response_format) is None:
            return None
        if (wanted.type == "json_schema") is (wanted.json_schema is None):
            raise InvalidRequest(
                'response_format needs both "type": "json_schema" and "json_schema": {"schema": '
                "...}, or neither."
            )
        if wanted.json_schema is not None:
            return wanted.json_schema.schema
        return {"type": "object"} if wanted.type == "json_object" else None


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: _TopLogprobs | None = None
    echo: bool | None = None
    best_of: _Positive | None = None
    suffix: str | None = None

    def prompts(self) -> list[Any]:
        if self.suffix:
            raise InvalidRequest("suffix is not supported. Leave it out.")
        if self.best_of not in (None, self.n or 1):
            raise InvalidRequest("best_of is not supported. Ask for n choices, with logprobs.")
        prompt = self.prompt
        one = isinstance(prompt, str) or all(isinstance(part, int) for part in prompt)
        prompts: list[Any] = [prompt] if one else list(prompt)
        as_text = all(isinstance(each, str) for each in prompts)
        if self.echo and (self.logprobs is not None or not as_text):
            raise InvalidRequest("echo works only for a prompt given as text, without logprobs.")
        return prompts

    def top_logprobs_wanted(self) -> int | None:
        return self.logprobs

    def token_limit(self) -> int | None:
        return self.max_tokens or max(_DEFAULT_COMPLETION_TOKENS, self.min_tokens)


class Part(Struct):
    type: str
    text: str | None = None


class Message(Struct):
    """Not strict: clients send back a reply as they got it, with its empty fields."""

    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None

    def for_template(self) -> dict[str, str]:
        if self.tool_calls or self.role in ("tool", "function"):
            raise InvalidRequest("Tool calls are not supported. Send only text messages.")
        if self.role not in _ROLES:
            raise InvalidRequest(f"A message's role is one of {_ROLES}, not {self.role!r:.80}.")
        if (content := self.content) is None:
            raise InvalidRequest(f'A message of the role {self.role} has no "content".')
        if not isinstance(content, str):
            if any(part.type != "text" or part.text is None for part in content):
                raise InvalidRequest('Only content parts {"type": "text", "text": ...} work here.')
            content = "\n".join(part.text or "" for part in content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _Positive | None = None
    logprobs: bool | None = None
    top_logprobs: _TopLogprobs | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    store: bool | None = None

    def prompts(self) -> list[Any]:
        if self.tool_choice not in (None, "auto", "none") or (
            self.tools and self.tool_choice != "none"
        ):
            raise InvalidRequest(
                "Tool calls are not supported. For structured output, use response_format."
            )
        if self.store:
            raise InvalidRequest("This server stores no completions. Leave out store.")
        return [[message.for_template() for message in self.messages]]

    def top_logprobs_wanted(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.")
        return (self.top_logprobs or 0) if self.logprobs else None

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class EmbeddingBody(Body, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Positive | None = None

    def texts(self) -> list[str]:
        given = [self.input] if isinstance(self.input, str) else self.input
        texts = [text for text in given if isinstance(text, str)]
        if len(texts) < len(given):
            raise InvalidRequest("input must be text. Turn off the client's own tokenising.")
        if not 0 < len(texts) <= MAX_EMBEDDING_INPUTS:
            raise InvalidRequest(
                f"input has {len(texts)} texts. Send 1 to {MAX_EMBEDDING_INPUTS} at a time."
            )
        return texts
