"""From logits to tokens. Each row follows its own request's rules, and no other's."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from greenroom_actors.schedulers.generation.sampling import (
    DraftToken,
    SampleRequest,
    SampleResult,
    Sampling,
)
from greenroom_actors.schedulers.generation.state import GenerationState

_FIRST_NUCLEUS = 256  # Most nuclei are smaller, and finding this many is far quicker than a sort.
_LEAST_TEMPERATURE = 1e-6


def sample(logits: Tensor, draws: Sequence[SampleRequest]) -> list[SampleResult]:
    """`logits` is [draws, vocabulary], in the model's dtype, and may be overwritten."""
    if not draws:
        return []
    scores = logits.float()
    reported: dict[int, Tensor] = {}  # The log-probabilities of the rows that report them.
    for row, draw in enumerate(draws):
        if draw.candidates:
            reported[row] = scores[row].copy_(scores[row].log_softmax(0))
        elif draw.sampling.logprobs is not False and not draw.sampling.normalize_logprobs:
            reported[row] = scores[row].log_softmax(0)
        _constrain(scores, row, draw, logits.dtype)
    tokens = argmax(scores)
    best = scores.gather(1, tokens[:, None])[:, 0].tolist()
    usable = [row for row, score in enumerate(best) if math.isfinite(score)]
    if rows := [row for row in usable if draws[row].uniform is not None]:
        weights = _weights(scores[rows], [draws[row].sampling for row in rows])
        tokens[rows] = _pick(weights, [draws[row].uniform or 0.0 for row in rows])
        for row, own in zip(rows, weights):
            if draws[row].sampling.normalize_logprobs:
                reported[row] = (own / own.sum()).log()
            if (guess := draws[row].guess) is not None:
                rest, uniform = weigh_guess(own, guess), draws[row].uniform or 0.0
                tokens[row] = guess.token if rest is None else _pick(rest[None], [uniform])[0]
    for row in usable:
        guess = draws[row].guess if draws[row].uniform is None else None
        if guess is not None and weigh_guess(scores[row].softmax(0), guess) is None:
            tokens[row] = guess.token
    drawn = [SampleResult([], broken=score != -math.inf) for score in best]
    chosen = tokens.tolist()
    for row in usable:
        if draws[row].sampling.normalize_logprobs and row not in reported:
            reported[row] = scores[row].log_softmax(0)
        drawn[row] = _report(draws[row], chosen[row], reported.get(row))
    return drawn


def draw_drafts(
    logits: Tensor, states: Sequence[GenerationState]
) -> list[tuple[int, Tensor | None]]:
    """For each request, a draft model's token and the row that it was drawn from, if any.

    A request with a seed gets the likeliest, or its output would depend on how deep it drafted.
    """
    if not states:
        return []
    scores = logits.float()
    drafts: list[tuple[int, Tensor | None]] = [(token, None) for token in argmax(scores).tolist()]
    for row, state in enumerate(states):
        if state.random is not None and state.sampling.seed is None:
            weights = _weights(scores[row : row + 1].nan_to_num_(), [state.sampling])
            drafts[row] = int(_pick(weights, [state.random.random()])), weights[0].log_()
    return drafts


def _constrain(all_scores: Tensor, row: int, draw: SampleRequest, dtype: torch.dtype) -> None:
    sampling, device = draw.sampling, all_scores.device
    if draw.bias is not None:
        bias = torch.from_numpy(draw.bias.values).to(device, dtype).float()
        all_scores[row].index_add_(0, torch.from_numpy(draw.bias.tokens).to(device), bias)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list({*draw.prompt, *draw.output}), device=device)
        before = all_scores[row, seen]
        all_scores[row, seen] = torch.where(before < 0, before * penalty, before / penalty)
    if draw.output and (sampling.presence_penalty or sampling.frequency_penalty):
        said = Counter(draw.output)
        seen, counts = torch.tensor([list(said), list(said.values())], device=device)
        all_scores[row, seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if draw.banned:
        all_scores[row, draw.banned] = -math.inf
    if draw.allowed is not None:
        all_scores[row].masked_fill_(torch.from_numpy(~draw.allowed).to(device), -math.inf)


def argmax(scores: Tensor) -> Tensor:
    """A NaN counts as the largest. On a CPU, NumPy's is several times quicker."""
    return torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)


