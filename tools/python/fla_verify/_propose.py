"""Guesses a definition from one example call."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from ._errors import InputError
from ._results import positional_members

_LEADING = {1: [], 2: ["B"], 3: ["B", "T"]}  # of the first tensor, by its rank; larger ones have heads too
_SIZES = "KVDEFGIJLM"


def _is_tensor(x: object) -> bool:
    return hasattr(x, "is_floating_point")


class _Axes:
    """Names axes by their sizes."""

    def __init__(self, first: list[int]) -> None:
        leading = _LEADING.get(len(first), ["B", "T", "H"])
        self._names = dict(zip(first, leading, strict=False))
        self._sizes = iter(_SIZES if "H" in leading else _SIZES[2:])
        self._heads = first[2] if "H" in leading else 0

    def of(self, name: str, shape: list[int]) -> list[str]:
        if not shape or 1 in shape or len(set(shape[:-1])) < len(shape[:-1]) or shape[-1] in shape[:-2]:
            raise InputError(
                f"{name} has shape {shape} in the example.",
                "axes are told apart by their sizes.",
                "give each axis a size of its own, above 1, as in B=2, T=7, H=3, K=16 and V=10.",
            )
        axes: list[str] = []
        for size in shape:
            if size not in self._names:
                grouped = axes == ["B", "T"] and self._heads and "HV" not in self._names.values()
                if grouped and size % self._heads == 0 and len(shape) > 3:
                    self._names[size] = "HV"
                elif grouped and self._heads % size == 0 and len(shape) > 3:
                    self._names |= {self._heads: "HV", size: "H"}
                else:
                    self._names[size] = next(self._sizes)
            axes.append(self._names[size])
        return axes


def _role(name: str, x: Any, axes: list[str], has_tokens: bool) -> str:
    if not x.is_floating_point():
        return f"index below {int(x.max()) + 1}"
    x = x.detach().double()
    if has_tokens and axes[0] == "B" and "T" not in axes:
        return "state"
    if (x <= 0).all() and x.any():
        return "log_decay"
    if ((x.norm(dim=-1) - 1).abs() < 0.02).all():
        return "unit"
    if (x > 0).all():
        return "step" if "T" in axes and x.max() <= 2 else "positive"
    return {"q": "query", "query": "query", "k": "key", "key": "key"}.get(name, "")


def _outputs(reference: Callable[..., Any], call: inspect.BoundArguments, **changed: bool) -> dict[str, Any]:
    call = inspect.BoundArguments(call.signature, OrderedDict(call.arguments | changed))
    returned = reference(*call.args, **call.kwargs)
    if not isinstance(returned, Mapping):
        members = positional_members(returned).values()
        returned = {f"out{position or ''}": x for position, x in enumerate(members)}
    return {name: x for name, x in returned.items() if _is_tensor(x)}


def propose(reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """The text of a call of `define`, from the shapes and values in this call of the reference.

    It is a guess, to be read and corrected. Each axis of the example needs a size of its own.
    """
    try:
        bound = inspect.signature(getattr(reference, "forward", reference)).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            "the example is no call of the reference.",
            f"{error}.",
            "pass the arguments of one call after it.",
        ) from None
    bound.apply_defaults()
    tensors = {name: x for name, x in bound.arguments.items() if _is_tensor(x)}
    if "cu_seqlens" in tensors or not any(x.is_floating_point() for x in tensors.values()):
        raise InputError(
            "the example has no floating tensor, or is packed.",
            "a definition has floating tensors, and packing is derived.",
            "call the reference on one plain batch.",
        )
    outputs = _outputs(reference, bound)
    conditions: dict[str, str] = {}
    for flag in (name for name, x in bound.arguments.items() if isinstance(x, bool)):
        off, on = (_outputs(reference, bound, **{flag: value}) for value in (False, True))
        outputs |= on
        conditions |= dict.fromkeys(on.keys() - off.keys(), f": if {flag}")

    first = next(iter(tensors.values()))
    axes = _Axes(list(first.shape))
    for name, x in (tensors | outputs).items():  # a later tensor may show that the first has the wide heads
        axes.of(name, list(x.shape))
    own_name = getattr(reference, "__name__", "")
    lines = [own_name if own_name.isidentifier() else "reference"]
    for name, x in bound.arguments.items():
        if name in tensors:
            own = axes.of(name, list(x.shape))
            lines.append(
                f'{name}="{": ".join(filter(None, [" ".join(own), _role(name, x, own, first.ndim > 2)]))}"'
            )
        elif isinstance(x, bool | int | float | str):
            lines.append(f"{name}={[x, not x] if isinstance(x, bool) else [x]}")
        elif x is None and name.endswith("scale"):
            lines.append(f"{name}=[None, 0.3]")
    results = ", ".join(
        f'"{name}": "{" ".join(axes.of(name, list(x.shape)))}{conditions.get(name, "")}"'
        for name, x in outputs.items()
    )
    return (
        "fla_verify.define(\n"
        + "".join(f"    {line},\n" for line in [*lines, f"returns={{{results}}}"])
        + ")"
    )
