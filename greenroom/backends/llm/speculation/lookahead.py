"""Lookahead decoding: drafts from a pool of n-grams, which the prompt seeds and two things feed.

One is the output. The other is a window of guessed futures that rides along in each step: the
target's choice after each guess extends it, and a guess that has grown to an n-gram joins the pool.
"""

from collections.abc import Iterator, Sequence

from greenroom.backends.llm.speculation.options import Lookahead
from greenroom.backends.llm.speculation.proposer import DraftRequest, Proposer
from greenroom_actors.schedulers.generation.speculation.tree import ROOT, Tree

# By how many of the latest tokens an n-gram's context matches: the chance that its next is right.
_CHANCES = 0.0, 0.15, 0.35, 0.55, 0.65, 0.75, 0.75, 0.85, 0.85, 0.85, 0.85, 0.85, 0.95
_MATCHES = 12, 7, 4, 3, 2, 1
_LONGEST = len(_CHANCES) - 1
_TRIES = 3  # Places to look at, for each n-gram wanted. Many may go on in the same way.
_GUESSED_TOKENS = 4096
_BREAK = "\U0010ffff"  # Between guessed n-grams. No vocabulary is so large.


class _Pool:
    """Tokens are kept as the characters of a string, whose search needs no index."""

    def __init__(self) -> None:
        self.text = ""
        self.guessed = ""
        self.columns: list[str] = []  # The window. Each hangs from the first token of the last.
        self.tips: list[int] = []  # For each column, its last node in the tree that was proposed.

    def continuations(self, count: int, length: int) -> Iterator[tuple[str, int]]:
        """What followed the latest tokens before, with how many matched. The longest come first."""
        text, seen = self.text, set[str]()
        if text.rfind(text[-1], 0, -1) < 0 and text[-1] not in self.guessed:
            return
        for matched in _MATCHES:
            end = len(text) - 1
            for _ in range(_TRIES * count):
                if (at := text.rfind(text[-matched:], 0, end)) < 0:
                    break
                end = at + matched - 1
                rest = text[end + 1 : end + 1 + length]
                rest = (rest * -(-length // len(rest)))[:length]  # It ran into itself: a loop.
                if rest[:2] not in seen:
                    seen.add(rest[:2])
                    yield rest, matched
        for ngram in reversed(self.guessed.split(_BREAK + text[-1])[1:]):
            yield ngram.partition(_BREAK)[0][:length], 1

    def learn(self, picks: dict[int, int], ngram: int) -> None:
        for index, tip in enumerate(self.tips):
            if tip in picks:
                column = self.columns[index] + chr(picks[tip])
                if len(column) >= ngram:
                    self.guessed = (self.guessed + _BREAK + column)[-_GUESSED_TOKENS:]
                self.columns[index] = column[1 - ngram :]
        self.tips = []


class LookaheadProposer(Proposer[Lookahead]):
    free = True

    def reach(self, options: Lookahead) -> int:
        return options.ngram - 1 + max(options.window - 1, 0)

    def propose(self, requests: Sequence[DraftRequest[Lookahead]]) -> list[Tree | None]:
        return [_propose(request) if request.depth else None for request in requests]


def _propose(request: DraftRequest[Lookahead]) -> Tree | None:
    options, state = request.options, request.state
    if (pool := request.scratch.get("pool")) is None:
        pool = request.scratch["pool"] = _Pool()
        if state.source is not None and state.source.ndim == 1:  # What an encoder read may recur.
            pool.text = "".join(map(chr, state.source.tolist()))
    read = request.scratch.get("read", 0)
    pool.text += "".join(map(chr, state.tokens(0, read, state.num_tokens)))
    request.scratch["read"] = state.num_tokens
    pool.learn(request.picks, options.ngram)

    nodes: dict[tuple[int, str], int] = {}
    chances: list[float] = []
    found = pool.continuations(options.verification_set, min(options.ngram - 1, request.depth))
    for _, (rest, matched) in zip(range(options.verification_set), found):
        node, reached, fork = ROOT, 1.0, bool(nodes)
        for offset, token in enumerate(rest):
            if (known := nodes.get((node, token))) is None:
                # Where it leaves an earlier n-gram, that one is the likelier.
                chance = _CHANCES[min(matched + offset, _LONGEST)] * (0.3 if fork else 1)
                if reached * chance < request.least_chance:
                    break
                known, fork = nodes.setdefault((node, token), len(nodes)), False
                chances.append(chance)
            node, reached = known, reached * chances[known]
    tokens, parents = [ord(token) for _, token in nodes], [parent for parent, _ in nodes]
    if request.scouts:
        _add_window(pool, options.window, request.depth, tokens, parents)
    scouts = len(tokens) - len(nodes)
    return Tree(tokens, parents, chances=chances + [0] * scouts, scouts=scouts) if tokens else None


def _add_window(
    pool: _Pool, window: int, depth: int, tokens: list[int], parents: list[int]
) -> None:
    """Column n guesses from n + 1 places ahead, and sees the first tokens of those before it."""
    while len(pool.columns) < window:  # Any start will do.
        pool.columns.append(pool.text[-1 - len(pool.columns) % len(pool.text)])
    first = ROOT
    for ahead, column in enumerate(pool.columns):
        if ahead + len(column) > depth:
            break
        parents += [first, *range(len(tokens), len(tokens) + len(column) - 1)]
        first = len(tokens)
        tokens += map(ord, column)
        pool.tips.append(len(tokens) - 1)
