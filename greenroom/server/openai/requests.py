"""What OpenAI's clients send, and what it means to a language model here.

A field that a client leaves out stays unset, so that the checkpoint's own setting applies.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from greenroom.server.errors import TooLarge
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.chat import ChatRequest, read_chat
from greenroom_actors.schedulers.generation.sampling import MAX_TOP_LOGPROBS, Sampling

MAX_CHOICES = 128
MAX_MESSAGES = 2**14  # Over all choices, since each is admitted with its own.
MAX_ECHOED_LOGPROBS = 2**22

# These label a request, or ask for storage or speed. None of them can change the answer.
IGNORED_FIELDS = frozenset(
    {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default, on that route only.
_ROLES = ["system", "developer", "user", "assistant", "tool"]
_TEXT_PARTS = "text", "input_text", "output_text", "reasoning_text"
_USE_TOOLS = "functions and function_call are not supported. Use tools and tool_choice."
_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "ignore_eos",
    "use_generation_config",
    "logit_bias",
    "stop_token_ids",
    "skip_special_tokens",
)
_TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
_Positive = Annotated[int, Meta(ge=1)]


class StrictBody(Struct, kw_only=True, forbid_unknown_fields=True):
    """A field that we do not know is refused, since it might have changed the answer."""


class StreamOptions(StrictBody):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # vLLM's: each chunk has the usage so far.
    include_obfuscation: bool | None = None  # Padding for the chunks. There is none.


class JsonSchema(StrictBody):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(StrictBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(StrictBody):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None


class SamplingBody(StrictBody, kw_only=True):
    """The fields that chats, completions and responses share."""

    model: str
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    # Not OpenAI's. They have the names that vLLM gives them.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: list[int] | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: StructuredOutputs | None = None
    use_generation_config: bool | None = None  # Our own.
    cache_salt: str = ""
    priority: int = 0


class GenerationBody(SamplingBody, kw_only=True):
    """The fields that chats and completions share."""

    n: _Positive = 1
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    response_format: ResponseFormat | None = None

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _settings(self, max_tokens: int | None, top_logprobs: int | None) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _SAMPLING_FIELDS} | {
            "max_new_tokens": max_tokens,
            "min_new_tokens": self.min_tokens,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "stop": () if self.stop == "" else self.stop,
            "logprobs": None if top_logprobs is None else top_logprobs or True,
            "json_schema": self._schema(),
        }
        if (wanted := self.structured_outputs) is not None:
            if settings["json_schema"] is not None:
                raise InvalidRequest("Give response_format or structured_outputs, not both.")
            settings |= {"json_schema": wanted.json, "regex": wanted.regex, "choice": wanted.choice}
        return {name: value for name, value in settings.items() if value is not None}

    def _check_choices(self, prompts: int) -> None:
        if prompts * self.n > MAX_CHOICES:
            raise InvalidRequest(
                f"The request asks for {prompts * self.n} choices ({self.n} for each prompt), and "
                f"the limit is {MAX_CHOICES}. Split it."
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
    echo: bool = False
    best_of: _Positive | None = None
    suffix: str = ""

    def prompts(self) -> list[Any]:
        """Raises InvalidRequest for what the route cannot honour."""
        if self.suffix:
            raise InvalidRequest("suffix is not supported. Leave it out.")
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest("best_of is not supported. Ask for n choices, with logprobs.")
        prompt = self.prompt
        one = isinstance(prompt, str) or all(isinstance(part, int) for part in prompt)
        prompts: list[Any] = [prompt] if one else list(prompt)
        self._check_choices(len(prompts))
        if self.scores_prompt:
            each = self.n * (1 + (self.logprobs or 0))
            if (total := each * sum(map(prompt_length, prompts))) > MAX_ECHOED_LOGPROBS:
                raise TooLarge(
                    f"echo could give {total:,} log-probabilities, and the limit is "
                    f"{MAX_ECHOED_LOGPROBS:,}. Send fewer prompts, or lower logprobs."
                )
        return prompts

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    def settings(self) -> dict[str, Any]:
        """The fields of `Sampling` that the request sets, but for the seed."""
        if (most := 1 if self.only_echoes else self.max_tokens) is None:
            most = max(_DEFAULT_COMPLETION_TOKENS, self.min_tokens or 0)
        settings = self._settings(most, self.logprobs)
        if self.scores_prompt:
            settings["prompt_logprobs"] = settings["logprobs"]
        return settings


class ContentPart(Struct):
    type: str
    text: str | None = None


def joined_text(content: str | list[ContentPart]) -> str:
    if isinstance(content, str):
        return content
    if any(part.type not in _TEXT_PARTS or part.text is None for part in content):
        raise InvalidRequest('Only content parts {"type": "text", "text": ...} work here.')
    return "\n".join(part.text or "" for part in content)


class ChatMessage(Struct):
    """Not strict: clients send back a reply as they got it, with its empty fields."""

    role: str
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    function_call: Any = None

    def for_template(self) -> dict[str, Any]:
        if self.function_call or self.role == "function":
            raise InvalidRequest(_USE_TOOLS)
        if self.role not in _ROLES:
            raise InvalidRequest(f"A message's role is one of {_ROLES}, not {self.role!r:.80}.")
        optional = {
            "name": self.name,
            "reasoning": self.reasoning or self.reasoning_content,
            "tool_calls": self.tool_calls,
            "tool_call_id": self.tool_call_id,
        }
        if self.content is None and not (self.tool_calls or optional["reasoning"]):
            raise InvalidRequest(f'A message of the role {self.role} has no "content".')
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": joined_text(self.content or "")}
        return message | {name: value for name, value in optional.items() if value}


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: _Positive | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}  # vLLM's.
    # Each of the rest is taken only with a value that asks for nothing.
    functions: list[Any] = []
    function_call: Any = "auto"
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"

    def prompts(self) -> list[Any]:
        if self.function_call != "none" and (self.functions or self.function_call != "auto"):
            raise InvalidRequest(_USE_TOOLS)
        self._check_choices(1)
        if (total := len(self.messages) * self.n) > MAX_MESSAGES:
            raise TooLarge(
                f"The request has {total:,} messages ({len(self.messages):,} for each of n="
                f"{self.n} choices), and the limit is {MAX_MESSAGES:,}. Send fewer, or lower n."
            )
        messages = [message.for_template() for message in self.messages]
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        tools = self.tools, self.tool_choice, self.parallel_tool_calls
        return [read_chat(messages, *tools, effort | self.chat_template_kwargs)]

    def settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.")
        top_logprobs = self.top_logprobs if self.logprobs else None
        return self._settings(self.max_completion_tokens or self.max_tokens, top_logprobs)


def samplings(body: ChatBody | CompletionBody) -> list[Sampling]:
    """One for each of a prompt's `n` choices. With a seed, each gets a different one."""
    settings = body.settings()
    if body.seed is None:
        return [Sampling(**settings)] * body.n
    seeds = [body.seed % 2**64 + (choice << 64) for choice in range(body.n)]
    return [Sampling(**settings, seed=seed) for seed in seeds]


def prompt_length(prompt: Any) -> int:
    """In characters, or token ids."""
    if isinstance(prompt, ChatRequest):
        return prompt.nbytes
    return len(prompt) if isinstance(prompt, str | list) else 1


class TokenizeBody(StrictBody, kw_only=True):
    """As vLLM's: a `prompt`, or a chat."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True  # To a prompt. A chat's template adds its own.
    messages: list[ChatMessage] = []
    tools: list[Any] = []
    chat_template_kwargs: dict[str, Any] = {}
    return_token_strs: bool = False

    def read_prompt(self) -> Any:
        if (self.prompt is None) is (not self.messages):
            raise InvalidRequest("Give either prompt or messages.")
        prompt = [message.for_template() for message in self.messages] or self.prompt
        return read_chat(prompt, self.tools, template_kwargs=self.chat_template_kwargs)


class DetokenizeBody(StrictBody, kw_only=True):
    model: str | None = None
    tokens: list[Annotated[int, Meta(ge=0)]]


class EmbeddingBody(StrictBody, kw_only=True):
    model: str
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Positive | None = None
    # Not OpenAI's.
    prompt_name: str | None = None
    truncate: bool | None = None
    priority: int = 0
