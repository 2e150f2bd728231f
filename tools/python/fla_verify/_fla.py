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
from ._errors import Excluded, Unavailable, summarize
from ._frameworks import Arrays
from ._kernel import Form
from ._signature import is_familiar

Function = Callable[..., Any]


@dataclass(frozen=True)
class Limit:
    """`check` and `fuzz` keep inside the declared text. Other commands may not, and get the refusal."""

    declared: str
    holds: Callable[[Arrays], bool]
    refusal: str


# Limits that only some releases have, of the library or of Triton, are known by their errors.
_REFUSALS = ("produces incorrect results", "does not support GVA")


def _find(path: str) -> Function:
    module, _, name = path.rpartition(".")
    function: Function = getattr(
        importlib.import_module(module if module.startswith("fla.") else f"fla.ops.{module}"), name
    )
    return function


def _equal_heads(wide: str) -> Limit:
    return Limit(f"{wide}=H", lambda a: a["q"].shape[2] == a["v"].shape[2], "it has no grouped heads")


def _at_most(tensor: str, axis: str, size: int) -> Limit:
    return Limit(f"{axis}<={size}", lambda a: a[tensor].shape[-1] <= size, f"{axis} is above {size}")


def _beta_is_per_head(a: Arrays) -> bool:
    return "beta" not in a or a["beta"].dim() == 3


_ATTENTION_SIZES = Limit(
    "K=16,32,64,128 V=16,32,64,128",
    lambda a: {a["k"].shape[-1], a["v"].shape[-1]} <= {16, 32, 64, 128},
    "K and V must be 16, 32, 64 or 128",
)
_BETA_PER_HEAD = Limit("per_channel!=beta", _beta_is_per_head, "beta has a value for each channel")
_BETA_AS_WIDE_AS_V = Limit(
    "",  # a limit cannot hold for some cases only
    lambda a: _beta_is_per_head(a) or a["k"].shape[-1] == a["v"].shape[-1],
    "a beta for each channel needs K = V",
)


def _limited(
    function: Function, *limits: Limit, extra: tuple[str, ...] = (), drop: tuple[str, ...] = (), **fixed: Any
) -> Function:
    """The function behind an exact signature: in place of **kwargs, the `extra` names that it reads there.

    Optional parameters that no operator has are left out, and keep their defaults.
    """

    def call(**arguments: Any) -> Any:
        for limit in limits:
            if not limit.holds(arguments):
                raise Excluded(limit.refusal)
        if arguments.get("dt_bias") is not None:
            arguments["dt_bias"] = arguments["dt_bias"].flatten()
        return function(**arguments, **fixed)

    parameters = inspect.signature(function).parameters.values()
    listed = [p for p in parameters if p.default is not None or is_familiar(p.name)]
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
            raise Excluded("chunk_size must be 16, 32 or 64")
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
        _find("path_attn.parallel.parallel_path_attn"), _ATTENTION_SIZES, use_cache=use_cache
    )

    @functools.wraps(attention)
    def named(**arguments: Any) -> Arrays:
        return dict(zip(("o", "k_cache"), attention(**arguments), strict=True))

    return named


@dataclass(frozen=True)
class _Entry:
    """One kernel of the library. `source` is its path, whole or under fla.ops, or what builds it."""

    op: str
    variant: str
    source: str | Callable[[], Function]
    limits: tuple[Limit, ...] = ()
    declarations: dict[str, Any] = field(default_factory=dict)
    signature: dict[str, Any] = field(default_factory=dict)  # for _limited
    prepare: Callable[[Arrays], Arrays] = dict

    def form(self, common: Declared, given: dict[str, Any]) -> Form:
        if isinstance(self.source, str):
            function = _limited(_find(self.source), *self.limits, **self.signature)
        else:
            function = self.source()
        declared = common.updated(self.declarations)
        limits = [limit.declared for limit in self.limits if limit.declared]
        if declared.backward:  # gradients of tokens past the last offset are left unwritten
            limits.append("without=padding")
        declared = declared.updated({"limits": limits}).updated(given)
        return Form(self.op, self.variant, function, declared, self.prepare, _REFUSALS)


