"""The rule by which a draft that brings its own logits, or a threshold, is accepted."""

import torch
from torch import Tensor

from greenroom_actors.generation.draws import Guess


def weigh_guess(weights: Tensor, guess: Guess) -> Tensor | None:
    """None if the guess is accepted, or else the weights to draw another token by.

    With the target's chances p and the draft's q, a draft passes if p / q reaches its bar, and
    what p has beyond q replaces it if not. For a bar drawn at random, the token then follows p.
    """
    target = weights / weights.sum()
    if guess.logits is None:
        draft = torch.zeros_like(target)
        draft[guess.token] = 1
    else:
        draft = torch.as_tensor(guess.logits).to(target).softmax(0)
    if target[guess.token] / draft[guess.token] >= guess.bar:
        return None
    rest = (target - draft).clamp_(min=0)
    return rest if rest.sum() > 0 else weights
