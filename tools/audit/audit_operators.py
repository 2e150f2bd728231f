"""flash-linear-attention's operators, each defined by the library's own naive function.

Paths are under `fla`. The wrappers only rearrange arguments. Each size has one value, because Triton compiles
for each.
"""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import fla_verify
from torch import Tensor
from torch.nn.functional import normalize

Function = Callable[..., Any]
Wrapper = Callable[[Function], Function]


def _find(path: str) -> Function:
    module, _, name = path.rpartition(".")
    function: Function = getattr(importlib.import_module(f"fla.{module}"), name)
    return function


def _unchanged(function: Function) -> Function:
    return function


@dataclass(frozen=True)
class Audited:
    package: str
    naive: str  # in the package, like the kernels
    kernels: str  # separated by spaces
    described: dict[str, Any]
    as_reference: Wrapper = _unchanged
    as_kernel: Wrapper = _unchanged
    declared: dict[str, Any] = field(default_factory=dict)  # of the kernels

    def define(self, name: str) -> fla_verify.Definition:
        reference = self.as_reference(_find(f"{self.package}.{self.naive}"))
        return fla_verify.define(reference, name=f"fla_{name}", **self.described)

    def kernel(self, name: str) -> Function:
        return self.as_kernel(_find(f"{self.package}.{name}"))


def _head_first(naive: Function) -> Function:
    """For a function that takes and gives [B, H, T, ...]."""

    @functools.wraps(naive)
    def call(**arguments: Any) -> Any:
        per_token = [
            n for n, x in arguments.items() if isinstance(x, Tensor) and n not in ("initial_state", "u")
        ]
        results = naive(**arguments | {name: arguments[name].transpose(1, 2) for name in per_token})
        o, *rest = results if isinstance(results, tuple) else [results]
        return o.transpose(1, 2), *rest

    return call


def _first_result(function: Function) -> Function:
    return functools.wraps(function)(lambda **arguments: function(**arguments)[0])


def _states(*names: str) -> Wrapper:
    """For a function whose initial and final states are tuples."""

    def wrap(function: Function) -> Function:
        def call(**arguments: Any) -> Any:
            states = tuple(arguments.pop(name) for name in names)
            o, final_states = function(**arguments, initial_state=states, output_final_state=True)
            return o, *final_states

        return call

    return wrap


def _normalising(naive: Function) -> Function:
    """The kernels of preconditioned KDA normalise q and k, and its naive function does not."""
    return functools.wraps(naive)(
        lambda q, k, **rest: naive(normalize(q, dim=-1), normalize(k, dim=-1), **rest)
    )


def _steps_as_tokens(function: Function) -> Function:
    """DeltaProduct has the R steps of a token in a row, on the axis of tokens."""

    def call(k: Tensor, v: Tensor, beta: Tensor, scale: float, **rest: Any) -> Any:
        steps = k.shape[3]
        k, v, beta = (x.transpose(2, 3).flatten(1, 2) for x in (k, v, beta))
        return function(k=k, v=v, beta=beta, scale=scale, num_householder=steps, **rest)

    return call


def _gates_before_heads(function: Function) -> Function:
    def call(x: Tensor, **rest: Any) -> Any:
        return function(x=x.transpose(2, 3), **rest)

    return _states("h", "c", "n", "m")(call)


def _flat_heads(function: Function) -> Function:
    def call(o: Tensor, r: Tensor, k: Tensor, r_k: Tensor, v: Tensor, g: Tensor) -> Any:
        return function(o.flatten(2), r, k, r_k, v, g.flatten(2)).view(o.shape)

    return call


def _listed_residuals(function: Function) -> Function:
    def call(query: Tensor, residuals: Tensor, rms_weight: Tensor, scale: float) -> Any:
        return function(query, [x.contiguous() for x in residuals.unbind(2)], rms_weight, scale=scale)

    return call


_IF_ASKED = ": if output_final_state"


