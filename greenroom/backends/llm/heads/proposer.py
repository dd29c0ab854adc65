"""What the three proposers share: checking their heads' files, and loading them."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.llm.heads.base import Heads, TargetShape
from greenroom.backends.llm.heads.files import read_heads
from greenroom.backends.llm.heads.growth import Best
from greenroom.backends.llm.speculation.options import TrainedHeads
from greenroom.backends.llm.speculation.proposer import DraftRequest, Layer, Proposer, Target
from greenroom_actors.core.errors import ConfigError, InvalidRequest
from greenroom_actors.schedulers.generation.speculation.tree import Tree

Options = TypeVar("Options", bound=TrainedHeads)
Network = TypeVar("Network", bound=Heads)

GREEDY_TEMPERATURE = 0.6
"""At this, the heads' chances are about how often greedy decoding agrees with them."""


class HeadsProposer(Proposer[Options], Generic[Options, Network]):
    """It holds no weights until it is loaded. Raises ConfigError."""

    kind: type[Network]
    heads: Network
    target: Target

    def __init__(self, options: Options, checkpoint: Checkpoint) -> None:
        self._name = name = type(options).__name__
        if options.path is None:
            raise ConfigError(
                f"{name}: it needs the path of its heads. `greenroom train-draft` makes some."
            )
        self._path = str(options.path)
        self._shape = target_shape(checkpoint)
        heads = self._read()
        self._logits = self._shape.vocab_size if heads.token_map is None else len(heads.token_map)
        self.inner_layers = heads.taps
        self.inspect(heads)
        if problem := self.problem(options):
            raise ConfigError(f"{name}: {problem}.")

    def for_request(self, asked: Options) -> Options:
        if asked.path not in (None, self._path):
            raise InvalidRequest(
                f"{self._name}: a request cannot bring heads of its own. Leave out the path, to "
                "use those that were loaded with the model."
            )
        if problem := self.problem(asked):
            raise InvalidRequest(f"{self._name}: {problem}.")
        return asked

    def load(self, target: Target) -> None:
        self.target = target
        self.heads = heads = self._read().requires_grad_(False)
        dtype = target.checkpoint.dtype
        for parameter in heads.parameters():  # Copied, since the file may be written again.
            parameter.data = parameter.data.to(target.device, dtype, copy=True)
        heads.to(target.device)
        for name in [name for name, part in heads.named_modules() if type(part) is nn.Linear]:
            linear: Any = heads.get_submodule(name)
            heads.set_submodule(name, _Quick(target.linear(linear.weight.data, linear.bias)))

    def propose(self, requests: Sequence[DraftRequest[Options]]) -> Sequence[Tree | None]:
        wanted = [request for request in requests if request.depth]
        trees = iter(self.draft(wanted) if wanted else ())
        return [next(trees) if request.depth else None for request in requests]

    def inspect(self, heads: Network) -> None:
        """Notes what `problem` and `reach` need to know of the heads."""

    def problem(self, options: Options) -> str | None:
        """Why these heads cannot give this tree."""
        raise NotImplementedError

    def draft(self, requests: Sequence[DraftRequest[Options]]) -> Sequence[Tree]:
        """For requests that each want a tree."""
        raise NotImplementedError

    def too_wide(self, top_k: int) -> str | None:
        if top_k <= self._logits:
            return None
        return f"the tree takes the best {top_k} tokens, but the heads have only {self._logits}"

    def best(self, logits: Tensor, count: int, requests: Sequence[DraftRequest[Options]]) -> Best:
        """`requests` has each row's, since a colder one takes the likeliest token more often."""
        heats = [
            [max(request.state.sampling.temperature, GREEDY_TEMPERATURE)] for request in requests
        ]
        chances, indices = (
            (logits / torch.tensor(heats, device=logits.device)).softmax(1).topk(count)
        )
        tokens = indices if self.heads.token_map is None else self.heads.token_map[indices]
        return tokens.tolist(), chances.nan_to_num_().tolist()

    def _read(self) -> Network:
        return self.kind.read(read_heads(self._name, self._path), self._shape)


class _Quick(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.forward = layer.forward if isinstance(layer, nn.Module) else layer


def target_shape(checkpoint: Checkpoint) -> TargetShape:
    """Raises ConfigError."""
    if checkpoint.spec.encoder is not None:
        raise ConfigError(
            f"{checkpoint.source!r} has an encoder, and draft heads are for models that do not."
        )
    config = checkpoint.config
    return TargetShape(
        vocab_size=checkpoint.spec.vocab_size,
        hidden_size=config.hidden_size,
        layers=config.num_hidden_layers,
        attention_heads=config.num_attention_heads,
    )


def last_states(requests: Sequence[DraftRequest[Any]]) -> Tensor:
    """[requests, hidden], for a proposer that reads the last state alone."""
    return torch.cat([request.hidden for request in requests if request.hidden is not None])
