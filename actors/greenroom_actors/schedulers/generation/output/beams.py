"""Beam search, by the same rules as transformers' `generate`."""

from collections.abc import Sequence
from operator import attrgetter, itemgetter

from greenroom_actors.schedulers.generation.draws import Drawn
from greenroom_actors.schedulers.generation.output.hypothesis import Hypothesis


class BeamSearch:
    """`widths` has one width for each step. The last repeats, and is how many outputs are kept."""

    def __init__(self, widths: Sequence[int], end_ids: int) -> None:
        self.finished: list[Hypothesis] = []  # Best first.
        self._widths = widths
        # Enough that a full width goes on even if every beam's best tokens are end ids.
        self._candidates_per_beam = max(2, 1 + end_ids)

    def candidates(self, step: int) -> int:
        return self._candidates_per_beam * self._width(step)

    def advance(
        self, beams: Sequence[Hypothesis], drawn: Sequence[Drawn]
    ) -> tuple[list[Hypothesis], list[int]]:
        """The beams that go on, which are none once the search is over, and each one's parent."""
        step = len(beams[0].tokens)
        width = self._width(step)
        options = [
            (beam.total + logprob, parent, token, logprob)
            for parent, (beam, row) in enumerate(zip(beams, drawn))
            for token, logprob in zip(row.tokens, row.logprobs or ())
        ]
        options.sort(key=itemgetter(0), reverse=True)
        children: list[Hypothesis] = []
        parents: list[int] = []
        for rank, (_, parent, token, logprob) in enumerate(options[: self.candidates(step)]):
            child = beams[parent].fork()
            child.add(token, logprob, drawn[parent].top)
            if child.finish_reason is None:
                children.append(child)
                parents.append(parent)
                if len(children) == width:
                    break
            elif rank < width:
                self.finished.append(child)
        self.finished.sort(key=attrgetter("score"), reverse=True)
        del self.finished[self._widths[-1] :]
        full = len(self.finished) == self._widths[-1]
        if full and children and children[0].score <= self.finished[-1].score:
            return [], []
        return children, parents

    def _width(self, step: int) -> int:
        return self._widths[min(step, len(self._widths) - 1)]
