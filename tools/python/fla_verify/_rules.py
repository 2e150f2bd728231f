"""The recurrences of `fla_verify.ops`. Each returns the output and, on request, the final state.

Each signature is flash-linear-attention 0.6.2's, followed by the keywords that it reads from **kwargs. None
hides a keyword, because callers such as transformers pass only those that a signature names. None has a
keyword that the original would ignore, such as `lower_bound` on the gated delta rule.

The token-by-token functions add `inplace_final_state`, which overwrites `initial_state` and returns it. Every
chunked function takes `cp_context`.
"""

from typing import Any

from torch import Tensor

from ._context_parallel import run_across_ranks
from ._errors import InputError
from ._keywords import (
    beta_options,
    gate_options,
    into,
    is_v_first,
    l2norm_options,
    oja_l2norm_options,
    refuse,
    require_chunk_size,
    require_safe_bound,
    require_sequences,
    with_head_decay,
)
from ._operators import RecurrenceCall, run_recurrence
from ._replay import Result, replayed
from ._serving import run_with_chunk_states

Results = tuple[Any, ...]  # a Result and, with return_intermediate_states, the state that enters each chunk


def _in_chunks(
    call: RecurrenceCall,
    cp_context: object,
    with_states: bool = False,
    chunk_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> Results:
    if with_states:
        refuse(f"chunk_{call.op}", cp_context=cp_context)
        return run_with_chunk_states(call, chunk_size, cu_seqlens_cpu)
    return run_recurrence(call, "chunk") if cp_context is None else run_across_ranks(call, cp_context)


def _rates(g: Tensor | None, A_log: Tensor | None, is_raw: bool, head_first: bool) -> Tensor | None:
    """KDA's raw gates may come without A_log, which then is 0."""
    return (
        g.new_zeros(g.shape[1 if head_first else 2]) if is_raw and A_log is None and g is not None else A_log
    )


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
    cp_context: object = None,
    head_first: bool = False,
) -> Result:
    """The delta rule, in chunks."""
    require_chunk_size("chunk_delta_rule", chunk_size)
    tokens = {"q": q, "k": k, "v": v, "beta": beta}
    options = l2norm_options(use_qk_l2norm_in_kernel)
    call = RecurrenceCall(
        "delta_rule", tokens, options, head_first, scale, initial_state, output_final_state, cu_seqlens
    )
    return _in_chunks(call, cp_context)


