"""`--impl fla`: the installed flash-linear-attention.

Its functions are bound by name like anyone's. A case is skipped only where the library documents or asserts
a limit; whatever else it accepts, it is judged on.
"""

import functools
import importlib
import inspect
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from . import _core
from ._declared import Declared, require_choice
from ._errors import Unavailable, Unsupported, summarize
from ._frameworks import Arrays
from ._kernel import Adapter, Form

Function = Callable[..., Any]
Limit = Callable[[Arrays], str]  # why these arguments are refused, or nothing

_TRITON_REFUSAL = "produces incorrect results"  # it declines some backwards on some releases of Triton


def _find(path: str) -> Function:
    module, _, name = path.rpartition(".")
    function: Function = getattr(importlib.import_module(f"fla.ops.{module}"), name)
    return function


def _equal_heads(a: Arrays) -> str:
    return "" if a["q"].shape[2] == a["v"].shape[2] else "it has no grouped heads"


def _at_most(tensor: str, axis: str, size: int) -> Limit:
    return lambda a: "" if a[tensor].shape[-1] <= size else f"{axis} is above {size}"


def _attention_sizes(a: Arrays) -> str:
    return "" if {a["k"].shape[-1], a["v"].shape[-1]} <= {16, 32, 64, 128} else "K and V must be 16, 32, 64 or 128"


def _beta_per_head(a: Arrays) -> str:
    return "beta has a value for each channel" if "beta" in a and a["beta"].dim() == 4 else ""


def _beta_as_wide_as_v(a: Arrays) -> str:
    return "a beta for each channel needs K = V" if _beta_per_head(a) and a["k"].shape[-1] != a["v"].shape[-1] else ""


def _limited(function: Function, *limits: Limit, extra: tuple[str, ...] = (), drop: tuple[str, ...] = (), **fixed: Any) -> Function:
    """The function behind an exact signature: without **kwargs, and with the `extra` names that it reads there."""

    def call(**arguments: Any) -> Any:
        for limit in limits:
            if reason := limit(arguments):
                raise Unsupported(reason)
        if arguments.get("dt_bias") is not None:
            arguments["dt_bias"] = arguments["dt_bias"].flatten()
        return function(**arguments, **fixed)

    listed = inspect.signature(function).parameters.values()
    kept = {p.name: p.default for p in listed if p.kind is not p.VAR_KEYWORD and p.name not in (*drop, *fixed)}
    defaults = dict.fromkeys(extra) | kept
    vars(call)["__signature__"] = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default) for name, default in defaults.items()]
    )
    return call


def _contiguous(inputs: Arrays) -> Arrays:
    """The stages are internal functions, whose callers have done this."""
    return {name: tensor.contiguous() for name, tensor in inputs.items()}


def _strictly_lower(inputs: Arrays) -> Arrays:
    """Its solve_tril asks for zeros on and above the diagonal."""
    import torch

    matrix, offsets = inputs["A"], inputs.get("cu_seqlens")
    place = torch.arange(matrix.shape[1], device=matrix.device)
    if offsets is not None:
        offsets = offsets.long().contiguous()
        place = place - offsets[torch.bucketize(place, offsets, right=True) - 1]
    read = torch.arange(matrix.shape[3], device=matrix.device) < (place % matrix.shape[3])[:, None, None]
    return inputs | {"A": matrix if bool(((matrix == 0) | read).all()) else torch.where(read, matrix, 0)}


def _kkt() -> Function:
    products = _find("common.chunk_scaled_dot_kkt.chunk_scaled_dot_kkt_fwd")
    chunk_sums, solve = _find("utils.cumsum.chunk_local_cumsum"), _find("utils.solve_tril.solve_tril")

    def kkt(k: Any, beta: Any, chunk_size: int, output_dtype: Any, invert: bool, g: Any = None, cu_seqlens: Any = None) -> Any:
        if chunk_size not in (16, 32, 64):
            raise Unsupported("chunk_size must be 16, 32 or 64")
        if g is not None:  # it takes sums within each chunk, in base 2
            g = chunk_sums(g, chunk_size=chunk_size, scale=1 / math.log(2), cu_seqlens=cu_seqlens)
        stage = functools.partial(products, k=k, g=g, beta=beta, cu_seqlens=cu_seqlens, chunk_size=chunk_size)
        return solve(stage(), cu_seqlens=cu_seqlens, output_dtype=output_dtype) if invert else stage(output_dtype=output_dtype)

    return kkt


def _path(use_cache: bool) -> Function:
    attention = _limited(_find("path_attn.parallel.parallel_path_attn"), _attention_sizes, use_cache=use_cache)

    @functools.wraps(attention)
    def named(**arguments: Any) -> Arrays:
        return dict(zip(("o", "k_cache"), attention(**arguments), strict=True))

    return named


