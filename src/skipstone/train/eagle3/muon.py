"""The optimizer: Muon (Jordan et al., 2024) for matrices, and Adam for the norms' gains.

Muon replaces a matrix's momentum by the nearest orthogonal matrix, so that rare directions move as
fast as common ones. It learns much more than Adam from few tokens.
"""

import torch
from torch import Tensor

_MOMENTUM, _BETA2 = 0.9, 0.99
_WEIGHT_DECAY = 0.1
_ADAM_LR_SCALE = 0.3  # Adam's learning rate, relative to Muon's.
# The cost of orthogonalizing grows with the shorter side. Whole matrices would cost as much as
# the forward and backward passes, so bands of at most this many rows are treated separately.
_BAND = 96
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon:
    def __init__(self, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        self._weights = {name: w for name, w in weights.items() if w.requires_grad}
        self._dtype = dtype
        self.state = {f"momentum.{n}": torch.zeros_like(w) for n, w in self._weights.items()}
        self.state |= {
            f"squares.{n}": torch.zeros_like(w) for n, w in self._weights.items() if w.ndim == 1
        }

    @torch.no_grad()
    def step(self, lr: float, count: int) -> None:
        """Apply the gradients and drop them. `count` is this step's number, from 1."""
        for name, weight in self._weights.items():
            gradient, weight.grad = weight.grad, None
            assert gradient is not None
            momentum = self.state[f"momentum.{name}"].lerp_(gradient, 1 - _MOMENTUM)
            if weight.ndim == 1:
                squares = self.state[f"squares.{name}"].lerp_(gradient.square(), 1 - _BETA2)
                rms = (squares / (1 - _BETA2**count)).sqrt() + 1e-12
                weight.addcdiv_(momentum, rms, value=-_ADAM_LR_SCALE * lr)
            else:
                update = orthogonalize(gradient.lerp_(momentum, _MOMENTUM).to(self._dtype))
                weight.mul_(1 - lr * _WEIGHT_DECAY).sub_(update, alpha=lr)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Each band of rows, with its singular values brought near 1 by Newton-Schulz steps."""
    rows, columns = matrix.shape
    band = max(size for size in range(1, min(_BAND, columns) + 1) if rows % size == 0)
    x: Tensor = matrix.reshape(-1, band, columns)
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-20)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        x = factor @ x
    return x.reshape(rows, columns)
