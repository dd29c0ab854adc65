"""Teaches heads to guess a model's later states from its earlier ones."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from greenroom.backends.llm.heads.base import Heads, TargetShape
from greenroom.backends.llm.heads.files import write_heads
from greenroom_actors.core.errors import ConfigError

_MOMENTUM, _MEMORY = 0.9, 0.97
_STEPS_PER_BASIS = 16


class _Block:
    """A vector, or a part of a matrix. Its steps are relative to the size that it starts with."""

    def __init__(self, weight: Tensor, gradient: Tensor) -> None:
        self._weight, self._gradient = weight, gradient
        self._size = float(weight.square().mean().sqrt())
        self._mean, self._square = torch.zeros_like(weight), torch.zeros_like(weight)
        sides = weight.shape if weight.ndim == 2 else ()
        self._spreads = [weight.new_zeros(side, side) for side in sides]
        self._bases = [torch.eye(side, device=weight.device) for side in sides]

    def step(self, count: int, rate: float, decay: float) -> None:
        gradient = self._gradient
        if self._spreads and (count <= _STEPS_PER_BASIS or count % 2 == 0):
            for spread, side in zip(self._spreads, (gradient, gradient.T)):
                spread.addmm_(side, side.T, beta=_MEMORY)
            if count % _STEPS_PER_BASIS == 0 or count in (1, 2, 4, 8):
                mean = self._out_of_basis(self._mean)
                self._bases = [_eigenvectors(spread) for spread in self._spreads]
                self._mean = self._into_basis(mean)
        gradient = self._into_basis(gradient)
        self._mean.lerp_(gradient, 1 - _MOMENTUM)
        self._square.lerp_(gradient.square(), 1 - _MEMORY)
        spread = (self._square / (1 - _MEMORY**count)).sqrt_().add_(1e-12)
        # The clamp is for the steps just after a change of basis, when the spread is out of date.
        change = (self._mean / (1 - _MOMENTUM**count) / spread).clamp_(-2, 2)
        if self._spreads:
            self._weight.mul_(1 - rate * decay)
        self._weight.sub_(self._out_of_basis(change), alpha=rate * self._size)

    def _into_basis(self, x: Tensor) -> Tensor:
        return self._bases[0].T @ x @ self._bases[1] if self._bases else x

    def _out_of_basis(self, x: Tensor) -> Tensor:
        return self._bases[0] @ x @ self._bases[1].T if self._bases else x


class Optimizer:
    def __init__(self, parameters: Iterable[Tensor], block_size: int, decay: float) -> None:
        self._decay = decay
        self._count = 0
        self._gradients: list[Tensor] = []
        self._blocks: list[_Block] = []
        for parameter in parameters:
            parameter.grad = gradient = torch.zeros_like(parameter)
            self._gradients.append(gradient)
            weights, gradients = (_split(x, block_size) for x in (parameter.detach(), gradient))
            self._blocks += map(_Block, weights, gradients)

    def step(self, rate: float) -> None:
        """Applies the gradients, and clears them."""
        self._count += 1
        for block in self._blocks:
            block.step(self._count, rate, self._decay)
        for gradient in self._gradients:
            gradient.zero_()


def _split(tensor: Tensor, size: int) -> list[Tensor]:
    if tensor.ndim != 2:
        return [tensor]
    return [block for rows in torch.split(tensor, size) for block in torch.split(rows, size, 1)]


def _eigenvectors(spread: Tensor) -> Tensor:
    # Without the ridge, the many eigenvalues that are zero at first can stop it converging.
    ridge = torch.eye(len(spread), device=spread.device) * 1e-6
    vectors: Tensor = torch.linalg.eigh(spread / spread.trace().clamp(min=1e-30) + ridge)[1]
    return vectors


SHORTEST_ANSWER = 4

_BATCH_TEXTS = 8
_RATE, _DECAY, _WARM_UP_STEPS = 0.2, 0.02, 5
_COMMON_TOKENS = 1024  # A step's softmax is over these and its own, which is much the cheaper.
_SHARPNESS = 1.5  # Drafts are the likeliest tokens, so the loss looks hardest at those.
_LOGIT_ERROR_WEIGHT = 0.5
_DEPTH_WEIGHT = 0.6
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 32


@dataclass(frozen=True)
class Text:
    """A row for each position that the model computed."""

    features: Tensor  # What the heads read.
    last: Tensor  # The model's last, normed state.
    following: Tensor  # The token after it.
    answer_start: int  # The row that gave the first token of the answer.


@dataclass(frozen=True)
class Teacher:
    """Its two tables are all that training needs of the model. They are not trained."""

    shape: TargetShape
    embedding: Tensor
    head: Tensor


class Distiller:
    """Some of the texts are held out, to measure the heads on. Raises ConfigError."""

    def __init__(
        self,
        kind: type[Heads],
        teacher: Teacher,
        texts: Sequence[Text],
        draft_vocab_size: int,
        seed: int,
    ) -> None:
        if len(texts) < 2:
            raise ConfigError(
                f"The model wrote {len(texts)} answers of {SHORTEST_ANSWER} tokens or more, and "
                "training needs at least 2. Raise --samples or --max-new-tokens."
            )
        self._order = random.Random(seed)
        held_out = min(math.ceil(len(texts) * _HELD_OUT_SHARE), _MOST_HELD_OUT)
        self._teacher, self._held_out, self._texts = teacher, texts[:held_out], texts[held_out:]
        self._device = device = teacher.head.device
        said = torch.cat([text.following for text in self._texts]).to(device)
        # Among tokens never said, low ids come first: a tokenizer merges the commonest first.
        ranked = said.bincount(minlength=len(teacher.head)).argsort(descending=True, stable=True)
        self.tokens = ranked[:draft_vocab_size].sort().values
        self._common = ranked[:_COMMON_TOKENS]
        # With this, a state's error gives the variance of the errors of all the logits.
        self._logit_spread = teacher.head[self.tokens].T.cov(correction=0)
        longest = max(self._texts, key=lambda text: len(text.following))
        features, _, following, _ = self._pad([longest])
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self._order.getrandbits(63))
            heads = kind.untrained(teacher.shape, features, teacher.embedding[following])
        self.heads = heads.to(device)

    def steps(self, epochs: int) -> int:
        return epochs * math.ceil(len(self._texts) / _BATCH_TEXTS)

    def train(self, epochs: int) -> Iterator[float]:
        """Yields each step's loss."""
        optimizer = Optimizer(self.heads.parameters(), self._teacher.shape.hidden_size, _DECAY)
        steps = self.steps(epochs)
        batches = (batch for _ in range(epochs) for batch in _batches(self._texts, self._order))
        for step, batch in enumerate(batches):
            loss = self._loss(batch)
            torch.autograd.backward(loss)
            optimizer.step(_RATE * min((step + 1) / _WARM_UP_STEPS, 1 - step / steps))
            yield loss.item()

    def save(self, folder: Path, source: str) -> None:
        config, tensors = self.heads.export(self._teacher.head.cpu(), self.tokens.cpu())
        config["base_model_name_or_path"] = source
        write_heads(folder / self.heads.weights_file, config, tensors)

    @torch.no_grad()
    def agreement(self) -> float:
        """On held-out answers, how often the first draft token is the model's likeliest."""
        head, drafted = self._teacher.head, self._teacher.head[self.tokens]
        agreed = []
        for text in self._held_out:
            features, last, following, _ = self._pad([text])
            guess = self.heads.unroll(features, self._teacher.embedding[following])[0]
            guessed = self.tokens[(guess[0, text.answer_start : -1] @ drafted.T).argmax(1)]
            agreed.append(guessed == (last[0, text.answer_start + 1 :] @ head.T).argmax(1))
        return float(torch.cat(agreed).float().mean())

    def _loss(self, batch: Sequence[Text]) -> Tensor:
        features, last, following, real = self._pad(batch)
        tokens = torch.unique(torch.cat([self._common, following.flatten()]))
        head = self._teacher.head[tokens].T * _SHARPNESS
        chances = (last @ head).softmax(-1)
        total = last.new_zeros(())
        guesses = self.heads.unroll(features, self._teacher.embedding[following])
        for depth, guess in enumerate(guesses):
            aim = slice(len(guess)), slice(depth + 1, None)
            guess = guess[:, :-1][rows := real[aim]]
            error = guess - last[aim][rows]
            loss = cross_entropy(guess @ head, chances[aim][rows], reduction="sum")
            loss = loss + _LOGIT_ERROR_WEIGHT * (error @ self._logit_spread * error).sum()
            total = total + _DEPTH_WEIGHT**depth * loss / max(len(guess), 1)
        return total

    def _pad(self, batch: Sequence[Text]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Features, last states, following tokens, and which rows are real."""
        rows = [
            (text.features, text.last, text.following, torch.ones_like(text.following).bool())
            for text in batch
        ]
        features, last, following, real = (
            pad_sequence(list(column), batch_first=True).to(self._device) for column in zip(*rows)
        )
        return features.float(), last.float(), following, real


def _batches(texts: Sequence[Text], order: random.Random) -> Iterator[list[Text]]:
    """Texts of about the same length go together, so that little is padding."""
    ranked = sorted(texts, key=lambda text: len(text.following) * order.uniform(0.9, 1.1))
    starts = list(range(0, len(ranked), _BATCH_TEXTS))
    order.shuffle(starts)
    for start in starts:
        batch = ranked[start : start + _BATCH_TEXTS]
        order.shuffle(batch)
        yield batch
