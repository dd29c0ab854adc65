"""Has a model write its own training text, and records its states as it does."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio
import torch
from torch import Tensor

from greenroom.api.engine import Engine
from greenroom.api.llm.handle import LLMHandle
from greenroom.api.llm.model import LLM
from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.llm.heads.base import Heads
from greenroom.backends.llm.heads.proposer import target_shape
from greenroom.backends.llm.speculation.proposer import DraftRequest, Proposer, Target
from greenroom.backends.llm.speculation.speculator import make_proposer
from greenroom.tools.train_draft.distil import SHORTEST_ANSWER, Teacher, Text
from greenroom_actors.core.errors import Error, InvalidRequest
from greenroom_actors.schedulers.generation.chat import ChatRequest
from greenroom_actors.schedulers.generation.sampling import Sampling
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation

_AT_ONCE = 48
_MOST_ROWS = 512  # Of one text. Training's attention takes memory for the square of this.
_TEMPERATURES = 0.0, 0.6
_QUESTION_TOKENS = 24
_RANDOM_PROMPT_TOKENS = 4
_UNRECORDED = "unrecorded"  # A cache salt: an answer that found these tokens would get no states.
_OPENERS = (
    *("What", "How", "Why", "Who", "Which", "When", "Can", "I", "Explain", "Write", "Describe"),
    *("Give", "List", "Tell", "Suggest", "Compare", "Summarize", "Create"),
)


@dataclass(frozen=True)
class _Recording(Speculation):
    """The engine's own learns of the model, and each request's is given that request's states."""

    kind: type[Heads]
    checkpoints: list[Checkpoint] = field(default_factory=list)
    teachers: list[Teacher] = field(default_factory=list)
    rows: dict[int, tuple[Tensor, Tensor, int]] = field(default_factory=dict)  # By position.


class _Recorder(Proposer[_Recording]):
    reads = "all"

    def __init__(self, recording: _Recording, checkpoint: Checkpoint) -> None:
        recording.checkpoints.append(checkpoint)
        self._teachers = recording.teachers
        self._shape = target_shape(checkpoint)
        self.inner_layers = recording.kind.default_taps(self._shape.layers)

    def load(self, target: Target) -> None:
        """The model's layers may be packed, so their tables are read by running them."""
        shape, device = self._shape, target.device
        embedding = target.embed(torch.arange(shape.vocab_size, device=device))
        head = target.head(torch.eye(shape.hidden_size, dtype=embedding.dtype, device=device))
        self._teachers.append(Teacher(shape, embedding.float(), head.float().T.contiguous()))

    def reach(self, options: _Recording) -> int:
        return 1

    def propose(self, requests: Sequence[DraftRequest[_Recording]]) -> Sequence[None]:
        for request in requests:
            assert request.hidden is not None
            last = request.hidden.to("cpu", torch.bfloat16, copy=True)
            features = torch.cat(list(request.inner), 1).to(last) if request.inner else last
            following = request.state.tokens(0, request.start + 1, request.stop + 1)
            request.options.rows.update(enumerate(zip(features, last, following), request.start))
        return [None] * len(requests)


make_proposer.register(_Recording, _Recorder)


@dataclass(frozen=True, kw_only=True)
class Writing:
    """What to have a model write. With no `prompts`, it makes up its own."""

    samples: int
    max_new_tokens: int
    prompts: Sequence[Any] = ()
    seed: int = 0


async def write_texts(
    source: str,
    kind: type[Heads],
    writing: Writing,
    progress: Callable[[], object],
    **llm_options: Any,
) -> tuple[Teacher, list[Text]]:
    """Leaves out answers too short to learn from. Raises any gr.Error."""
    recording = _Recording(kind)
    texts: dict[int, Text | None] = {}
    failures: list[Error] = []
    indices = iter(range(writing.samples))

    async def scheduled() -> None:
        try:
            for index in indices:
                texts[index] = await writer.write(index)
                progress()
        except Error as error:
            failures.append(error)
            workers.cancel_scope.cancel()

    async with Engine() as engine:
        llm: Any = await engine.load("teacher", LLM(source, speculative=recording, **llm_options))
        writer = _Writer(llm, recording.checkpoints[0], kind, writing)
        await writer.check_prompts()
        async with anyio.create_task_group() as workers:
            for _ in range(_AT_ONCE):
                workers.start_soon(scheduled)
    if failures:
        raise failures[0]
    return recording.teachers[0], [text for _, text in sorted(texts.items()) if text is not None]


