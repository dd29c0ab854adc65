"""Adam, run in the eigenvectors of each matrix's gradients (the method known as SOAP).

A model's states lean heavily in a few directions, and a run of minutes has only hundreds of steps.
Plain Adam spends most of them on those directions.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.97
_STEPS_PER_BASIS = 16


class _Block:
    """A vector, or a part of a matrix. Its steps are relative to the size that it starts with."""

    def __init__(self, weight: Tensor, gradient: Tensor) -> None:
        self._weight, self._gradient = weight, gradient
        self._size = float(weight.square().mean().sqrt())
        self._mean, self._square = torch.zeros_like(weight), torch.zeros_like(weight)
        sides = weight.shape if weight.ndim == 2 else ()
        self._spreads = [weight.new_zeros(side, side) for side in sides]
        self._bases = [torch.eye(side, device=weight.device) for side in sides]

    def step(self, count: int, rate: float, decay: float) -> None:
        gradient = self._gradient
        if self._spreads and (count <= _STEPS_PER_BASIS or count % 2 == 0):
            for spread, side in zip(self._spreads, (gradient, gradient.T)):
                spread.addmm_(side, side.T, beta=_MEMORY)
            if count % _STEPS_PER_BASIS == 0 or count in (1, 2, 4, 8):
                mean = self._out_of_basis(self._mean)
                self._bases = [_eigenvectors(spread) for spread in self._spreads]
                self._mean = self._into_basis(mean)
        gradient = self._into_basis(gradient)
        self._mean.lerp_(gradient, 1 - _MOMENTUM)
        self._square.lerp_(gradient.square(), 1 - _MEMORY)
        spread = (self._square / (1 - _MEMORY**count)).sqrt_().add_(1e-12)
        # The clamp is for the steps just after a change of basis, when the spread is out of date.
        change = (self._mean / (1 - _MOMENTUM**count) / spread).clamp_(-2, 2)
        if self._spreads:
            self._weight.mul_(1 - rate * decay)
        self._weight.sub_(self._out_of_basis(change), alpha=rate * self._size)

    def _into_basis(self, x: Tensor) -> Tensor:
        return self._bases[0].T @ x @ self._bases[1] if self._bases else x

    def _out_of_basis(self, x: Tensor) -> Tensor:
        return self._bases[0] @ x @ self._bases[1].T if self._bases else x


class Optimizer:
    def __init__(self, parameters: Iterable[Tensor], block_size: int, decay: float) -> None:
        self._decay = decay
        self._count = 0
        self._gradients: list[Tensor] = []
        self._blocks: list[_Block] = []
        for parameter in parameters:
            parameter.grad = gradient = torch.zeros_like(parameter)
            self._gradients.append(gradient)
            weights, gradients = (_split(x, block_size) for x in (parameter.detach(), gradient))
            self._blocks += map(_Block, weights, gradients)

    def step(self, rate: float) -> None:
        """Applies the gradients, and clears them."""
        self._count += 1
        for block in self._blocks:
            block.step(self._count, rate, self._decay)
        for gradient in self._gradients:
            gradient.zero_()


def _split(tensor: Tensor, size: int) -> list[Tensor]:
    if tensor.ndim != 2:
        return [tensor]
    return [block for rows in torch.split(tensor, size) for block in torch.split(rows, size, 1)]


def _eigenvectors(spread: Tensor) -> Tensor:
    # Without the ridge, the many eigenvalues that are zero at first can stop it converging.
    ridge = torch.eye(len(spread), device=spread.device) * 1e-6
    vectors: Tensor = torch.linalg.eigh(spread / spread.trace().clamp(min=1e-30) + ridge)[1]
    return vectors
