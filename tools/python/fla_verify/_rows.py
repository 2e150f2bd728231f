"""Sizes of a tensor's rows. A row is what one token, or one sequence, has for one head."""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64  # tokens, as in most kernels


def row_power(x: Tensor, axes: list[str]) -> Tensor:
    """The mean square over the sizes, whose axes stay."""
    sizes = [i for i, axis in enumerate(axes) if axis not in ("B", "T", "N") and not axis.startswith("H")]
    return x.square().mean(sizes, keepdim=True) if sizes else x.square()


def mean_within_a_chunk(power: Tensor, axes: list[str]) -> Tensor:
    """Over the tokens on either side, if it has tokens."""
    if "T" not in axes:
        return power
    rows = power.movedim(axes.index("T"), -1)
    flat = rows.reshape(-1, 1, rows.shape[-1])
    pooled = F.avg_pool1d(flat, 2 * CHUNK + 1, 1, CHUNK, count_include_pad=False)
    return torch.movedim(pooled.view(rows.shape), -1, axes.index("T"))