def _attention_and_stages(timed: bool) -> list[_Entry]:
    # PaTH's backward has atomic sums. Training leaves the cache out.
    omitted = ("lse", "k_cache") if timed else ("lse",)
    path = {"omit": omitted, "unsupported": "dk_cache", "deterministic": False}
    stage = "path_attn.parallel_path_fwd.parallel_path_fwd_fn"
    no_z, forward = {"omit": "z"}, {"backward": False}
    return [
        _Entry(
            "based", "chunk", "based.fused_chunk_based", (_equal_heads("HQ"), _at_most("k", "K", 16)), no_z
        ),
        _Entry(
            "based", "parallel", "based.parallel_based", (_equal_heads("HQ"), _at_most("k", "K", 128)), no_z
        ),
        _Entry("path_attn", "parallel", lambda: _path(use_cache=not timed), (_ATTENTION_SIZES,), path),
        _Entry("path_fwd_stage", "parallel", stage, (_ATTENTION_SIZES,), forward, {"BT": 128}, _contiguous),
        _Entry("scaled_dot_kkt", "chunk", _kkt, (), forward, prepare=_contiguous),
        _Entry("solve_tril", "chunk", "utils.solve_tril.solve_tril", (), forward, prepare=_strictly_lower),
    ]


def _recurrences() -> list[_Entry]:
    def chunk(op: str, *limits: Limit, extra: tuple[str, ...] = (), **declarations: Any) -> _Entry:
        return _Entry(op, "chunk", f"{op}.chunk_{op}", limits, declarations, {"extra": extra})

    def recurrent(op: str, *limits: Limit, backward: bool) -> _Entry:
        declarations = {"backward": backward, "precision": None}  # they use no tensor cores
        return _Entry(op, "recurrent", f"{op}.fused_recurrent_{op}", limits, declarations)

    key_256, equal_heads = _at_most("k", "K", 256), _equal_heads("HV")
    oja = recurrent("gated_oja_rule", _at_most("v", "V", 128), _BETA_AS_WIDE_AS_V, backward=False)
    shared_flag = {"extra": ("use_qk_l2norm_in_kernel",), "drop": ("use_q_l2norm", "use_k_l2norm")}
    return [
        chunk("gated_oja_rule", key_256, _BETA_PER_HEAD),
        oja,
        replace(oja, variant="recurrent-qk-flag", signature=shared_flag),
        chunk("delta_rule", equal_heads, key_256, dtypes=("bf16", "fp16")),
        recurrent("delta_rule", equal_heads, backward=True),
        chunk("gated_delta_rule", key_256, extra=("use_gate_in_kernel", "A_log", "dt_bias")),
        recurrent("gated_delta_rule", backward=False),
        chunk("kda", key_256, extra=("A_log", "dt_bias")),
        recurrent("kda", backward=False),
        chunk("simple_gla", equal_heads),
        recurrent("simple_gla", equal_heads, backward=True),
        chunk("gla", equal_heads),
        recurrent("gla", equal_heads, backward=True),
        chunk("gdn2", equal_heads, key_256, extra=("A_log", "dt_bias")),
        recurrent("gdn2", backward=False),
        chunk("rwkv7"),
        recurrent("rwkv7", backward=False),
    ]


def _layers() -> list[_Entry]:
    """They use no tensor cores. Mamba-2 is missing since the library's layer calls mamba_ssm."""
    plain, conv, norm = {"precision": None}, "fla.modules.causal_conv1d", "fla.modules.norm"
    step = {
        "backward": False,
        "in_place": "initial_state",
        "limits": "T=1 without=cu_seqlens with=initial_state",
    }
    return [
        _Entry("causal_conv1d", "chunk", f"{conv}.causal_conv1d", (), plain),
        _Entry("causal_conv1d", "recurrent", f"{conv}.causal_conv1d_update", (), plain | step),
        _Entry("gated_rms_norm", "fused", f"{norm}.fused_norm_gate.rms_norm_gated", (), plain),
        _Entry("gated_rms_norm", "grouped", f"{norm}.layernorm_gated.rmsnorm_fn", (), plain),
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


def fla_forms(name: str, declarations: dict[str, Any], timed: bool) -> tuple[list[Form], str]:
    """With the versions that the report states."""
    entries, only = _attention_and_stages(timed) + _recurrences() + _layers(), name.partition(":")[2]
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
            forms += [entry.form(common, declarations)] if only in ("", entry.variant) else []
    if declarations.get("ranks"):
        forms = [form for form in forms if "cp_context" in inspect.signature(form.function).parameters]
    if not forms:
        raise Unavailable(f"{versions} has none of the kernels that {name} names")
    return forms, versions
