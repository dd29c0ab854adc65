"""The rule by which a draft that brings its own logits, or a threshold, is accepted."""

import torch
from torch import Tensor

from greenroom_actors.schedulers.generation.draws import Guess


def weigh_guess(weights: Tensor, guess: Guess) -> Tensor | None:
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
