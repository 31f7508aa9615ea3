"""The input layers that both networks use."""

import torch
from torch import Tensor, nn

TOKEN_WIDTH = 4


class TokenEmbedding(nn.Embedding):
    def __init__(self, token_count: int) -> None:
        super().__init__(token_count + 1, TOKEN_WIDTH, padding_idx=0)
        with torch.no_grad():
            self.weight *= 0.1

    def forward(self, tokens: Tensor) -> Tensor:
        """[..., columns] -> [..., columns * TOKEN_WIDTH]. Token 0, an unknown value, embeds as zeros."""
        return super().forward(tokens).flatten(-2)


class Projection(nn.Module):
    """A linear map of standardised columns and of extra inputs. The scaling folds into the weights at export."""

    centre: Tensor
    scale: Tensor

    def __init__(self, column_mask: list[bool], extra_width: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(len(column_mask) + extra_width, width)
        self.register_buffer("centre", torch.zeros(len(column_mask) + extra_width))
        self.register_buffer("scale", torch.tensor([*column_mask, *[True] * extra_width]).float())

    def calibrate(self, rows: Tensor) -> None:
        """Standardise by the statistics of `rows`. A constant column gets scale 0, so it can never affect a score."""
        if len(rows) > 1:
            deviation = rows.std(0)
            column_count = rows.shape[1]
            self.centre[:column_count] = rows.mean(0)
            self.scale[:column_count] *= (deviation > 0) / deviation.clamp(min=0.25)

    def forward(self, *parts: Tensor) -> Tensor:
        """[..., columns] and [..., extra_width] -> [rows, width]. ONNX Runtime is fastest on 2-D matrices."""
        matrices = [part.flatten(0, -2) for part in parts if part.shape[-1]]
        weight = self.linear.weight * self.scale
        rows = torch.cat(matrices, 1) if len(matrices) > 1 else matrices[0]
        return nn.functional.linear(rows, weight, self.linear.bias - weight @ self.centre)