class _Writer:
    def __init__(
        self, llm: LLMHandle, checkpoint: Checkpoint, kind: type[Heads], writing: Writing
    ) -> None:
        self._llm, self._checkpoint, self._kind, self._writing = llm, checkpoint, kind, writing
        tokenizer = checkpoint.tokenizer
        self._reads_text = _works(lambda: tokenizer.encode("a", special_tokens=False))
        self._chats = _works(lambda: tokenizer.encode_chat(ChatRequest(_chat("a"))))

    async def check_prompts(self) -> None:
        """Each is admitted and cancelled, so that a bad one is found before any work is done."""
        writing = self._writing
        sampling = Sampling(max_new_tokens=writing.max_new_tokens, use_generation_config=False)
        for number, prompt in enumerate(writing.prompts[: writing.samples], 1):
            try:
                async with self._llm.stream(
                    self._as_asked(prompt), sampling, speculative=False, cache_salt=_UNRECORDED
                ):
                    pass
            except InvalidRequest as error:
                raise InvalidRequest(f"Prompt {number} was refused: {error}") from None

    async def write(self, index: int) -> Text | None:
        writing, recording = self._writing, _Recording(self._kind)
        rng = random.Random(f"{writing.seed} {index}")
        # A prompt that comes round again must not give the same text.
        again = 0 < len(writing.prompts) <= index
        sampling = Sampling(
            max_new_tokens=writing.max_new_tokens,
            temperature=_TEMPERATURES[again or index % 2],
            seed=rng.getrandbits(31),
            use_generation_config=False,
        )
        prompt = self._as_asked(await self._prompt(index, rng))
        result = await self._llm.generate(prompt, sampling, speculative=recording)
        if len(result.token_ids) < SHORTEST_ANSWER:
            return None
        positions = sorted(recording.rows)[-_MOST_ROWS:]
        answer_rows = len(result.token_ids) - 1  # The step that ends a request is not shown.
        features, last, following = zip(*(recording.rows[position] for position in positions))
        return Text(
            torch.stack(features),
            torch.stack(last),
            torch.tensor(following),
            answer_start=max(len(positions) - answer_rows, 0),
        )

    async def _prompt(self, index: int, rng: random.Random) -> Any:
        if prompts := self._writing.prompts:
            return prompts[index % len(prompts)]
        if self._reads_text:
            return await self._invent(rng)
        return rng.choices(range(self._checkpoint.spec.vocab_size), k=_RANDOM_PROMPT_TOKENS)

    def _as_asked(self, prompt: Any) -> Any:
        return _chat(prompt) if self._chats and isinstance(prompt, str) else prompt

    async def _invent(self, rng: random.Random) -> str:
        """The model finishes a sentence from its first word: in a chat, as the user."""
        opener = rng.choice(_OPENERS)
        start: Any = opener
        if self._chats:
            chat, other = (
                self._checkpoint.tokenizer.encode_chat(ChatRequest(_chat(t))) for t in (opener, "0")
            )
            while other and chat[-1] == other.pop():  # What the template puts after the user.
                chat.pop()
            start = chat
        sampling = Sampling(
            max_new_tokens=_QUESTION_TOKENS,
            top_k=200,
            stop=["?", ".", "\n"],
            seed=rng.getrandbits(31),
            use_generation_config=False,
        )
        result = await self._llm.generate(
            start, sampling, speculative=False, cache_salt=_UNRECORDED
        )
        return opener + self._checkpoint.tokenizer.decode(list(result.token_ids))


def _chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _works(call: Callable[[], object]) -> bool:
    try:
        call()
    except InvalidRequest:
        return False
    return True
