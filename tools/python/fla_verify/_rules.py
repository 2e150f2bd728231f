"""The delta rules and GLA of `fla_verify.ops`. Each returns the output and, on request, the final state.

Arguments up to `output_final_state` are in flash-linear-attention's order. Its later ones are taken by
keyword: see `_apply`. One that is not listed there is an error, never ignored.
"""

from typing import Any

from torch import Tensor

from ._errors import InputError
from ._operators import run_recurrence

Result = tuple[Tensor, Tensor | None]


def _refuse(op: str, name: str, given: bool, fix: str) -> None:
    if given:
        raise InputError(f"{op}: {name} is set.", "these kernels do not have it.", fix)


def _apply(
    op: str,
    variant: str,
    tokens: dict[str, Tensor | None],
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    *,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,
    head_first: bool = False,
    reverse: bool = False,
    return_intermediate_states: bool = False,
    cp_context: object = None,
    # These steer only flash-linear-attention's own tiling and memory.
    cu_seqlens_cpu: Tensor | None = None,
    chunk_size: int | None = None,
    safe_gate: bool = False,
    disable_recompute: bool = False,
) -> Result:
    _refuse(op, "reverse", reverse, "flip the tokens before and after the call.")
    _refuse(op, "return_intermediate_states", return_intermediate_states, "call once for each part.")
    _refuse(op, "cp_context", cp_context is not None, "pass each rank's final state to the next.")
    _refuse(op, "use_gate_in_kernel", use_gate_in_kernel and op == "delta_rule", "use the gated delta rule.")
    options: dict[str, Any] = {
        "use_q_l2norm": use_qk_l2norm_in_kernel,
        "use_k_l2norm": use_qk_l2norm_in_kernel,
    }
    if use_beta_sigmoid_in_kernel:
        _refuse(
            op, "use_beta_sigmoid_in_kernel", tokens.get("beta") is None, "pass beta, or leave the flag out."
        )
        options |= {"beta_is_logit": True, "allow_neg_eigval": allow_neg_eigval}
    if use_gate_in_kernel:
        gates = tokens["g"]
        if A_log is None or gates is None:
            raise InputError(
                f"{op}: use_gate_in_kernel is set.", "raw gates need both g and A_log.", "pass them."
            )
        if dt_bias is not None and gates.dim() == 4:
            dt_bias = dt_bias.reshape(-1, gates.shape[-1])
        bias = None if dt_bias is None else dt_bias.float()
        options |= {"A_log": A_log.float().flatten(), "dt_bias": bias, "lower_bound": lower_bound}

    # The kernels take either layout of a state as it lies.
    flipped = state_v_first or transpose_state_layout
    given = initial_state.mT if flipped and initial_state is not None else initial_state
    options |= {"scale": scale, "output_final_state": output_final_state, "cu_seqlens": cu_seqlens}
    o, state = run_recurrence(op, variant, tokens, head_first, given, **options)
    return o, state.mT if flipped and state is not None else state


def _gated_rule(op: str, variant: str, name: str) -> Any:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor | None,
        beta: Tensor | None,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        **options: Any,
    ) -> Result:
        tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
        return _apply(op, variant, tokens, scale, initial_state, output_final_state, **options)

    return _named(function, name, op, variant)


def _delta_rule(variant: str, name: str) -> Any:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        beta: Tensor | None = None,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        **options: Any,
    ) -> Result:
        tokens = {"q": q, "k": k, "v": v, "beta": beta}
        return _apply("delta_rule", variant, tokens, scale, initial_state, output_final_state, **options)

    return _named(function, name, "delta_rule", variant)


def _simple_gla(variant: str, name: str) -> Any:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor | None = None,
        g_gamma: Tensor | None = None,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        **options: Any,
    ) -> Result:
        if g_gamma is not None:  # a log decay for each head, the same at every token
            constant = (
                (g_gamma[:, None] if options.get("head_first") else g_gamma).float().expand(v.shape[:3])
            )
            g = constant if g is None else g + constant
        tokens = {"q": q, "k": k, "v": v, "g": g}
        return _apply("simple_gla", variant, tokens, scale, initial_state, output_final_state, **options)

    return _named(function, name, "simple_gla", variant)


def _named(function: Any, name: str, op: str, variant: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The operator {op}, {'in chunks' if variant == 'chunk' else 'token by token'}."
    return function


chunk_gated_delta_rule = _gated_rule("gated_delta_rule", "chunk", "chunk_gated_delta_rule")
chunk_kda = _gated_rule("kda", "chunk", "chunk_kda")
chunk_delta_rule = _delta_rule("chunk", "chunk_delta_rule")
fused_recurrent_delta_rule = _delta_rule("recurrent", "fused_recurrent_delta_rule")
chunk_simple_gla = _simple_gla("chunk", "chunk_simple_gla")
fused_recurrent_simple_gla = _simple_gla("recurrent", "fused_recurrent_simple_gla")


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
    **options: Any,
) -> Result:
    """The gated delta rule, token by token. With `gk`, a gate for each key channel, it is KDA."""
    _refuse("gated_delta_rule", "gv", gv is not None, "gate the keys or the heads.")
    if gk is not None:
        _refuse(
            "kda", "use_gate_in_kernel", options.get("use_gate_in_kernel", False), "use fused_recurrent_kda."
        )
        g = gk if g is None else gk.float() + g[..., None]
    op, tokens = "gated_delta_rule" if gk is None else "kda", {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    return _apply(op, "recurrent", tokens, scale, initial_state, output_final_state, **options)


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
    **options: Any,
) -> Result:
    """KDA, token by token."""
    tokens, options = (
        {"q": q, "k": k, "v": v, "g": g, "beta": beta},
        options | {"A_log": A_log, "dt_bias": dt_bias},
    )
    return _apply("kda", "recurrent", tokens, scale, initial_state, output_final_state, **options)


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Result:
    """GLA, in chunks."""
    return _apply(
        "gla", "chunk", {"q": q, "k": k, "v": v, "g": g}, scale, initial_state, output_final_state, **options
    )


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Result:
    """GLA, token by token."""
    _refuse("gla", "gv", gv is not None, "gate the keys only.")
    tokens = {"q": q, "k": k, "v": v, "g": gk}
    return _apply("gla", "recurrent", tokens, scale, initial_state, output_final_state, **options)
