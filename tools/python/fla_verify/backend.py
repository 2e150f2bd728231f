"""Importing this module makes flash-linear-attention (FLA), and whatever calls it, run our kernels.

    import fla_verify.backend

Each call is planned first. One that we cannot serve goes on to FLA's next backend, or to its own kernels, and
FLA logs the reason. FLA_VERIFY_BACKEND=0 turns it off.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import _library, _operators, ops

try:
    _registry = importlib.import_module("fla.backends")
except ModuleNotFoundError as error:
    raise ImportError(
        f"fla_verify.backend needs flash-linear-attention 0.6 or later ({error}). "
        "Install it, or call fla_verify.ops directly."
    ) from error

# FLA's modules under fla.ops, and the functions of each that our kernels stand in for.
_FUNCTIONS = {
    **{
        op: {name: getattr(ops, name) for name in (f"chunk_{op}", f"fused_recurrent_{op}")}
        for op in _operators.RECURRENCES
    },
    "based": dict.fromkeys(("fused_chunk_based", "parallel_based"), ops.fused_chunk_based),
    "path_attn": {"parallel_path_attn": ops.parallel_path_attn},
    "common.chunk_scaled_dot_kkt": {"chunk_scaled_dot_kkt_fwd": ops.chunk_scaled_dot_kkt_fwd},
    "utils.solve_tril": {"solve_tril": ops.solve_tril},
}

# Keywords that FLA warns of or refuses, which it must go on doing.
_NOT_FLAS = {"transpose_state_layout", "head_first", "inplace_final_state", "use_scale", "use_normalize"}


class _Backend(_registry.BaseBackend):  # type: ignore[misc, name-defined]
    backend_type = "fla_verify"
    env_var = "FLA_VERIFY_BACKEND"
    priority = 2  # lower goes first, and FlashQLA has 3


def _obstacle(ours: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why a call is left to FLA. FLA takes an exception, such as our planning raises, for a refusal too."""
    first = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
    if not first.is_cuda and _operators.host_library == "cpu":
        return "the tensors are not on an NVIDIA GPU"
    if foreign := _NOT_FLAS & kwargs.keys():
        return f"{foreign.pop()} is given"
    if "oja" in ours.__name__ and not kwargs.get("use_qk_l2norm_in_kernel", True):
        return "FLA normalises although use_qk_l2norm_in_kernel is false"
    with _library.planning():
        ours(*args, **kwargs)
    return None


def _register(function: Callable[..., Any], ours: Callable[..., Any]) -> None:
    def verifier(*args: Any, **kwargs: Any) -> tuple[bool, str | None]:
        reason = _obstacle(ours, args, kwargs)
        return reason is None, reason

    _registry.register(function, backend=_Backend, verifier=verifier)(ours)


def _install() -> None:
    """A function that FLA does not dispatch is given its dispatcher, in every module that holds it so far."""
    dispatched = {}
    for module, functions in _FUNCTIONS.items():
        for name, ours in functions.items():
            function = getattr(importlib.import_module(f"fla.ops.{module}"), name)
            try:
                _register(function, ours)
            except KeyError:  # it has no registry
                dispatched[id(function)] = _registry.dispatch(function)
                _register(function, ours)
    for loaded in list(sys.modules.values()):
        for name, value in list(getattr(loaded, "__dict__", {}).items()):
            if id(value) in dispatched:
                setattr(loaded, name, dispatched[id(value)])


_install()
