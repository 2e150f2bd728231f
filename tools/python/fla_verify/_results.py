"""Reads what a function returned as the operator's results."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from . import _core
from ._errors import WrongResult

Names = Mapping[str, str | None]  # the declared ones


def _holds_floats(value: object) -> bool:
    if isinstance(value, Mapping | tuple | list):
        return any(map(_holds_floats, value.values() if isinstance(value, Mapping) else value))
    if is_dataclass(value) and not isinstance(value, type):
        return any(_holds_floats(getattr(value, field.name, None)) for field in fields(value))
    return "float" in str(getattr(value, "dtype", ""))


def _members(returned: Any, known: set[str]) -> tuple[dict[str, Any], bool]:
    """The members by key, field or position, and whether it is by position."""
    if isinstance(returned, Mapping):
        return {str(key): value for key, value in returned.items()}, False
    if (labels := getattr(returned, "_fields", ())) and set(labels) <= known:
        return dict(zip(labels, returned, strict=True)), False
    members = returned if isinstance(returned, tuple | list) else [returned]
    return {str(position): value for position, value in enumerate(members)}, True


def name_outputs(
    op: _core.Operator, expected: list[str], returned: Any, names: Names
) -> tuple[dict[str, Any], str]:
    """Reads one array, a tuple in the operator's order, or a mapping by name. Leaves out what is None.

    Also returns a clause about the floating members that are no output, if there are any.
    """
    meanings: dict[str, str | None] = {s: o.name for o in op.outputs for s in (o.name, *o.aliases)}
    declared = {
        theirs: meanings.get(ours or "") for theirs, ours in names.items() if ours in (None, *meanings)
    }
    members, by_position = _members(returned, {*meanings, *declared})
    if by_position:  # a function may return its final state although the call does not ask for it
        order = [o.name for o in op.outputs if o.name in expected or o.resumes]
        free = (name for name in order if name not in declared.values())
        meanings = dict(zip((key for key in members if key not in declared), free, strict=False))
    # An output whose name is declared has no other. A dismissed parameter does not dismiss an output.
    meanings = {key: name for key, name in meanings.items() if name not in declared.values()}
    meanings |= {key: name for key, name in declared.items() if name is not None or key not in meanings}

    outputs: dict[str, Any] = {}
    for key, value in members.items():
        if value is None or (name := meanings.get(key)) is None or name not in expected:
            continue
        if outputs.setdefault(name, value) is not value:
            raise WrongResult(
                f"it returned {name} under two names; say which is meant, as in --names {key}={name}"
            )
    unknown = [key for key, value in members.items() if key not in meanings and _holds_floats(value)]
    return outputs, _describe_unknown(unknown, by_position, [n for n in expected if n not in outputs])


def _describe_unknown(keys: list[str], by_position: bool, absent: list[str]) -> str:
    if not keys:
        return ""
    labels = " and ".join(f"member {key}" if by_position else f"key {key!r}" for key in keys)
    mapping = f"--names {keys[0]}={absent[0]} if it is that, or " if absent else ""
    return (
        f"its result's {labels} went unused; "
        f"pass {mapping}--names {keys[0]}=none to leave it unjudged, or declare `names`"
    )


def name_gradients(returned: Any, tensors: Mapping[str, str]) -> dict[str, Any]:
    """Those of a declared backward, which may name each for its parameter, as `ddecay`."""
    if not isinstance(returned, Mapping):
        raise WrongResult(f"its backward returned a {type(returned).__name__}, not a dictionary of gradients")
    own = {f"d{parameter}": f"d{name}" for parameter, name in tensors.items()}
    return {own.get(str(key), str(key)): gradient for key, gradient in returned.items()}


def check_result(name: str, view: _core.View, shape: tuple[int, ...], dtype: str) -> None:
    """A wider type will do: it is rounded to the stored one."""
    if list(shape) != view.shape:
        raise WrongResult(f"{name} has shape {list(shape)}, but these inputs give {view.shape}")
    if dtype not in (view.dtype, "fp64") and (dtype != "fp32" or view.dtype == "fp64"):
        raise WrongResult(f"{name} has type {dtype}, but must be {view.dtype} or wider")
