"""From logits to tokens. Each row follows its own request's rules, and no other's."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from greenroom.backends.llm.speculation.accept import weigh_guess
from greenroom_actors.schedulers.generation.draws import Draw, Drawn
from greenroom_actors.schedulers.generation.sampling import Sampling
from greenroom_actors.schedulers.generation.state import Slot

_FIRST_NUCLEUS = 256  # Most nuclei are smaller, and finding this many is far quicker than a sort.
_LEAST_TEMPERATURE = 1e-6


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[Drawn]:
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
    drawn = [Drawn([], broken=score != -math.inf) for score in best]
    chosen = tokens.tolist()
    for row in usable:
        if draws[row].sampling.normalize_logprobs and row not in reported:
            reported[row] = scores[row].log_softmax(0)
        drawn[row] = _report(draws[row], chosen[row], reported.get(row))
    return drawn


def draw_drafts(logits: Tensor, slots: Sequence[Slot]) -> list[tuple[int, Tensor | None]]:
    """A draft model's token for each slot, with the row of `logits` that it was drawn from, if any.

    A request with a seed gets the likeliest, or its output would depend on how deep it drafted.
    """
    if not slots:
        return []
    scores = logits.float()
    drafts: list[tuple[int, Tensor | None]] = [(token, None) for token in argmax(scores).tolist()]
    for row, slot in enumerate(slots):
        if slot.random is not None and slot.sampling.seed is None:
            weights = _weights(scores[row : row + 1].nan_to_num_(), [slot.sampling])
            drafts[row] = int(_pick(weights, [slot.random.random()])), weights[0].log_()
    return drafts


def _constrain(all_scores: Tensor, row: int, draw: Draw, dtype: torch.dtype) -> None:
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


def _report(draw: Draw, token: int, logprobs: Tensor | None) -> Drawn:
    if logprobs is None:
        return Drawn([token])
    asked = draw.sampling.logprobs
    top = _likeliest(logprobs, asked) if asked and asked is not True else None
    if not draw.candidates:
        return Drawn([token], [logprobs[token].item()], top)
    candidates = _likeliest(logprobs, draw.candidates)
    return Drawn(list(candidates), list(candidates.values()), top)


def _likeliest(logprobs: Tensor, count: int) -> dict[int, float]:
    values, tokens = logprobs.topk(min(count, len(logprobs)))
    return {t: value for t, value in zip(tokens.tolist(), values.tolist()) if value > -math.inf}
