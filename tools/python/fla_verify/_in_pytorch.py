"""The functions of `fla_verify.ops` that have no kernel of ours, in PyTorch and in fp32."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_QUERIES = 256  # whose scores are in memory at a time
_BASED_EPSILON = 1e-6


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Log decays from raw gates [..., HV, K]. `use_gate_in_kernel` saves this pass."""
    biased = g.float() if dt_bias is None else g.float() + dt_bias.reshape(g.shape[-2:])
    rate = 1.0 if A_log is None else A_log.float().exp().reshape(-1, 1)
    if lower_bound is not None:
        return (lower_bound * torch.sigmoid(rate * biased)).to(output_dtype)
    return (-rate * torch.nn.functional.softplus(biased)).to(output_dtype)


def fused_gdn_gate(
    g: Tensor, A_log: Tensor, dt_bias: Tensor | None = None, output_dtype: torch.dtype = torch.float32
) -> Tensor:
    """Log decays from raw gates [..., HV]. `use_gate_in_kernel` saves this pass."""
    return fused_kda_gate(g[..., None], A_log, dt_bias, None, output_dtype)[..., 0]


def quadratic_based(q: Tensor, k: Tensor, v: Tensor, scale: float | None, use_norm: bool) -> Tensor:
    """Based from its scores, for features that are too many to hold as a state."""
    factor = q.shape[-1] ** -0.5 if scale is None else scale
    k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            scores = factor * torch.einsum("bihc,bjhc->bhij", queries.float(), keys)
            weights = (1 + scores + scores.square() / 2).tril(keys.shape[1] - queries.shape[1])
            if use_norm:
                weights = weights / (weights.sum(-1, keepdim=True) + _BASED_EPSILON)
            return torch.einsum("bhij,bjhc->bihc", weights, values).to(q.dtype)

    ends = range(_QUERIES, max(q.shape[1], 1) + _QUERIES, _QUERIES)
    blocks = [(q[:, end - _QUERIES : end], k[:, :end], v[:, :end]) for end in ends]
    return torch.cat([checkpoint(attend, *block, use_reentrant=False) for block in blocks], 1)