def _weights(scores: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Each token's chance up to a factor, after temperature, top-k, top-p and min-p in turn."""
    vocabulary = scores.shape[1]
    settings = [
        (
            max(sampling.temperature, _LEAST_TEMPERATURE),
            min(sampling.top_k or vocabulary, vocabulary),
            sampling.top_p,
            sampling.min_p,
        )
        for sampling in samplings
    ]
    temperature, top_k, top_p, floor = scores.new_tensor(settings).T[..., None]
    weights = scores.sub_(scores.amax(1, keepdim=True)).div_(temperature).exp_()
    cuts = [k if k < vocabulary else _FIRST_NUCLEUS * (p < 1) for _, k, p, _ in settings]
    if count := min(max(cuts), vocabulary):
        floor = torch.maximum(floor, _least_kept(weights, top_k.long(), top_p, count))
    return weights.masked_fill_(weights < floor, 0)


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor, count: int) -> Tensor:
    """The smallest weight in each row that top-k and top-p keep, sought among `count` at first."""
    vocabulary = weights.shape[1]
    uncut = (top_k == vocabulary) & (top_p >= 1)
    while True:
        top = weights.topk(count).values
        running = top.cumsum(1)
        in_top_k = running.gather(1, top_k.clamp(max=count) - 1)
        mass = torch.where(top_k < vocabulary, in_top_k, weights.sum(1, keepdim=True))
        nucleus = (running < top_p * mass).sum(1, keepdim=True) + 1
        kept = torch.where(top_p < 1, torch.minimum(nucleus, top_k), top_k)
        if count == vocabulary or bool(((kept <= count) | uncut).all()):
            return top.gather(1, kept.clamp(max=count) - 1).masked_fill_(uncut, 0)
        count = min(count * 16, vocabulary)


def _pick(weights: Tensor, uniforms: list[float]) -> Tensor:
    running = weights.cumsum(1, dtype=torch.float64)
    targets = running.new_tensor(uniforms)[:, None] * running[:, -1:]
    return torch.searchsorted(running, targets, right=True)[:, 0]


def _report(draw: SampleRequest, token: int, logprobs: Tensor | None) -> SampleResult:
    if logprobs is None:
        return SampleResult([token])
    asked = draw.sampling.logprobs
    top = _likeliest(logprobs, asked) if asked and asked is not True else None
    if not draw.candidates:
        return SampleResult([token], [logprobs[token].item()], top)
    candidates = _likeliest(logprobs, draw.candidates)
    return SampleResult(list(candidates), list(candidates.values()), top)


def _likeliest(logprobs: Tensor, count: int) -> dict[int, float]:
    values, tokens = logprobs.topk(min(count, len(logprobs)))
    return {t: value for t, value in zip(tokens.tolist(), values.tolist()) if value > -math.inf}


def weigh_guess(weights: Tensor, guess: DraftToken) -> Tensor | None:
    """None if the guess is accepted, or else the weights to draw another token by.

    With the target's chances p and the draft's q, a draft passes if p / q reaches its bar. For a
    bar drawn at random, what p has beyond q replaces it if not, so that the token follows p.
    """
    target = weights / weights.sum()
    if guess.logits is None:
        draft = torch.zeros_like(target)
        draft[guess.token] = 1
    else:
        draft = torch.as_tensor(guess.logits).to(target).softmax(0)
    # As a Python float, since in float32 a tiny bar is 0, which even a banned token reaches.
    if float(target[guess.token] / draft[guess.token]) >= guess.bar:
        return None
    if guess.lossy:
        return weights
    rest = (target - draft).clamp_(min=0)
    return rest if rest.sum() > 0 else weights
