"""Reads the keywords of `define`. verify/execute/defined.cc reads the result, as JSON."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from . import _core
from ._errors import InputError

ROLES = (
    "value",
    "query",
    "key",
    "unit",
    "log_decay",
    "decay_logit",
    "step",
    "state",
    "positive",
    "plain",
    "index",
)
GATES = ("log_decay", "decay_logit")
_TYPES = ("dtype", "bf16", "fp16", "fp32")  # the first is the case's main type

# The case keys that choose a type for these roles, as the built-in operators have them.
_TYPE_KEYS = {
    **dict.fromkeys(GATES, ("gate_dtype", ["fp32", "dtype"])),
    "step": ("beta_dtype", ["dtype", "fp32"]),
}

# The keys of case lines that an option might be named like.
_CASE_KEYS = (
    "beta",
    "copies",
    "cotangent",
    "gate",
    "keys",
    "layout",
    "lengths",
    "pool",
    "seed",
    "state",
    "values",
)


@dataclass
class Described:
    name: str
    axes: list[str]
    type: str

    def axis(self, name: str) -> int | None:
        return self.axes.index(name) if name in self.axes else None

    @property
    def head_axis(self) -> int | None:
        return next((i for i, axis in enumerate(self.axes) if axis.startswith("H")), None)

    @property
    def batched(self) -> bool:
        return self.axes[0] in ("B", "N")


@dataclass
class Input(Described):
    role: str
    optional: bool
    raw_when: str
    below: str = ""  # of an index: a number, or the name of a size
    neutral: float | None = None


@dataclass
class Output(Described):
    when: str
    causal: bool
    resumes: str = ""
    linear_in: list[str] = field(default_factory=list)


@dataclass
class Option:
    name: str
    parameter: str  # of the reference and the kernel
    kind: str
    default: str  # empty for None
    samples: list[str]
    usual_scale: bool = False  # whether None stands for K^-1/2

    def value(self, text: str) -> Any:
        if not text or self.kind == "str":
            return text or None
        return text.lower() == "true" if self.kind == "bool" else (int if self.kind == "int" else float)(text)


@dataclass
class Size:
    name: str
    default: int = 64
    largest: int = 256
    choices: list[int] = field(default_factory=list)


@dataclass
class Description:
    name: str
    inputs: list[Input]
    outputs: list[Output]
    options: list[Option]
    sizes: list[Size]
    wide_heads: str
    type_keys: dict[str, list[str]]
    backward: bool
    packs: bool
    quadratic: bool = False
    loops: bool = False  # over tokens

    @property
    def tensors(self) -> list[Described]:
        return [*self.inputs, *self.outputs]

    @property
    def result_axes(self) -> dict[str, list[str]]:
        return {o.name: o.axes for o in self.outputs} | {f"d{i.name}": i.axes for i in self.inputs}

    def per_token(self, tensors: Mapping[str, Any], *roles: str) -> list[Input]:
        """The floating inputs that have some tokens among these tensors, and any of the roles given."""
        given = [i for i in self.inputs if "T" in i.axes and i.name in tensors and tensors[i.name].numel()]
        return [i for i in given if not i.below and (i.role in roles or not roles)]

    def sizes_of(self, tensors: Mapping[str, Any]) -> dict[str, int]:
        given = [spec for spec in self.inputs if spec.name in tensors]
        sizes = {a: n for spec in given for a, n in zip(spec.axes, tensors[spec.name].shape, strict=True)}
        return {"N": sizes.get("B", 1)} | sizes


def _key_of(parameter: str) -> str:
    return f"{parameter}_" if parameter in _CASE_KEYS else parameter


def _split(name: str, text: object, words: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """ "B T H: log_decay fp32" as its axes and its words."""
    before, _, after = str(text).replace(",", " ").partition(":")
    axes = before.split()
    if not isinstance(text, str) or not axes or not all(a.isidentifier() and a[0].isupper() for a in axes):
        raise InputError(
            f"{name} is described as {text!r}.",
            "a tensor has axes, whose names start with a capital, and then perhaps a colon and words.",
            f'write it as in {name}="B T H K: key". An option takes a list of values, the default first. '
            "For a result that is one number, such as a loss, return the terms of its last sum.",
        )
    for word in after.split():
        if word not in words:
            raise InputError(
                f"{name} is described as {text!r}.",
                f"'{word}' has no meaning here.",
                _core.suggest(word, words),
            )
    return axes, after.split()


def _one_of(name: str, words: list[str], choices: tuple[str, ...]) -> str:
    found = [word for word in words if word in choices]
    if len(found) > 1:
        raise InputError(
            f"{name} is both {found[0]} and {found[1]}.", "it can be only one.", "leave one out."
        )
    return found[0] if found else ""


def _read_input(name: str, text: str, default: object, flags: tuple[str, ...]) -> Input:
    if index := re.fullmatch(r"(.*:.*\bindex) +below +(\w+)(.*)", text):
        axes, words = _split(name, index[1] + index[3], ("index", "required"))
        return Input(name, axes, "int64", "index", default is None and "required" not in words, "", index[2])
    if re.search(r":.*\b(index|u?int\d*|long|bool|mask)\b", text) and not set(flags) & set(text.split()):
        raise InputError(
            f"{name} is described as {text!r}.",
            "a tensor of whole numbers needs their bound, a size or a number. It has the type int64.",
            f'write it as in {name}="B T: index below V", or for a mask {name}="B T: index below 2".',
        )
    axes, words = _split(name, text, (*ROLES, *_TYPES, "required", "unless", *flags))
    role, optional = _one_of(name, words, ROLES), default is None and "required" not in words
    usual = _TYPE_KEYS[role][0] if role in _TYPE_KEYS else "fp32" if role == "state" else "dtype"
    return Input(
        name,
        axes,
        _one_of(name, words, _TYPES) or usual,
        role,
        optional,
        _key_of(_one_of(name, words, flags)),
    )


def _read_output(name: str, text: object, flags: tuple[str, ...]) -> Output:
    axes, words = _split(name, text, (*_TYPES, "noncausal", "if", *flags))
    causal = "T" in axes and "noncausal" not in words
    return Output(name, axes, _one_of(name, words, _TYPES), _key_of(_one_of(name, words, flags)), causal)


def _read_option(name: str, given: object) -> Option:
    values = list(given) if isinstance(given, list | tuple) else [given]
    kinds = {type(value).__name__ for value in values if value is not None}
    kinds = {"float"} if kinds == {"int", "float"} else kinds
    if len(kinds) != 1 or None in values[1:] or not kinds <= {"bool", "int", "float", "str"}:
        raise InputError(
            f"{name} is given as a {type(given).__name__} that is no option's values.",
            "those are all flags, all numbers or all words. Only the first, the default, may be None.",
            f'write it as in {name}=[None, 0.3], or for a tensor {name}="B T D". '
            "Bind any other constant with functools.partial.",
        )
    if kinds == {"bool"} and not {True, False} <= set(values):
        raise InputError(
            f"the flag {name} is given as {given!r}.",
            "a flag is tried both ways.",
            f"write {name}=[{values[-1]}, {not values[-1]}]. To fix its value, leave it out and bind it with "
            "functools.partial, in the reference and the kernel.",
        )
    texts = ["" if value is None else str(value) for value in values]
    return Option(_key_of(name), name, kinds.pop(), texts[0], texts[1:])


def _read_size(name: str, given: Any) -> Size:
    if given is None or isinstance(given, str):  # which describes a tensor of the same name
        return Size(name)
    if isinstance(given, range) and given and given.start == 1 and given.step == 1:
        return Size(name, min(64, given[-1]), given[-1])
    values = list(given) if isinstance(given, list | tuple | range) else [given]
    if not values or any(type(value) is not int or value < 1 for value in values):
        raise InputError(
            f"the axis {name} is given as {given!r}.",
            "an axis takes its possible sizes, the default first.",
            f"write it as in {name}=[64, 128] or {name}=range(1, 4097).",
        )
    return Size(name, values[0], max(values), sorted(set(values)))


def _check_order(tensor: Described, tokens: list[str]) -> None:
    rest = tensor.axes
    if tokens and rest[: len(tokens)] == tokens:
        rest = rest[len(tokens) :]
    elif rest[0] == "N" and "B" in tokens:
        rest = rest[1:]
    rest = rest[1:] if rest and rest[0].startswith("H") else rest
    if misplaced := [axis for axis in rest if axis in ("B", "T", "N") or axis.startswith("H")]:
        raise InputError(
            f"{tensor.name} has the axes {' '.join(tensor.axes)}, and {misplaced[-1]} cannot stand there.",
            "B is the batch, T the tokens, N the sequences and H... the heads. "
            f"A tensor starts with {' '.join(tokens) or 'B T'}, N or neither; then come heads, then sizes.",
            f"if {misplaced[-1]} is a plain size, rename it. Otherwise wrap the reference and the kernel in "
            "functions that take that order: transpose there, or index a table that was given for each of B.",
        )


def _check_bound(index: Input, sizes: list[str]) -> None:
    if index.below not in sizes and not re.fullmatch("[1-9][0-9]{0,8}", index.below):
        raise InputError(
            f"{index.name} is an index below {index.below}.",
            "that is neither a whole number above 0 nor a size of some tensor.",
            _core.suggest(index.below, sizes),
        )


def _check_has_tokens(tensor: Input, tokens: list[str]) -> None:
    if tensor.axes[: len(tokens)] != tokens:
        raise InputError(
            f"the {tensor.role} {tensor.name} has the axes {' '.join(tensor.axes)}.",
            f"every {tensor.role} starts with {' '.join(tokens)}.",
            "give it those, and take what is needed from it in the reference and the kernel.",
        )


def _parameters(reference: Callable[..., Any]) -> Mapping[str, Parameter]:
    try:
        return inspect.signature(getattr(reference, "forward", reference)).parameters
    except (TypeError, ValueError) as error:
        raise InputError(
            "the reference is no function with named parameters.",
            f"{error}.",
            "wrap it in a Python function.",
        ) from None


def _check_names(parameters: Mapping[str, Parameter], names: list[str]) -> None:
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    for name in names:
        if name == "cu_seqlens":
            raise InputError(
                "cu_seqlens is described.", "packing is derived from the axes B and T.", "leave it out."
            )
        if name not in named and (name in ("B", "T") or re.fullmatch("H[A-Z]?", name)):
            raise InputError(
                f"sizes are given for the axis {name}.",
                "a reference must take any batch, any number of tokens and any number of heads.",
                f'if the kernel does not, pass limits=["{name}=4"] or the like to check. If the reference '
                "does not, give the axis another name, which makes it a plain size.",
            )
        if name not in named and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            raise InputError(
                f"{name} is described.",
                "it is neither a parameter of the reference nor one of the sizes.",
                _core.suggest(name, list(named)),
            )
    for name, parameter in named.items():
        if parameter.default is Parameter.empty and name not in names:
            raise InputError(
                f"the reference's parameter {name} is not described.",
                "it has no default.",
                f'give its axes, as in {name}="B T H K", or its values, as in {name}=[1.0, 0.5].',
            )


def _named_results(returns: object) -> dict[str, Any]:
    if isinstance(returns, list | tuple) and returns:
        return {f"out{position or ''}": text for position, text in enumerate(returns)}
    return dict(returns) if isinstance(returns, Mapping) and returns else {"out": returns}


def _with_plain_n(described: dict[str, Any]) -> dict[str, Any]:
    """N counts the sequences only where it stands first. Elsewhere it is a size, which case lines call N_."""
    renamed = {}
    for name, x in described.items():
        if isinstance(x, str):
            renamed[name] = re.sub(r"\bN\b", "N_", x)
        else:
            renamed["N_" if name == "N" else name] = x
    return renamed


def describe(
    reference: Callable[..., Any], name: str, returns: object, backward: bool, keywords: dict[str, Any]
) -> Description:
    parameters, results = _parameters(reference), _named_results(returns)
    shapes = [x.replace(",", " ").partition(":")[0].split() for x in keywords.values() if isinstance(x, str)]
    if any("N" in axes[1:] for axes in shapes) or not any("B" in axes for axes in shapes):
        keywords, results = _with_plain_n(keywords), _with_plain_n(results)
    defaults = {n: parameter.default for n, parameter in parameters.items()}
    flags = tuple(
        n for n, x in keywords.items() if isinstance(x[0] if isinstance(x, list | tuple) and x else x, bool)
    )
    inputs = [
        _read_input(n, x, defaults.get(n, ...), flags) for n, x in keywords.items() if isinstance(x, str)
    ]
    axes = list(dict.fromkeys(axis for tensor in inputs for axis in tensor.axes))
    free = [axis for axis in axes if axis not in ("B", "T", "N") and not axis.startswith("H")]
    sizes = [_read_size(axis, keywords.get(axis)) for axis in free]
    options = [_read_option(n, x) for n, x in keywords.items() if not isinstance(x, str) and n not in free]
    _check_names(parameters, [n for n, x in keywords.items() if n not in free or isinstance(x, str)])
    outputs = [_read_output(n, text, flags) for n, text in results.items()]

    main = next((i.name for i in inputs if i.type == "dtype" and not i.optional), "")
    wide = [axis for axis in axes if axis.startswith("H") and axis != "H"]
    if not main:
        raise InputError(
            "no required tensor has the main type.",
            "a case's dtype is their type.",
            "describe one without a type.",
        )
    if len(wide) > 1 or (wide and "H" not in axes):
        raise InputError(
            f"there is an axis named {wide[-1]}.",
            "names that start with H are heads: H, and at most one multiple of it, such as HV or HQ.",
            "name it H if it is the only head axis, and give it another first letter if it is a size.",
        )
    tokens: list[str] = [axis for axis in ("B", "T") if axis in axes]
    tensors: list[Described] = [*inputs, *outputs]
    for tensor in tensors:
        if "T" in tokens and tensor.axes[0] == "B" and "T" not in tensor.axes:
            tensor.axes[0] = "N"  # one for each sequence
        _check_order(tensor, tokens)
    for tensor in inputs:
        if tensor.role == "index":
            _check_bound(tensor, free)
        if tensor.role in ("index", "decay_logit"):
            _check_has_tokens(tensor, tokens)
        tensor.role = tensor.role or ("value" if tensor.axes[0] in tokens or not tokens else "plain")
    for output in outputs:
        is_state = "N" in output.axes and ("state" in output.name or any(i.role == "state" for i in inputs))
        output.type = main if output.type == "dtype" else output.type or ("fp32" if is_state else main)
        if unknown := [axis for axis in output.axes if axis not in (*axes, "N")]:
            raise InputError(
                f"{output.name} has the axis {unknown[0]}.",
                "no input has it.",
                _core.suggest(unknown[0], axes),
            )
    type_keys = {key: choices for key, choices in _TYPE_KEYS.values() if any(i.type == key for i in inputs)}
    packs = len(tokens) == 2 and all(output.batched for output in outputs)
    return Description(name, inputs, outputs, options, sizes, (*wide, "H")[0], type_keys, backward, packs)
