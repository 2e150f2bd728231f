"""Reads what a function returned as the operator's results."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from . import _core
from ._errors import WrongResult

Names = Mapping[str, str | None]  # the declared ones

_BYTES = {"fp64": 8, "fp32": 4, "fp16": 2, "bf16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1}
_CHUNKS = "NC"  # the axis that counts all sequences' chunks


def _holds_floats(value: object) -> bool:
    if isinstance(value, Mapping | tuple | list):
        return any(map(_holds_floats, value.values() if isinstance(value, Mapping) else value))
    if is_dataclass(value) and not isinstance(value, type):
        return any(_holds_floats(getattr(value, field.name, None)) for field in fields(value))
    return "float" in str(getattr(value, "dtype", ""))


def positional_members(returned: Any, whole: Container[str] = (), prefix: str = "") -> dict[str, Any]:
    """`h, (C, n)` has the members 0, 1.0 and 1.1, unless 1 is to stay whole."""
    members: dict[str, Any] = {}
    for position, value in enumerate(returned if isinstance(returned, tuple | list) else [returned]):
        key = f"{prefix}{position}"
        nested = isinstance(value, tuple | list) and len(value) > 0 and key not in whole
        members |= positional_members(value, whole, f"{key}.") if nested else {key: value}
    return members


def _members(returned: Any, known: set[str]) -> tuple[dict[str, Any], bool]:
    """The members by key, field or position, and whether it is by position."""
    if isinstance(returned, Mapping):
        return {str(key): value for key, value in returned.items()}, False
    if (labels := getattr(returned, "_fields", ())) and set(labels) <= known:
        return dict(zip(labels, returned, strict=True)), False
    return positional_members(returned, known), True


def name_outputs(
    op: _core.Operator, possible: list[_core.Output], expected: list[str], returned: Any, names: Names
) -> tuple[dict[str, Any], str]:
    """Reads one array, a tuple in the operator's order, or a mapping by name. Leaves out what is None.

    Also returns a clause about any floating members that are none of the `possible` outputs.
    """
    meanings: dict[str, str | None] = {s: o.name for o in possible for s in (o.name, *o.aliases)}
    declared = {
        theirs: meanings.get(ours or "") for theirs, ours in names.items() if ours in (None, *meanings)
    }
    members, by_position = _members(returned, {*meanings, *declared})
    if by_position:  # a function may return its final state although the call does not ask for it
        order = [o.name for o in possible if o.name in expected or o.resumes]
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
    ranks = {getattr(members[key], "ndim", None) for key in unknown[:1]}
    absent = [name for name in expected if name not in outputs]
    absent += [o.name for o in op.serving_outputs if len(o.axes) in ranks and o.name not in outputs]
    return outputs, _describe_unknown(unknown, by_position, absent)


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


def in_full_shape(name: str, view: _core.View, array: Any, squeezed: Sequence[str]) -> Any:
    """The result with the axes that the function leaves out. States by chunk may have a batch axis."""
    if not hasattr(array, "shape") or not hasattr(array, "dtype"):
        raise WrongResult(f"{name} is a {type(array).__name__}, not an array")
    shape = list(array.shape)
    wanted = [size for axis, size in zip(view.axes, view.shape, strict=True) if axis not in squeezed]
    by_chunk = view.axes[:1] == [_CHUNKS] and len(shape) > 1 and [shape[0] * shape[1], *shape[2:]] == wanted
    if shape != wanted and not by_chunk:
        raise WrongResult(f"{name} has shape {shape}, but these inputs give {wanted}")
    return array if shape == view.shape else array.reshape(view.shape)


def check_type(name: str, view: _core.View, dtype: str) -> None:
    """A wider type will do: it is rounded to the stored one."""
    if dtype != view.dtype and _BYTES.get(dtype, 0) <= _BYTES[view.dtype]:
        raise WrongResult(f"{name} has type {dtype}, but must be {view.dtype} or wider")
