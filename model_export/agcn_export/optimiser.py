"""The optimiser: Muon for the history network's weight matrices, and AdamW for all other parameters."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

WEIGHT_DECAY = 0.05
_MUON_RATE_FACTOR = 5  # Muon's learning rate, as a multiple of AdamW's. Its weight decay is divided by the same factor.
_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalised (Jordan et al., 2024), in float32.

    `torch.optim.Muon` always iterates in bfloat16. On a CPU without such instructions its step takes 14 times as long,
    which is longer than the forward and backward passes together.
    """

    def __init__(self, matrices: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                update = _orthogonalise(matrix.grad.lerp(momentum, _MOMENTUM))
                scale = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"] * scale)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved towards 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


def build_optimisers(
    network: nn.Module, learning_rate: float, sharing_factor: float, uses_muon: bool
) -> list[torch.optim.Optimizer]:
    """Build optimisers that together cover all parameters.

    Args:
        network: The network to train.
        learning_rate: AdamW's rate for independent samples.
        sharing_factor: From the dataset. The positives of a basket are correlated, so their gradients are noisier: the
            rate is divided by this factor, and the weight decay is multiplied by its square.
        uses_muon: Whether Muon takes the hidden linear layers.

    Returns:
        One or two optimisers.
    """
    rate, decay = learning_rate / sharing_factor, WEIGHT_DECAY * sharing_factor**2
    layers = [module for module in network.modules() if isinstance(module, nn.Linear) and module.out_features > 1]
    matrices: list[Tensor] = [layer.weight for layer in layers] if uses_muon else []
    others = [parameter for parameter in network.parameters() if all(parameter is not matrix for matrix in matrices)]
    adamw = torch.optim.AdamW(others, rate, weight_decay=decay, fused=True)
    if not matrices:
        return [adamw]
    return [adamw, Muon(matrices, rate * _MUON_RATE_FACTOR, decay / _MUON_RATE_FACTOR)]
