"""What a proposer is given, and what it must do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation
from greenroom_actors.schedulers.generation.speculation.tree import Tree
from greenroom_actors.schedulers.generation.state import GenerationState

Options = TypeVar("Options", bound=Speculation)
Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Target:
    """The loaded model that checks the drafts."""

    checkpoint: Checkpoint
    limits: Limits
    device: str
    backend: str
    embed: Layer  # Token ids to their embeddings.
    head: Layer  # Last hidden states to logits.
    linear: Callable[[Tensor, Tensor | None], Layer]  # From [out, in] and a bias: a quick layer.
    num_slots: int  # Every slot that `DraftRequest.slot_mapping` gives is below this.


@dataclass(kw_only=True, slots=True)
class DraftRequest(Generic[Options]):
    """One request's part in the step that has just run, less the drafts that were rejected.

    The step computed positions `start` to `stop`. The token at `stop` is known too, and once the
    prompt is read it is the last: the root of the next tree.
    """

    options: Options
    state: GenerationState  # To read only. `tokens(0, a, b)` gives positions a to b.
    scratch: dict[str, Any]  # The proposer's. It is new whenever the request joins, or resumes.
    start: int  # Above 0 at first if a prefix was found in the cache.
    stop: int
    depth: int = 0  # How deep a tree is wanted. It is 0 in a prompt, and when drafts do not pay.
    least_chance: float = 0.0  # At this load, a path less likely than this need not be proposed.
    scouts: bool = True  # Whether scouts stand a chance of being run.
    hidden: Tensor | None = None  # [stop - start, hidden], or with `reads = "last"` the last row.
    inner: Sequence[Tensor] = ()  # The inputs of `inner_layers`, with the same rows.
    picks: dict[int, int]  # For each scout of the last tree that ran, the likeliest next token.
    # The cache's slots for positions 0 to `stop`, or None if every layer has a window. Memory that
    # a proposer indexes by these is shared between prefixes, and given back, as the target's is.
    slot_mapping: Callable[[], Tensor | None]


class Proposer(Generic[Options]):
    """Each instance loads a shallow copy, and calls it on its thread, in inference mode."""

    reads: Literal["nothing", "last", "all"] = "nothing"  # Of the target's hidden states.
    inner_layers: Sequence[int] = ()
    free: bool = False  # Its time does not grow with depth, so it is always asked for the most.
    level_cost: float | None = None  # A first guess at one depth's time, as a share of a step.

    def for_request(self, asked: Options) -> Options:
        """The options that a request's own stand for. Runs on the loop. Raises InvalidRequest."""
        return asked

    def load(self, target: Target) -> None:
        """Read weights."""

    def reach(self, options: Options) -> int:
        """The depth of the deepest tree that these options give."""
        raise NotImplementedError

    def unread(self, request: DraftRequest[Options]) -> int:
        """The tokens that it has to catch up on, at `level_cost`, before it can draft."""
        return 0

    def propose(self, requests: Sequence[DraftRequest[Options]]) -> Sequence[Tree | None]:
        """A tree for each. Called after every step, with each request in it that goes on."""
        raise NotImplementedError