@replayed
def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
    inplace_final_state: bool = False,
) -> Result:
    """The delta rule, token by token."""
    tokens = {"q": q, "k": k, "v": v, "beta": beta}
    options = l2norm_options(use_qk_l2norm_in_kernel)
    call = RecurrenceCall(
        "delta_rule", tokens, options, head_first, scale, initial_state, output_final_state, cu_seqlens
    )
    return run_recurrence(call, "recurrent", inplace_final_state)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    transpose_state_layout: bool | None = None,
    chunk_size: int | None = None,
    head_first: bool = False,
) -> Results:
    """The gated delta rule, in chunks."""
    name, op = "chunk_gated_delta_rule", "gated_delta_rule"
    require_sequences(name, cu_seqlens, use_graph, max_num_seqs, cp_context)
    require_chunk_size(name, chunk_size)
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    options = {
        **l2norm_options(use_qk_l2norm_in_kernel),
        **beta_options(name, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **gate_options(name, g, use_gate_in_kernel, A_log, dt_bias),
    }
    v_first = is_v_first(name, state_v_first, transpose_state_layout)
    call = RecurrenceCall(
        op, tokens, options, head_first, scale, initial_state, output_final_state, cu_seqlens, v_first
    )
    return _in_chunks(call, cp_context, return_intermediate_states, chunk_size, cu_seqlens_cpu)


@replayed
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
    head_first: bool = False,
    inplace_final_state: bool = False,
) -> Result:
    """The gated delta rule, token by token. With `gk`, a gate for each key channel, it is KDA."""
    name, op = "fused_recurrent_gated_delta_rule", "gated_delta_rule"
    refuse(name, gv=gv)
    if gk is not None:
        if use_gate_in_kernel:
            raise InputError(
                f"{name}: use_gate_in_kernel is set.",
                "these kernels do not have it beside gk.",
                "use fused_recurrent_kda.",
            )
        op, g = "kda", gk if g is None else gk.float() + g[..., None]
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    options = {
        **l2norm_options(use_qk_l2norm_in_kernel),
        **beta_options(name, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **gate_options(name, g, use_gate_in_kernel, A_log, dt_bias),
    }
    v_first = is_v_first(name, state_v_first, transpose_state_layout)
    call = RecurrenceCall(
        op, tokens, options, head_first, scale, initial_state, output_final_state, cu_seqlens, v_first
    )
    return run_recurrence(call, "recurrent", inplace_final_state)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    transpose_state_layout: bool | None = None,
    chunk_size: int | None = None,
    head_first: bool = False,
) -> Results:
    """KDA, in chunks."""
    name, A_log = "chunk_kda", _rates(g, A_log, use_gate_in_kernel, head_first)
    require_sequences(name, cu_seqlens, use_graph, max_num_seqs, cp_context)
    if safe_gate and use_gate_in_kernel:
        require_safe_bound(name, lower_bound)
    require_chunk_size(name, chunk_size, (32, 64))
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    options = {
        **l2norm_options(use_qk_l2norm_in_kernel),
        **beta_options(name, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **gate_options(name, g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
    }
    v_first = is_v_first(name, state_v_first, transpose_state_layout)
    call = RecurrenceCall(
        "kda", tokens, options, head_first, scale, initial_state, output_final_state, cu_seqlens, v_first
    )
    return _in_chunks(call, cp_context, return_intermediate_states, chunk_size, cu_seqlens_cpu)


@replayed
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
    head_first: bool = False,
    safe_gate: bool = False,
    disable_recompute: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_size: int | None = None,
    inplace_final_state: bool = False,
) -> Result:
    """KDA, token by token. Like the original, it takes the tiling keywords of `chunk_kda`."""
    name, A_log = "fused_recurrent_kda", _rates(g, A_log, use_gate_in_kernel, head_first)
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    options = {
        **l2norm_options(use_qk_l2norm_in_kernel),
        **beta_options(name, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **gate_options(name, g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
    }
    v_first = is_v_first(name, state_v_first, transpose_state_layout)
    call = RecurrenceCall(
        "kda", tokens, options, head_first, scale, initial_state, output_final_state, cu_seqlens, v_first
    )
    return run_recurrence(call, "recurrent", inplace_final_state)


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
    cp_context: object = None,
    head_first: bool = False,
) -> Result:
    """Simple GLA, in chunks."""
    g = with_head_decay("chunk_simple_gla", g, g_gamma, v, head_first)
    require_chunk_size("chunk_simple_gla", chunk_size, [2**n for n in range(31)])
    tokens = {"q": q, "k": k, "v": v, "g": g}
    call = RecurrenceCall(
        "simple_gla",
        tokens,
        {},
        head_first,
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        state_v_first,
    )
    return _in_chunks(call, cp_context)


@replayed
def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
    head_first: bool = False,
    inplace_final_state: bool = False,
) -> Result:
    """Simple GLA, token by token."""
    name = "fused_recurrent_simple_gla"
    refuse(name, reverse=reverse)
    g = with_head_decay(name, g, g_gamma, v, head_first)
    tokens = {"q": q, "k": k, "v": v, "g": g}
    v_first = is_v_first(name, state_v_first, transpose_state_layout)
    call = RecurrenceCall(
        "simple_gla", tokens, {}, head_first, scale, initial_state, output_final_state, cu_seqlens, v_first
    )
    return into(name, out, run_recurrence(call, "recurrent", inplace_final_state))


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
    *,
    cp_context: object = None,
    head_first: bool = False,
) -> Results:
    """GLA, in chunks."""
    tokens = {"q": q, "k": k, "v": v, "g": g}
    call = RecurrenceCall(
        "gla", tokens, {}, head_first, scale, initial_state, output_final_state, cu_seqlens, state_v_first
    )
    return _in_chunks(call, cp_context, return_intermediate_states, None, cu_seqlens_cpu)


@replayed
def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
    head_first: bool = False,
    inplace_final_state: bool = False,
) -> Result:
    """GLA, token by token."""
    name = "fused_recurrent_gla"
    refuse(name, gv=gv, reverse=reverse)
    tokens = {"q": q, "k": k, "v": v, "g": gk}
    v_first = is_v_first(name, state_v_first, transpose_state_layout)
    call = RecurrenceCall(
        "gla", tokens, {}, head_first, scale, initial_state, output_final_state, cu_seqlens, v_first
    )
    return into(name, out, run_recurrence(call, "recurrent", inplace_final_state))


def chunk_gated_oja_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_q_l2norm: bool = False,
    use_k_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    use_qk_l2norm_in_kernel: bool | None = None,
    chunk_size: int | None = None,
    cp_context: object = None,
    head_first: bool = False,
) -> Result:
    """The gated Oja rule, in chunks."""
    require_chunk_size("chunk_gated_oja_rule", chunk_size)
    tokens = {"q": q, "k": k, "v": v, "gv": gv, "beta": beta}
    options = oja_l2norm_options("chunk_gated_oja_rule", use_q_l2norm, use_k_l2norm, use_qk_l2norm_in_kernel)
    call = RecurrenceCall(
        "gated_oja_rule", tokens, options, head_first, scale, initial_state, output_final_state, cu_seqlens
    )
    return _in_chunks(call, cp_context)


@replayed
def fused_recurrent_gated_oja_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_q_l2norm: bool = False,
    use_k_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    use_qk_l2norm_in_kernel: bool | None = None,
    head_first: bool = False,
    inplace_final_state: bool = False,
) -> Result:
    """The gated Oja rule, token by token."""
    tokens = {"q": q, "k": k, "v": v, "gv": gv, "beta": beta}
    name = "fused_recurrent_gated_oja_rule"
    options = oja_l2norm_options(name, use_q_l2norm, use_k_l2norm, use_qk_l2norm_in_kernel)
    call = RecurrenceCall(
        "gated_oja_rule", tokens, options, head_first, scale, initial_state, output_final_state, cu_seqlens
    )
    return run_recurrence(call, "recurrent", inplace_final_state)
