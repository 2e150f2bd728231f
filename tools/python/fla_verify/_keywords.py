"""flash-linear-attention's keywords, as the operators' own inputs and options.

A keyword means what it means there, or it is refused. Each function takes the name that the user called.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._errors import InputError
from ._operators import as_kernels_take, is_trained

# What to do in place of each argument that these kernels do not have.
_INSTEAD = {
    "cp_context": "leave it or return_intermediate_states out.",
    "gv": "gate the keys or the heads only.",
    "reverse": "flip the tokens before and after the call.",
}

_SAFE_LOWER_BOUND = -5


def refuse(function: str, **arguments: object) -> None:
    """Raises for the first argument that is set."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise InputError(f"{function}: {name} is set.", "these kernels do not have it.", _INSTEAD[name])


def require_chunk_size(function: str, chunk_size: int | None, sizes: Sequence[int] = (16, 32, 64)) -> None:
    """The size changes nothing here, but one that flash-linear-attention refuses is a mistake."""
    if chunk_size is not None and chunk_size not in sizes:
        raise InputError(
            f"{function}: chunk_size is {chunk_size!r}.",
            f"`chunk_size` must be either {' or '.join(map(str, sizes[:8]))}{' or ...' * (len(sizes) > 8)}.",
            "leave it out: the kernels choose their own chunks.",
        )


def require_sequences(
    function: str, cu_seqlens: Tensor | None, use_graph: bool, most: int | None, cp_context: object
) -> None:
    """A CUDA graph can capture any call here, but offsets that are not padded as promised are a mistake."""
    if use_graph and cp_context is not None:
        raise InputError(
            f"{function}: use_graph is set, and cp_context is given.",
            "its offsets are read on the host, so a graph could not replay other ones.",
            "leave use_graph out, and capture a graph for each packing.",
        )
    if use_graph and cu_seqlens is not None and most is not None and len(cu_seqlens) != most + 1:
        raise InputError(
            f"{function}: max_num_seqs is {most}, and cu_seqlens has {len(cu_seqlens) - 1} sequences.",
            "a graph's offsets keep their shape from one replay to the next.",
            "repeat the last offset up to max_num_seqs + 1 entries.",
        )


def into(
    function: str, out: Tensor | None, result: tuple[Tensor, Tensor | None]
) -> tuple[Tensor, Tensor | None]:
    """The result, with its output in `out` if that is given."""
    o, state = result
    if out is not None and (out.shape != o.shape or is_trained([o, out])):
        raise InputError(
            f"{function}: out has shape {list(out.shape)}, or the call needs gradients.",
            f"it must have v's shape, {list(o.shape)}, and has no backward.",
            "pass such a tensor under torch.no_grad(), or leave it out.",
        )
    return o if out is None else out.copy_(o), state


def l2norm_options(use_qk_l2norm_in_kernel: bool) -> dict[str, Any]:
    return {"use_q_l2norm": bool(use_qk_l2norm_in_kernel), "use_k_l2norm": bool(use_qk_l2norm_in_kernel)}


def oja_l2norm_options(function: str, of_q: bool, of_k: bool, of_both: bool | None) -> dict[str, Any]:
    if of_both and bool(of_q) != bool(of_k):
        raise InputError(
            f"{function}: use_qk_l2norm_in_kernel is set, and only one of use_q_l2norm and use_k_l2norm.",
            "they contradict each other.",
            "leave use_qk_l2norm_in_kernel out.",
        )
    if of_both is not None and not (of_both or of_q or of_k) and not torch.compiler.is_compiling():
        warnings.warn(
            f"{function}: use_qk_l2norm_in_kernel=False means no normalisation here, but "
            "flash-linear-attention 0.6.2 normalises q and k whenever that keyword is passed. "
            "Pass True for its results, or leave the keyword out.",
            stacklevel=3 if function.startswith("chunk") else 4,  # the other is `replayed`
        )
    return {"use_q_l2norm": bool(of_q or of_both), "use_k_l2norm": bool(of_k or of_both)}


def beta_options(function: str, beta: Tensor | None, is_logit: bool, doubled: bool) -> dict[str, Any]:
    if doubled and not is_logit:
        raise InputError(
            f"{function}: allow_neg_eigval is set without use_beta_sigmoid_in_kernel.",
            "it doubles the sigmoid that the kernel applies to beta.",
            "pass beta's logits and set both, or double beta yourself and set neither.",
        )
    if is_logit and beta is None:
        raise InputError(
            f"{function}: use_beta_sigmoid_in_kernel is set.",
            "there is no beta.",
            "pass beta, or leave the flag out.",
        )
    return {"beta_is_logit": bool(is_logit), "allow_neg_eigval": bool(doubled)}


def gate_options(
    function: str,
    g: Tensor | None,
    is_raw: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
) -> dict[str, Any]:
    """Without `is_raw` the others mean nothing, as in flash-linear-attention."""
    if not is_raw:
        return {}
    if A_log is None or g is None:
        raise InputError(
            f"{function}: use_gate_in_kernel is set.",
            "raw gates need both g and A_log.",
            "pass them; an A_log of zeros leaves the gates' rate as it is.",
        )
    if dt_bias is not None and g.dim() == 4:
        dt_bias = dt_bias.reshape(-1, g.shape[-1])
    bias = None if dt_bias is None else as_kernels_take(dt_bias)
    return {
        "A_log": as_kernels_take(A_log if A_log.dim() == 1 else A_log.flatten()),
        "dt_bias": bias,
        "lower_bound": lower_bound,
    }


def require_safe_bound(function: str, lower_bound: float | None) -> None:
    if lower_bound is None or not _SAFE_LOWER_BOUND <= lower_bound < 0:
        raise InputError(
            f"{function}: safe_gate and use_gate_in_kernel are set, and lower_bound is {lower_bound}.",
            f"safe_gate promises gates that a lower_bound in [{_SAFE_LOWER_BOUND}, 0) keeps in that range.",
            "pass such a lower_bound, or leave safe_gate out.",
        )


def is_v_first(function: str, state_v_first: bool, transpose_state_layout: bool | None) -> bool:
    if state_v_first and transpose_state_layout is not None:
        raise InputError(
            f"{function}: both state_v_first and transpose_state_layout are given.",
            "the second is the older name of the first.",
            "leave transpose_state_layout out.",
        )
    return bool(state_v_first or transpose_state_layout)


def with_head_decay(
    function: str, g: Tensor | None, g_gamma: Tensor | None, v: Tensor, head_first: bool
) -> Tensor | None:
    """The gates, given `g_gamma`: a log decay for each head, the same at every token."""
    if g_gamma is None:
        return g
    if g is not None:
        raise InputError(
            f"{function}: both g and g_gamma are given.",
            "flash-linear-attention allows only one of them.",
            "pass their sum as g.",
        )
    if g_gamma.requires_grad and torch.is_grad_enabled():
        raise InputError(
            f"{function}: g_gamma requires a gradient.",
            "flash-linear-attention gives it none.",
            "pass g_gamma.detach() to keep it fixed, or g=g_gamma.expand(B, T, H) to train it.",
        )
    return (g_gamma[:, None] if head_first else g_gamma).float().expand(v.shape[:3])
