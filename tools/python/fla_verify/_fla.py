"""`--impl fla`: the installed flash-linear-attention.

Its functions are bound by name like anyone's. A case is skipped only where the library documents or asserts
a limit; whatever else it accepts, it is judged on.
"""

import contextlib
import functools
import importlib
import inspect
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ._declared import Declared, require_choice
from ._errors import Unavailable, Unsupported, summarize
from ._frameworks import Arrays
from ._kernel import Adapter, Form

Function = Callable[..., Any]
Limit = Callable[[Arrays], str]  # why these arguments are refused, or nothing

# Limits that only some releases have, of the library or of Triton, are known by their errors.
_REFUSALS = ("produces incorrect results", "does not support GVA")


def _find(path: str) -> Function:
    module, _, name = path.rpartition(".")
    function: Function = getattr(importlib.import_module(f"fla.ops.{module}"), name)
    return function


def _equal_heads(a: Arrays) -> str:
    return "" if a["q"].shape[2] == a["v"].shape[2] else "it has no grouped heads"


def _at_most(tensor: str, axis: str, size: int) -> Limit:
    return lambda a: "" if a[tensor].shape[-1] <= size else f"{axis} is above {size}"


def _attention_sizes(a: Arrays) -> str:
    return (
        ""
        if {a["k"].shape[-1], a["v"].shape[-1]} <= {16, 32, 64, 128}
        else "K and V must be 16, 32, 64 or 128"
    )


def _beta_per_head(a: Arrays) -> str:
    return "beta has a value for each channel" if "beta" in a and a["beta"].dim() == 4 else ""


def _beta_as_wide_as_v(a: Arrays) -> str:
    return (
        "a beta for each channel needs K = V"
        if _beta_per_head(a) and a["k"].shape[-1] != a["v"].shape[-1]
        else ""
    )


def _limited(
    function: Function, *limits: Limit, extra: tuple[str, ...] = (), drop: tuple[str, ...] = (), **fixed: Any
) -> Function:
    """The function behind an exact signature: in place of **kwargs, the `extra` names that it reads there."""

    def call(**arguments: Any) -> Any:
        for limit in limits:
            if reason := limit(arguments):
                raise Unsupported(reason)
        if arguments.get("dt_bias") is not None:
            arguments["dt_bias"] = arguments["dt_bias"].flatten()
        return function(**arguments, **fixed)

    listed = inspect.signature(function).parameters.values()
    kept = {
        p.name: p.default for p in listed if p.kind is not p.VAR_KEYWORD and p.name not in (*drop, *fixed)
    }
    defaults = dict.fromkeys(extra) | kept
    vars(call)["__signature__"] = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in defaults.items()
        ]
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

    def kkt(
        k: Any,
        beta: Any,
        chunk_size: int,
        output_dtype: Any,
        invert: bool,
        g: Any = None,
        cu_seqlens: Any = None,
    ) -> Any:
        if chunk_size not in (16, 32, 64):
            raise Unsupported("chunk_size must be 16, 32 or 64")
        if g is not None:  # it takes sums within each chunk, in base 2
            g = chunk_sums(g, chunk_size=chunk_size, scale=1 / math.log(2), cu_seqlens=cu_seqlens)
        stage = functools.partial(products, k=k, g=g, beta=beta, cu_seqlens=cu_seqlens, chunk_size=chunk_size)
        return (
            solve(stage(), cu_seqlens=cu_seqlens, output_dtype=output_dtype)
            if invert
            else stage(output_dtype=output_dtype)
        )

    return kkt


def _path(use_cache: bool) -> Function:
    attention = _limited(
        _find("path_attn.parallel.parallel_path_attn"), _attention_sizes, use_cache=use_cache
    )

    @functools.wraps(attention)
    def named(**arguments: Any) -> Arrays:
        return dict(zip(("o", "k_cache"), attention(**arguments), strict=True))

    return named


@dataclass(frozen=True)
class _Entry:
    """One kernel of the library. `source` is its path under fla.ops, or what builds it."""

    op: str
    variant: str
    source: str | Callable[[], Function]
    limits: tuple[Limit, ...] = ()
    declarations: dict[str, Any] = field(default_factory=dict)
    signature: dict[str, Any] = field(default_factory=dict)  # for _limited
    prepare: Callable[[Arrays], Arrays] = dict

    def form(self, common: Declared) -> Form:
        if isinstance(self.source, str):
            function = _limited(_find(self.source), *self.limits, **self.signature)
        else:
            function = self.source()
        declared = common.updated(self.declarations)
        return Form(self.op, self.variant, function, declared, self.prepare, _REFUSALS)