def _recurrence(heads: str = "H", **described: Any) -> dict[str, Any]:
    state = f"B {heads} K V"
    return {
        "q": "B T H K: query",
        "k": "B T H K: key",
        "v": f"B T {heads} V",
        "initial_state": f"{state}: state",
        "output_final_state": [True, False],
        "K": [64],
        "V": [32],
        "returns": {"o": f"B T {heads} V", "final_state": state + _IF_ASKED},
    } | described


def _attention(heads: str = "HQ", **described: Any) -> dict[str, Any]:
    tensors = {"q": f"B T {heads} K: query", "k": "B T H K: key", "v": "B T H V"}
    return tensors | {"K": [64], "V": [32], "returns": {"o": f"B T {heads} V"}} | described


_UNIT = "B T H K: unit"
_SCALE = [0.125]  # for a function that has no default
_LOW_RANK = {"alpha": _UNIT, "beta": _UNIT}
_PRECONDITIONED: dict[str, Any] = {
    "beta": "B T H: step",
    "g_atk": "B T H: log_decay",
    "beta_atk": "B T H: step",
    "initial_A_state": "B H K: positive fp32",
    "returns": {"o": "B T H V", "final_state": f"B H K V{_IF_ASKED}", "final_A_state": f"B H K{_IF_ASKED}"},
}