def _forms(timed: bool) -> list[tuple[str, str, Callable[[], Function], dict[str, Any]]]:
    """Operator, variant, the function, and what is declared about it. Users get an operator's first."""

    def limited(path: str, *limits: Limit, **settings: Any) -> Callable[[], Function]:
        return lambda: _limited(_find(path), *limits, **settings)

    forward_only, exact = {"backward": False}, {"precision": None}  # the recurrent kernels use no tensor cores
    key_256, shared_flag = _at_most("k", "K", 256), "use_qk_l2norm_in_kernel"
    oja = ("gated_oja_rule.fused_recurrent_gated_oja_rule", _at_most("v", "V", 128), _beta_as_wide_as_v)
    return [
        ("based", "chunk", limited("based.fused_chunk_based", _equal_heads, _at_most("k", "K", 16)), {"omit": "z"}),
        ("based", "parallel", limited("based.parallel_based", _equal_heads, _at_most("k", "K", 128)), {"omit": "z"}),
        # Training leaves the cache out. Its backward has atomic sums, and every pass rounds `w` to fp16.
        ("path_attn", "parallel", lambda: _path(use_cache=not timed),
         {"omit": "lse", "unsupported": "dk_cache", "deterministic": False, "precision": "fp16"}),
        ("path_fwd_stage", "parallel",
         limited("path_attn.parallel_path_fwd.parallel_path_fwd_fn", _attention_sizes, BT=128), {}),
        ("scaled_dot_kkt", "chunk", _kkt, forward_only),
        ("solve_tril", "chunk", limited("utils.solve_tril.solve_tril"), forward_only),
        ("gated_oja_rule", "chunk", limited("gated_oja_rule.chunk_gated_oja_rule", key_256, _beta_per_head), {}),
        ("gated_oja_rule", "recurrent", limited(*oja), forward_only | exact),
        ("gated_oja_rule", "recurrent-qk-flag",
         limited(*oja, extra=(shared_flag,), drop=("use_q_l2norm", "use_k_l2norm")), forward_only | exact),
        ("delta_rule", "chunk", limited("delta_rule.chunk_delta_rule", _equal_heads, key_256), {"dtypes": ("bf16", "fp16")}),
        ("delta_rule", "recurrent", limited("delta_rule.fused_recurrent_delta_rule", _equal_heads), exact),
        ("gated_delta_rule", "chunk",
         limited("gated_delta_rule.chunk_gated_delta_rule", key_256, extra=("use_gate_in_kernel", "A_log", "dt_bias")), {}),
        ("gated_delta_rule", "recurrent", limited("gated_delta_rule.fused_recurrent_gated_delta_rule"), forward_only | exact),
        ("kda", "chunk", limited("kda.chunk_kda", key_256, extra=("A_log", "dt_bias")), {}),
        ("kda", "recurrent", limited("kda.fused_recurrent_kda"), forward_only | exact),
        ("simple_gla", "chunk", limited("simple_gla.chunk_simple_gla", _equal_heads), {}),
        ("simple_gla", "recurrent", limited("simple_gla.fused_recurrent_simple_gla", _equal_heads), exact),
        ("gla", "chunk", limited("gla.chunk_gla", _equal_heads), {}),
        ("gla", "recurrent", limited("gla.fused_recurrent_gla", _equal_heads), exact),
    ]  # fmt: skip


_PREPARE = {"scaled_dot_kkt": _contiguous, "path_fwd_stage": _contiguous, "solve_tril": _strictly_lower}


def _import_library() -> str:
    try:
        importlib.import_module("fla.ops")
        return f"flash-linear-attention {sys.modules['fla'].__version__}, Triton {sys.modules['triton'].__version__}"
    except Exception as error:
        raise Unavailable(
            f"{sys.executable} cannot import flash-linear-attention: {summarize(error)}; "
            "install it with `pip install fla-core`, or name another Python in FLA_VERIFY_PYTHON"
        ) from None


def fla_adapter(name: str, index: int, timed: bool) -> Adapter:
    table, only = _forms(timed), name.partition(":")[2]
    if only:
        require_choice("--impl fla:VARIANT", only, sorted({row[1] for row in table}))
    versions = _import_library()
    if timed:  # an opponent's time is wanted even so, and the report says whether its results were right
        vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True

    device = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    common = Declared(framework="torch", device=device, dtypes=("bf16", "fp16", "fp32"), precision="tf32", compiles_per_shape=True)
    forms = []
    for op, variant, build, declarations in table:
        if only not in ("", variant):
            continue
        try:
            function = build()
        except (ImportError, AttributeError):
            continue  # this release lacks it, and the report will say that it has no such kernel
        declared = common.updated(declarations)
        forms.append(Form(_core.find_operator(op).name, variant, function, declared, _PREPARE.get(op, dict), _TRITON_REFUSAL))
    if not forms:
        raise Unavailable(f"{versions} has none of the kernels that {name} names")
    return Adapter(name, forms, index, versions)
