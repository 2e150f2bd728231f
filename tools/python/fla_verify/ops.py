"""This project's CUDA kernels, under flash-linear-attention's names and signatures.

    from fla_verify.ops import chunk_gated_oja_rule  # was: from fla.ops.gated_oja_rule import ...

They work with autograd, torch.compile and CUDA graphs. CPU tensors get the `cpu` implementation. Arguments
that only steer flash-linear-attention's own tiling are accepted, and change nothing. `serve` adds what
serving engines need. docs/ops.md has the differences, and docs/operators.md the definitions.
"""

import math

import torch
from torch import Tensor

from ._declared import require_choice
from ._errors import InputError
from ._in_pytorch import fused_gdn_gate, fused_kda_gate, quadratic_based
from ._operators import as_given, batch_invariant, in_one_type, run, token_major
from ._partition import build_cp_context
from ._rules import (
    chunk_delta_rule,
    chunk_gated_delta_rule,
    chunk_gated_oja_rule,
    chunk_gla,
    chunk_kda,
    chunk_simple_gla,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gated_oja_rule,
    fused_recurrent_gla,
    fused_recurrent_kda,
    fused_recurrent_simple_gla,
)
from ._serving import serve

__all__ = [
    "batch_invariant",
    "build_cp_context",
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gated_oja_rule",
    "chunk_gdn",
    "chunk_gla",
    "chunk_kda",
    "chunk_scaled_dot_kkt_fwd",
    "chunk_simple_gla",
    "fused_chunk_based",
    "fused_chunk_gla",
    "fused_gdn_gate",
    "fused_kda_gate",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_oja_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_simple_gla",
    "parallel_based",
    "parallel_path_attention",
    "parallel_path_attn",
    "parallel_path_fwd_fn",
    "serve",
    "solve_tril",
]

chunk_gdn, fused_recurrent_gdn = chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
fused_chunk_gla = chunk_gla

_WIDEST_BASED_KERNEL = 16


def fused_chunk_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    use_norm: bool = True,
    head_first: bool = False,
    *,
    use_scale: bool = True,
    use_normalize: bool | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Second-order Taylor linear attention.

    `use_scale=False` means `scale=1`, and `use_normalize` is `use_norm`.
    """
    if isinstance(scale, bool):
        raise InputError(
            f"scale is {scale}.",
            "older releases had use_scale in that place, and took [B, heads, T, dim].",
            f"pass use_scale={scale}, head_first=True.",
        )
    tensors = token_major(head_first, q=q, k=k, v=v)
    scale = scale if use_scale else 1.0
    use_norm = bool(use_norm if use_normalize is None else use_normalize)
    mixed = in_one_type(tensors, q.dtype, in_chunks=True)
    o = run("based", "chunk", **mixed, cu_seqlens=cu_seqlens, scale=scale, use_norm=use_norm)[0]
    return as_given(head_first, o.to(q.dtype))


def parallel_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    use_norm: bool = True,
    head_first: bool = False,
    *,
    use_scale: bool = True,
    use_normalize: bool | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`fused_chunk_based`, which also takes K above 16. That runs in PyTorch, and has no packing."""
    if q.shape[-1] <= _WIDEST_BASED_KERNEL or cu_seqlens is not None or isinstance(scale, bool):
        older = {"use_scale": use_scale, "use_normalize": use_normalize}
        return fused_chunk_based(q, k, v, scale, use_norm, head_first, **older, cu_seqlens=cu_seqlens)  # type: ignore[arg-type]
    q, k, v = (as_given(head_first, x) for x in (q, k, v))
    use_norm = bool(use_norm if use_normalize is None else use_normalize)
    return as_given(head_first, quadratic_based(q, k, v, scale if use_scale else 1.0, use_norm))


def _gates_from_sums(sums: Tensor, chunk_size: int, cu_seqlens: Tensor | None) -> Tensor:
    """Natural log gates per token, from base-2 sums within each chunk."""
    place = torch.arange(sums.shape[1], device=sums.device)
    if cu_seqlens is not None:
        offsets = cu_seqlens.long()
        place = place - offsets[torch.bucketize(place, offsets, right=True) - 1]
    sums = sums.float()
    return (sums - torch.where((place % chunk_size == 0)[:, None], 0.0, sums.roll(1, 1))) * math.log(2)


def chunk_scaled_dot_kkt_fwd(
    k: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    output_dtype: torch.dtype = torch.float32,
    chunk_indices: Tensor | None = None,
    use_graph: bool = False,
    *,
    head_first: bool = False,
) -> Tensor:
    """Each chunk's beta K K^T, strictly lower. `g` is summed within each chunk, in base 2."""
    tensors = token_major(head_first, k=k, g=g, beta=k.new_ones(k.shape[:3]) if beta is None else beta)
    if (sums := tensors["g"]) is not None:
        tensors["g"] = _gates_from_sums(sums, chunk_size, cu_seqlens)
    options = {"cu_seqlens": cu_seqlens, "chunk_size": chunk_size, "output_dtype": output_dtype}
    return as_given(head_first, run("scaled_dot_kkt", "chunk", **tensors, **options)[0])


def solve_tril(
    A: Tensor,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    dot_precision: str | None = None,
    method: str | None = None,
    use_graph: bool = False,
    *,
    head_first: bool = False,
) -> Tensor:
    """The inverse of I + A for each chunk, at fp32's precision. `output_dtype=None` means A's."""
    require_choice("dot_precision", dot_precision or "ieee", ["ieee", "tf32", "tf32x3", "bf16x3"])
    require_choice("method", method or "forward_substitution", ["forward_substitution", "recursive_doubling"])
    tensors, dtype = token_major(head_first, A=A), A.dtype if output_dtype is None else output_dtype
    return as_given(
        head_first, run("solve_tril", "chunk", **tensors, cu_seqlens=cu_seqlens, output_dtype=dtype)[0]
    )


def parallel_path_fwd_fn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    g_cumsum: Tensor | None,
    w1: Tensor,
    w2: Tensor,
    scale: float | None,
    L: Tensor,
    M: Tensor,
    cu_seqlens: Tensor | None,
    BT: int,
    BS: int,
    chunk_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """PaTH's pass over earlier blocks of `BS` tokens. It has no backward."""
    tensors = {"q": q, "k": k, "v": v, "o": o, "w1": w1, "w2": w2, "L": L, "M": M, "g_cumsum": g_cumsum}
    o_new, L_new = run("path_fwd_stage", "", **tensors, cu_seqlens=cu_seqlens, scale=scale, block_size=BS)
    return o_new, L_new


def parallel_path_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    use_cache: bool = False,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """PaTH attention: the output and, with `use_cache`, the transformed keys."""
    tensors = token_major(head_first, q=q, k=k, v=v, w=w, beta=beta, g=g)
    o, _, k_cache = run("path_attn", "", **tensors, cu_seqlens=cu_seqlens, scale=scale)
    return as_given(head_first, o), as_given(head_first, k_cache) if use_cache else None


parallel_path_attention = parallel_path_attn
