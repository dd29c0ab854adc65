"""What the three kinds of heads have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from greenroom.backends.llm.heads.files import HeadsFile


@dataclass(frozen=True, kw_only=True)
class TargetShape:
    """The model that heads draft for."""

    vocab_size: int
    hidden_size: int
    layers: int
    attention_heads: int


class Heads(nn.Module, ABC):
    """Its parameters have the names of the public layout."""

    weights_file: ClassVar[str] = "model.safetensors"

    taps: tuple[int, ...] = ()
    """The target's layers whose inputs it reads. With none, it reads the last, normed state."""

    token_map: Tensor | None
    """With a reduced vocabulary, the token that each logit stands for."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("token_map", None, persistent=False)

    @classmethod
    @abstractmethod
    def read(cls, file: HeadsFile, target: TargetShape) -> Self:
        """Raises ConfigError."""

    @classmethod
    @abstractmethod
    def untrained(cls, target: TargetShape, features: Tensor, embedded: Tensor) -> Self:
        """Scaled to suit a sample of its inputs. It has no output layer: it uses the target's."""

    @classmethod
    def default_taps(cls, layers: int) -> tuple[int, ...]:
        return ()

    @abstractmethod
    def unroll(self, features: Tensor, embedded: Tensor) -> list[Tensor]:
        """For training, from [texts, positions, width]: a state, and the token drawn from it.

        Item d is the guess, made at each position, of the target's last state d + 1 positions on.
        It is d positions shorter, and may be for only the first texts.
        """

    @abstractmethod
    def export(self, head: Tensor, tokens: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its config and tensors, given the target's output layer and the draft vocabulary."""


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + silu(self.linear(x))


def residual_stack(width: int, blocks: int, vocab_size: int | None = None) -> nn.Sequential:
    output = [] if vocab_size is None else [nn.Linear(width, vocab_size, bias=False)]
    return nn.Sequential(*(Residual(width) for _ in range(blocks)), *output)


def keep_rows(output: nn.Module, tokens: Tensor | None) -> None:
    """Cuts an output layer down to a draft vocabulary."""
    if tokens is not None:
        output.weight = nn.Parameter(output.get_parameter("weight")[tokens], requires_grad=False)


def scale_to_inputs(linear: nn.Linear, sample: Tensor, parts: int = 1) -> None:
    """Makes each of the input's equal parts count the same, however large its numbers are."""
    with torch.no_grad():
        for weight, part in zip(linear.weight.chunk(parts, 1), sample.chunk(parts, -1)):
            # The median, since a text's first state is often hundreds of times the others.
            weight /= part.float().square().mean(-1).median().sqrt().clamp(min=1e-6).item()