# fmt: off
OPERATORS = {
    "linear_attn": Audited(
        "ops.linear_attn", "naive.naive_recurrent_linear_attn",
        "chunk_linear_attn fused_recurrent_linear_attn",
        _recurrence(), as_kernel=lambda kernel: functools.partial(kernel, normalize=False),
    ),
    "simple_gla": Audited(
        "ops.simple_gla", "naive.naive_recurrent_simple_gla", "chunk_simple_gla fused_recurrent_simple_gla",
        _recurrence(g="B T H: log_decay"),
    ),
    "gla": Audited(
        "ops.gla", "naive.naive_recurrent_gla", "chunk_gla", _recurrence(gk="B T H K: log_decay"),
        declared={"names": {"g": "gk"}},
    ),
    "retention": Audited(  # its decay follows the number of the head, so the heads are a plain size
        "ops.retention", "naive.naive_retention", "chunk_retention parallel_retention",
        {"q": "B T G K: query", "k": "B T G K: key", "v": "B T G V", "G": [2], "K": [64], "V": [32],
         "returns": {"o": "B T G V"}},
        _head_first,
    ),
    "rwkv6": Audited(
        "ops.rwkv6", "recurrent_naive.naive_recurrent_rwkv6", "chunk_rwkv6 fused_recurrent_rwkv6",
        _recurrence(w="B T H K: log_decay", u="H K"), _head_first, declared={"names": {"r": "q"}},
    ),
    "hgrn": Audited(
        "ops.hgrn", "naive.naive_recurrent_hgrn", "chunk_hgrn fused_recurrent_hgrn",
        {"x": "B T D", "g": "B T D: log_decay", "initial_state": "B D: state", "D": [100],
         "output_final_state": [True, False],
         "returns": {"o": "B T D", "final_state": f"B D{_IF_ASKED} dtype"}},
    ),
    "gsa": Audited(
        "ops.gsa", "naive.naive_recurrent_gsa", "chunk_gsa fused_recurrent_gsa",
        _attention(s="B T H M: step", g="B T H M: log_decay", hk0="B H K M: state", hv0="B H M V: state",
                   M=[32], returns={"o": "B T HQ V", "hk": "B H K M", "hv": "B H M V"}),
        _states("hk0", "hv0"), _states("hk0", "hv0"),
    ),
    "abc": Audited(
        "ops.abc", "naive.naive_recurrent_abc", "chunk_abc", _attention("H", s="B T H M: plain", M=[32]),
        _head_first,
    ),
    "based": Audited(
        "ops.based", "naive.naive_parallel_based", "fused_chunk_based parallel_based",
        _attention("H", K=[16]), _head_first,
    ),
    "rebased": Audited(
        "ops.rebased", "naive.naive_parallel_rebased", "parallel_rebased",
        _attention("H", K=[16]), _head_first, lambda kernel: functools.partial(kernel, eps=1e-6),
    ),
    "delta_rule": Audited(
        "ops.delta_rule", "naive.delta_rule_recurrence", "chunk_delta_rule fused_recurrent_delta_rule",
        _recurrence(k=_UNIT, beta="B T H: step"), _head_first,
    ),
    "gated_delta_rule": Audited(
        "ops.gated_delta_rule", "naive.naive_recurrent_gated_delta_rule",
        "chunk_gated_delta_rule fused_recurrent_gated_delta_rule",
        _recurrence("HV", k=_UNIT, g="B T HV: log_decay", beta="B T HV: step"),
    ),
    "kda": Audited(
        "ops.kda", "naive.naive_recurrent_kda", "chunk_kda fused_recurrent_kda",
        _recurrence("HV", k=_UNIT, g="B T HV K: log_decay", beta="B T HV: step"),
    ),
    "comba": Audited(
        "ops.comba", "naive.naive_recurrent_comba", "chunk_comba fused_recurrent_comba",
        _recurrence("HV", k=_UNIT, p=_UNIT, g="B T HV: log_decay", beta="B T HV: step"),
    ),
    "gdn2": Audited(
        "ops.gdn2", "naive.naive_recurrent_gdn2", "chunk_gdn2 fused_recurrent_gdn2",
        _recurrence(k=_UNIT, g="B T H K: log_decay", b="B T H K: step", w="B T H V: step"),
    ),
    "gated_oja_rule2": Audited(
        "ops.gated_oja_rule2", "naive.naive_recurrent_gated_oja_rule2",
        "chunk_gated_oja_rule2 fused_recurrent_gated_oja_rule2",
        _recurrence(v="B T H V: unit", gv="B T H V: log_decay", b="B T H V: step", c="B T H K: step"),
    ),
    "gated_delta_product": Audited(
        "ops.gated_delta_product", "naive.naive_recurrent_gated_delta_product", "chunk_gated_delta_product",
        _recurrence(k="B T H R K: unit", v="B T H R V", g="B T H: log_decay", beta="B T H R: step", R=[2],
                    scale=_SCALE),
        _steps_as_tokens, _steps_as_tokens,
    ),
    "iplr": Audited(
        "ops.generalized_delta_rule.iplr", "naive.iplr_recurrence",
        "chunk_iplr_delta_rule fused_recurrent_iplr_delta_rule", _recurrence(**_LOW_RANK), _head_first,
        declared={"names": {"a": "alpha", "b": "beta"}},
    ),
    "dplr": Audited(
        "ops.generalized_delta_rule.dplr", "naive.dplr_recurrence",
        "chunk_dplr_delta_rule fused_recurrent_dplr_delta_rule",
        _recurrence(**_LOW_RANK, gk="B T H K: log_decay"), _head_first,
        declared={"names": {"a": "alpha", "b": "beta"}},
    ),
    "precond_gated_delta_rule": Audited(
        "ops.precond_gated_delta_rule", "naive.naive_recurrent_precond_gated_delta_rule",
        "chunk_precond_gated_delta_rule fused_recurrent_precond_gated_delta_rule",
        _recurrence(g="B T H: log_decay", **_PRECONDITIONED),
    ),
    "precond_kda": Audited(
        "ops.precond_kda", "naive.naive_recurrent_precond_kda",
        "chunk_precond_kda fused_recurrent_precond_kda",
        _recurrence(g="B T H K: log_decay", **_PRECONDITIONED), _normalising,
    ),
    "iso_kdn": Audited(
        "ops.iso_kdn", "naive.naive_recurrent_iso_kdn", "chunk_iso_kdn fused_recurrent_iso_kdn",
        _attention("H", k=_UNIT, g="B T H K: log_decay", omega="B T H: positive", r="B T H: positive",
                   S0="B H K V: state", c0="B H: positive fp32",
                   returns={"o": "B T H V", "S": "B H K V", "c": "B H"}),
        _states("S0", "c0"), _states("S0", "c0"),
    ),
    "triadic_gdn": Audited(
        "ops.triadic_gdn", "naive.naive_recurrent_triadic_gdn",
        "chunk_triadic_gdn fused_recurrent_triadic_gdn",
        _recurrence(k=_UNIT, k2="B T H E: unit", q2="B T H E: query", g="B T H E: log_decay",
                    beta="B T H: step", initial_state="B H E K V: state", E=[2],
                    returns={"o": "B T H V", "final_state": f"B H E K V{_IF_ASKED}"}),
    ),
    "log_linear_attn": Audited(
        "ops.log_linear_attn", "naive.naive_log_linear_attn", "chunk_log_linear_attn",
        _attention("H", g="B T H: log_decay", level_scales="B T H L: positive", L=[11]),
    ),
    "slstm": Audited(
        "ops.slstm", "naive.naive_recurrent_slstm", "fused_recurrent_slstm",
        {"x": "B T H G D", "recurrent_weight": "H G D E: unit", "h": "B H D: state", "c": "B H D: state",
         "n": "B H D: positive fp32", "m": "B H D: state", "G": [4], "D": [32], "E": [32],
         "returns": {"y": "B T H D"} | {f"final_{s}": "B H D" for s in "hcnm"}},
        _gates_before_heads, _gates_before_heads,
        declared={"omit": ["dm"]},  # which it documents as not differentiable
    ),
    "attn": Audited(
        "ops.attn", "naive.naive_parallel_attn", "parallel_attn",
        _attention(sink_bias="HQ: fp32"), _first_result,
    ),
    "forgetting_attn": Audited(
        "ops.forgetting_attn", "naive.naive_forgetting_attn", "parallel_forgetting_attn",
        _attention(g="B T HQ: log_decay"),
    ),
    "path_attn": Audited(
        "ops.path_attn", "naive.naive_path_attn", "parallel_path_attn",
        _attention(w="B T H K: unit fp32", beta="B T H: step fp32", g="B T HQ: log_decay fp32", scale=_SCALE),
    ),
    "stickbreaking_attn": Audited(
        "ops.stickbreaking_attn", "naive.naive_stickbreaking_attn", "parallel_stickbreaking_attn",
        _attention(returns={"o": "B T HQ V", "remainder": "B T HQ"}),
    ),
    "parallax": Audited(
        "ops.parallax", "naive.naive_parallax", "parallel_parallax",
        {"q": "B T HQ K: query", "r": "B T HQ K: unit", "k": "B T H K: key", "v": "B T H K", "K": [64],
         "returns": {"o": "B T HQ K"}},
    ),
    "attnres": Audited(
        "ops.attnres", "naive.naive_attnres", "fused_attnres",
        {"residuals": "B T L D", "query": "D", "rms_weight": "D", "L": [3], "D": [64], "scale": _SCALE,
         "returns": {"o": "B T D"}},
        _listed_residuals, _listed_residuals,
    ),
    "hc_pre": Audited(
        "ops.hc", "naive.naive_hc_pre", "fused_hc_pre",
        {"x": "B T S D", "pre": "B T S: step", "S": [4], "D": [100], "returns": {"o": "B T D"}},
    ),
    "hc_post": Audited(
        "ops.hc", "naive.naive_hc_post", "fused_hc_post",
        {"x": "B T S D", "branch": "B T D", "post": "B T S: step", "mixing": "B T S R: step required",
         "S": [4], "R": [4], "D": [100], "returns": {"o": "B T S D"}},
    ),
    "sinkhorn": Audited(
        "ops.utils.sinkhorn", "naive.naive_sinkhorn", "sinkhorn",
        {"logits": "B T S R", "S": [4], "R": [4], "returns": {"o": "B T S R"}},
    ),
    "rwkv7_output": Audited(
        "ops.rwkv7", "naive.naive_gate_output_correction", "gate_output_correction.gate_output_correction",
        dict.fromkeys("orkvg", "B T H D") | {"r_k": "H D", "D": [64], "returns": {"y": "B T H D"}},
        _flat_heads, _flat_heads,
    ),
    "token_shift": Audited(
        "modules.token_shift", "naive.naive_token_shift", "token_shift",
        {"x": "B T D", "cache": "B D: state dtype", "output_cache": [True, False], "D": [100],
         "returns": {"y": "B T D", "final_cache": "B D: dtype if output_cache"}},
    ),
}
# fmt: on