def _attention_and_stages(timed: bool) -> list[_Entry]:
    # PaTH's backward has atomic sums. Training leaves the cache out.
    path = {"omit": "lse", "unsupported": "dk_cache", "deterministic": False}
    stage = "path_attn.parallel_path_fwd.parallel_path_fwd_fn"
    no_z, forward = {"omit": "z"}, {"backward": False}
    return [
        _Entry("based", "chunk", "based.fused_chunk_based", (_equal_heads, _at_most("k", "K", 16)), no_z),
        _Entry("based", "parallel", "based.parallel_based", (_equal_heads, _at_most("k", "K", 128)), no_z),
        _Entry("path_attn", "parallel", lambda: _path(use_cache=not timed), (), path),
        _Entry("path_fwd_stage", "parallel", stage, (_attention_sizes,), {}, {"BT": 128}, _contiguous),
        _Entry("scaled_dot_kkt", "chunk", _kkt, (), forward, prepare=_contiguous),
        _Entry("solve_tril", "chunk", "utils.solve_tril.solve_tril", (), forward, prepare=_strictly_lower),
    ]


def _recurrences() -> list[_Entry]:
    def chunk(op: str, *limits: Limit, extra: tuple[str, ...] = (), **declarations: Any) -> _Entry:
        return _Entry(op, "chunk", f"{op}.chunk_{op}", limits, declarations, {"extra": extra})

    def recurrent(op: str, *limits: Limit, backward: bool) -> _Entry:
        declarations = {"backward": backward, "precision": None}  # they use no tensor cores
        return _Entry(op, "recurrent", f"{op}.fused_recurrent_{op}", limits, declarations)

    key_256 = _at_most("k", "K", 256)
    oja = recurrent("gated_oja_rule", _at_most("v", "V", 128), _beta_as_wide_as_v, backward=False)
    shared_flag = {"extra": ("use_qk_l2norm_in_kernel",), "drop": ("use_q_l2norm", "use_k_l2norm")}
    return [
        chunk("gated_oja_rule", key_256, _beta_per_head),
        oja,
        replace(oja, variant="recurrent-qk-flag", signature=shared_flag),
        chunk("delta_rule", _equal_heads, key_256, dtypes=("bf16", "fp16")),
        recurrent("delta_rule", _equal_heads, backward=True),
        chunk("gated_delta_rule", key_256, extra=("use_gate_in_kernel", "A_log", "dt_bias")),
        recurrent("gated_delta_rule", backward=False),
        chunk("kda", key_256, extra=("A_log", "dt_bias")),
        recurrent("kda", backward=False),
        chunk("simple_gla", _equal_heads),
        recurrent("simple_gla", _equal_heads, backward=True),
        chunk("gla", _equal_heads),
        recurrent("gla", _equal_heads, backward=True),
    ]


def _import_library() -> str:
    try:
        importlib.import_module("fla.ops")
        library, triton = (sys.modules[name].__version__ for name in ("fla", "triton"))
    except Exception as error:
        raise Unavailable(
            f"{sys.executable} cannot import flash-linear-attention: {summarize(error)}; "
            "install it with `pip install fla-core`, or name another Python in FLA_VERIFY_PYTHON"
        ) from None
    return f"flash-linear-attention {library}, Triton {triton}"


def fla_adapter(name: str, index: int, timed: bool) -> Adapter:
    entries, only = _attention_and_stages(timed) + _recurrences(), name.partition(":")[2]
    if only:
        require_choice("--impl fla:VARIANT", only, sorted({entry.variant for entry in entries}))
    versions = _import_library()
    if timed:  # an opponent's time is wanted even so, and the report says whether its results were right
        vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True

    common = Declared(
        framework="torch",
        device="cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda",
        dtypes=("bf16", "fp16", "fp32"),
        precision="tf32",
        compiles_per_shape=True,
    )
    forms = []
    for entry in entries:
        with contextlib.suppress(ImportError, AttributeError):  # this release has no such kernel
            forms += [entry.form(common)] if only in ("", entry.variant) else []
    if not forms:
        raise Unavailable(f"{versions} has none of the kernels that {name} names")
    return Adapter(name, forms, index, versions)
