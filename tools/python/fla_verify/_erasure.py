"""The error that a chunked kernel keeps and a loop over tokens erases.

A delta rule erases what its state holds along each new key, and so it also erases the rounding errors of
earlier tokens with that key. A chunked kernel forms all of a chunk's updates from one state, so their errors
add up. The count of tokens whose errors meet is the sum over the other tokens j of a chunk of

    beta (2 - beta) (k_i . k_j)^2

It is 63 for one repeated key with beta = 1, and below 1 for random keys of size 64.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._description import Description
from ._reference import Tensors

_CHUNK = 64


def _alignment(keys: Tensor) -> float:
    """Of [..., T, K], in the chunk where it is largest."""
    chunks: tuple[Tensor, ...] = torch.split(F.normalize(keys, dim=-1), _CHUNK, -2)
    return max(float(2 * (k @ k.mT).tril(-1).square().sum((-2, -1)).max()) / k.shape[-2] for k in chunks)


def erased_tokens(description: Description, arguments: Tensors) -> float:
    """That count, less the one token that every limit allows for."""
    given = [(i, arguments[i.name]) for i in description.inputs if i.name in arguments]
    given = [(i, x) for i, x in given if "T" in i.axes and x.numel()]
    keys = [x.movedim(i.axes.index("T"), -2) for i, x in given if i.role == "unit" and i.axes[-1] != "T"]
    strengths = [float((x * (2 - x)).mean()) for i, x in given if i.role == "step"]
    return max(0.0, max(map(_alignment, keys), default=0.0) * max(strengths, default=1.0) - 1)


def mean_within_a_chunk(power: Tensor, axes: list[str]) -> Tensor:
    """Over the tokens on either side, or over all rows of a state."""
    if "T" not in axes:
        return power
    rows = power.movedim(axes.index("T"), -1)
    flat = rows.reshape(-1, 1, rows.shape[-1])
    pooled = F.avg_pool1d(flat, 2 * _CHUNK + 1, 1, _CHUNK, count_include_pad=False)
    return torch.movedim(pooled.view(rows.shape), -1, axes.index("T"))
