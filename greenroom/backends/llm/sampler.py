"""From logits to tokens. Each row follows its own request's rules, and no other's."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from greenroom_actors.schedulers.generation.collector import StepInput
from greenroom_actors.schedulers.generation.sampling import (
    DraftToken,
    SampleRequest,
    SampleResult,
    SamplingParams,
)
from greenroom_actors.schedulers.generation.speculation.verification import (
    Verification,
    advance_requests,
)
from greenroom_actors.schedulers.generation.state import GenerationState

_FIRST_NUCLEUS = 256  # Most nuclei are smaller, and finding this many is far quicker than a sort.
_LEAST_TEMPERATURE = 1e-6
_SCORED_AT_ONCE = 32


def sample_step(step: StepInput, logits: Tensor) -> list[Verification]:
    """Give each request its next token, and one more for each of its drafts that is accepted."""

    def sample_rows(rows: list[int], requests: list[SampleRequest]) -> list[SampleResult]:
        contiguous = rows[-1] - rows[0] == len(rows) - 1
        return sample(logits[rows[0] : rows[-1] + 1] if contiguous else logits[rows], requests)

    first = 0
    for scheduled in step.scheduled:
        if scheduled.scored:
            score_prompt(scheduled.state, logits[first : first + scheduled.scored])
        first += scheduled.logit_rows
    return advance_requests(step.scheduled, step.sample_requests, sample_rows)


def score_prompt(state: GenerationState, logits: Tensor) -> None:
    """Each row scores the next of the prompt's tokens, by the model's own distribution."""
    scores = state.scores
    assert scores is not None
    for rows in torch.split(logits, _SCORED_AT_ONCE):
        logprobs, first = rows.float().log_softmax(1), state.unscored.start + 1
        tokens = torch.tensor(state.prompt[first : first + len(rows)], device=rows.device)
        own = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
        scores.logprobs += own
        scores.broken |= any(map(math.isnan, own))
        if scores.top_logprobs is not None:
            values, best = logprobs.topk(min(state.sampling.prompt_logprobs, rows.shape[1]))
            scores.top_logprobs += map(dict, map(zip, best.tolist(), values.tolist()))


def sample(logits: Tensor, requests: Sequence[SampleRequest]) -> list[SampleResult]:
    """`logits` is [requests, vocabulary], in the model's dtype, and may be overwritten."""
    if not requests:
        return []
    scores = logits.float()
    reported: dict[int, Tensor] = {}  # The log-probabilities of the rows that report them.
    for row, request in enumerate(requests):
        if request.candidates:
            reported[row] = scores[row].copy_(scores[row].log_softmax(0))
        elif request.sampling.logprobs is not False and not request.sampling.normalize_logprobs:
            reported[row] = scores[row].log_softmax(0)
        _constrain(scores, row, request, logits.dtype)
    tokens = argmax(scores)
    best = scores.gather(1, tokens[:, None])[:, 0].tolist()
    usable = [row for row, score in enumerate(best) if math.isfinite(score)]
    if rows := [row for row in usable if requests[row].uniform is not None]:
        weights = _weights(scores[rows], [requests[row].sampling for row in rows])
        tokens[rows] = _pick(weights, [requests[row].uniform or 0.0 for row in rows])
        for row, own in zip(rows, weights):
            if requests[row].sampling.normalize_logprobs:
                reported[row] = (own / own.sum()).log()
            if (draft_token := requests[row].draft_token) is not None:
                rest, uniform = rejection_sample(own, draft_token), requests[row].uniform or 0.0
                tokens[row] = draft_token.token if rest is None else _pick(rest[None], [uniform])[0]
    for row in usable:
        draft_token = requests[row].draft_token if requests[row].uniform is None else None
        if (
            draft_token is not None
            and rejection_sample(scores[row].softmax(0), draft_token) is None
        ):
            tokens[row] = draft_token.token
    results = [SampleResult([], broken=score != -math.inf) for score in best]
    chosen = tokens.tolist()
    for row in usable:
        if requests[row].sampling.normalize_logprobs and row not in reported:
            reported[row] = scores[row].log_softmax(0)
        results[row] = _report(requests[row], chosen[row], reported.get(row))
    return results


def sample_drafts(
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


def _constrain(all_scores: Tensor, row: int, request: SampleRequest, dtype: torch.dtype) -> None:
    sampling, device = request.sampling, all_scores.device
    if request.forced is not None:
        all_scores[row] = -math.inf
        all_scores[row, request.forced] = 0
        return
    if request.bias is not None:
        bias = torch.from_numpy(request.bias.values).to(device, dtype).float()
        all_scores[row].index_add_(0, torch.from_numpy(request.bias.tokens).to(device), bias)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list({*request.prompt, *request.output}), device=device)
        before = all_scores[row, seen]
        all_scores[row, seen] = torch.where(before < 0, before * penalty, before / penalty)
    if request.output and (sampling.presence_penalty or sampling.frequency_penalty):
        said = Counter(request.output)
        seen, counts = torch.tensor([list(said), list(said.values())], device=device)
        all_scores[row, seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if request.banned:
        all_scores[row, request.banned] = -math.inf
    if request.allowed is not None:
        all_scores[row].masked_fill_(torch.from_numpy(~request.allowed).to(device), -math.inf)
    if (first := request.first_timestamp) is not None:
        others = all_scores[row, :first]
        others.masked_fill_(all_scores[row, first:].logsumexp(0) > others.max(), -math.inf)
    if request.candidates and sampling.config.renormalize_logits:
        all_scores[row] -= all_scores[row].logsumexp(0).nan_to_num(neginf=0)


def argmax(scores: Tensor) -> Tensor:
    """A NaN counts as the largest. On a CPU, NumPy's is several times quicker."""
    return torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)


def _weights(scores: Tensor, samplings: Sequence[SamplingParams]) -> Tensor:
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


def _report(request: SampleRequest, token: int, logprobs: Tensor | None) -> SampleResult:
    if logprobs is None:
        return SampleResult([token])
    asked = request.sampling.logprobs
    top = _likeliest(logprobs, asked) if asked and asked is not True else None
    if not request.candidates:
        return SampleResult([token], [logprobs[token].item()], top)
    candidates = _likeliest(logprobs, request.candidates)
    return SampleResult(list(candidates), list(candidates.values()), top)


def _likeliest(logprobs: Tensor, count: int) -> dict[int, float]:
    values, tokens = logprobs.topk(min(count, len(logprobs)))
    return {t: value for t, value in zip(tokens.tolist(), values.tolist()) if value > -math.inf}


def rejection_sample(weights: Tensor, draft_token: DraftToken) -> Tensor | None:
    """None if the draft is accepted, or else the weights to draw another token by.

    With the target's chances p and the draft's q, a draft passes if p / q reaches its bar. For a
    bar drawn at random, what p has beyond q replaces it if not, so that the token follows p.
    """
    target = weights / weights.sum()
    if draft_token.logits is None:
        draft = torch.zeros_like(target)
        draft[draft_token.token] = 1
    else:
        draft = torch.as_tensor(draft_token.logits).to(target).softmax(0)
    # As a Python float, since in float32 a tiny bar is 0, which even a banned token reaches.
    if float(target[draft_token.token] / draft[draft_token.token]) >= draft_token.bar:
        return None
    if draft_token.lossy:
        return weights
    rest = (target - draft).clamp_(min=0)
    return rest if rest.sum() > 0 else weights
