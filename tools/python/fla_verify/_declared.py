"""What a signature cannot say about a kernel."""

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from . import _core
from ._define import Definition
from ._errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])

# Finest first. tf32 has fp16's mantissa, but tensor cores truncate to it.
_PRECISIONS = ("fp64", "fp32", "fp16", "tf32", "bf16")
_CHOICES = {
    "framework": ("torch", "jax", "numpy"),
    "device": ("cpu", "cuda"),
    "precision": _PRECISIONS,
    "dtypes": ("bf16", "fp16", "fp32", "fp64"),
    "squeeze": ("B", "T"),
    "cp_layout": ("contiguous", "zigzag"),
}
_FLAGS = ("deterministic", "batch_invariant", "backward", "compiles_per_shape", "constant_traffic")
_MOST_RANKS = 64


def require_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(
            f"{what} has the value {value!r}.",
            "that is not one of its choices.",
            _core.suggest(str(value), choices),
        )


def options_of(op: _core.Operator) -> list[_core.Option]:
    return [*op.options, *op.serving_options]


def arguments_of(op: _core.Operator) -> list[_core.Input | _core.Option]:
    return [*op.inputs, *op.serving_inputs, *options_of(op)]


def outputs_of(op: _core.Operator) -> list[_core.Output]:
    return [*op.outputs, *op.serving_outputs]


@dataclass(frozen=True)
class Declared:
    """docs/python.md explains each field."""

    op: str | None = None
    framework: str | None = None
    device: str | None = None
    dtypes: tuple[str, ...] = _CHOICES["dtypes"]
    precision: str | None = None
    deterministic: bool = True
    batch_invariant: bool = False
    omit: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    backward: Callable[..., Any] | bool = True
    compiles_per_shape: bool | None = None
    limits: tuple[str, ...] = ()
    names: Mapping[str, str | None] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    implied: tuple[str, ...] = ()
    in_place: tuple[str, ...] = ()
    squeeze: tuple[str, ...] = ()
    preset: str | None = None
    ranks: int | None = None
    cp_layout: str | None = None
    constant_traffic: bool = False

    def updated(self, changes: dict[str, Any]) -> "Declared":
        checked: dict[str, Any] = {}
        for name, value in changes.items():
            require_choice("a declaration's name", name, DECLARATIONS)
            if isinstance(value, Definition):
                value = value.name
            if name == "names":
                checked[name] = {**self.names, **_read_names(value)}
                continue
            if name == "values":
                checked[name] = {**self.values, **_read_values(value)}
                continue
            if name == "ranks" and value is not None:
                value = _read_ranks(value)
            if name in _FLAGS and isinstance(value, str):
                raise InputError(f"{name} is the text {value!r}.", "any text is true.", "pass True or False.")
            many = isinstance(getattr(self, name), tuple)
            values = (
                tuple(value)
                if many and isinstance(value, Iterable) and not isinstance(value, str)
                else (value,)
            )
            for one in values if name in _CHOICES and value is not None else ():
                require_choice(name, one, _CHOICES[name])
            checked[name] = values if many else value
        if "limits" in checked:
            checked["limits"] = (*self.limits, *map(str, checked["limits"]))
        return replace(self, **checked)

    def all_limits(self) -> list[str]:
        """In the words of docs/limits.md."""
        narrowed = set(self.dtypes) != set(_CHOICES["dtypes"])
        return [
            *self.limits,
            *([f"dtype={','.join(self.dtypes)}"] if narrowed else []),
            *(f"{flag}=true" for flag in self.implied),
            *(f"{axis}=1" for axis in self.squeeze),
        ]

    def precision_for(self, of_inputs: str) -> str:
        """fp32 and fp64 say that it rounds no more coarsely. The others allow that rounding besides."""
        if self.precision is None or self.precision in ("fp32", "fp64"):
            return self.precision or of_inputs
        return max(of_inputs, self.precision, key=_PRECISIONS.index)

    def check_names(self, op: _core.Operator) -> None:
        outputs, inputs = [o.name for o in op.outputs], [i.name for i in op.inputs]
        for name in self.omit:
            require_choice("omit", name, outputs + [f"d{i}" for i in inputs])
        arguments = [spec.name for spec in arguments_of(op)]
        for name in self.unsupported:
            require_choice("unsupported", name, arguments + [f"d{o}" for o in outputs])
        for name in self.implied:
            require_choice("implied", name, [o.name for o in options_of(op) if o.kind == "flag"])
        for name in self.in_place:
            require_choice("in_place", name, inputs)
        if (self.cp_layout or self.constant_traffic) and not self.ranks:
            raise InputError(
                "cp_layout or constant_traffic is declared without ranks.",
                "they describe a context-parallel function.",
                "say how many ranks to launch, as in --declare ranks=2.",
            )


DECLARATIONS = [declaration.name for declaration in fields(Declared)]


def _read_ranks(given: object) -> int:
    if not str(given).isdecimal() or not 1 <= int(str(given)) <= _MOST_RANKS:
        raise InputError(
            f"ranks is {given!r}.",
            f"it is the number of processes to launch, from 1 to {_MOST_RANKS}.",
            "give one number, as in ranks=2.",
        )
    return int(str(given))


def _read_names(given: object) -> dict[str, str | None]:
    """From a mapping, or from text such as "decay=g,workspace=none"."""
    pairs = list(given.items()) if isinstance(given, Mapping) else []
    if isinstance(given, str):
        pairs = [tuple(map(str.strip, part.split("="))) for part in given.split(",")]
    if (not pairs and given != {}) or any(len(pair) != 2 or "" in pair for pair in pairs):
        raise InputError(
            f"names is {given!r}.",
            "it pairs each of the function's names with one of the operator's.",
            'write it as in names={"decay": "g"}, or --names decay=g,s0=initial_state.',
        )
    return {str(theirs): None if ours in (None, "none", "None") else str(ours) for theirs, ours in pairs}


def _read_values(given: object) -> dict[str, Any]:
    """From a mapping, or from text such as "threshold=20.0,mode='fast'"."""
    if isinstance(given, Mapping):
        return dict(given)
    try:
        call = ast.parse(f"dict({given})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args and all(word.arg for word in call.keywords):
            return {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
    except (SyntaxError, ValueError):
        pass
    raise InputError(
        f"values is {given!r}.",
        "it pairs parameters with Python literals, so text needs quotes.",
        """write it as in values={"threshold": 20.0}, or --declare "values=threshold=20.0,mode='fast'".""",
    )


def parse_declarations(texts: Iterable[str], find_function: Callable[[str], Any]) -> dict[str, Any]:
    """The values of --declare, as keywords for `declare`. Lists that are given twice add up."""
    parsed: dict[str, Any] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        require_choice("--declare's key", name, DECLARATIONS)
        if not value:
            raise InputError(
                f"--declare {text} has no value.", "it takes KEY=VALUE.", "write it as in omit=final_state."
            )
        if name in ("names", "values"):
            parsed[name] = parsed.get(name, {}) | (_read_names if name == "names" else _read_values)(value)
        elif name == "backward" and ":" in value:
            parsed[name] = find_function(value)
        elif name in _FLAGS:
            require_choice(name, value.lower(), ("true", "false"))
            parsed[name] = value.lower() == "true"
        elif isinstance(getattr(Declared, name), tuple):
            parts = [value] if name == "limits" else [part.strip() for part in value.split(",")]
            parsed[name] = [*parsed.get(name, ()), *parts]
        else:
            parsed[name] = value
    return parsed


def spell_declarations(declarations: Mapping[str, Any]) -> list[str]:
    """Keywords for `declare`, as words of a command."""
    declared, words = Declared().updated(dict(declarations)), []
    for name in declarations:
        value = getattr(declared, name)
        if callable(value):
            raise InputError(
                f"{name} is a function, and the kernel is a name.",
                "a worker process loads the kernel, and cannot be handed a function.",
                "decorate the function with @fla_verify.declare(...), or pass the kernel itself.",
            )
        if name == "limits":
            words += [f"--limit={limit}" for limit in value]
        elif name == "names":
            words += [f"--names={theirs}={ours or 'none'}" for theirs, ours in value.items()]
        elif name == "values":
            words += [f"--declare=values={parameter}={constant!r}" for parameter, constant in value.items()]
        elif value not in (None, ()):
            words.append(f"--declare={name}={','.join(value) if isinstance(value, tuple) else value}")
    return words


def declared_of(function: object) -> Declared:
    found = getattr(function, "__fla_verify__", None)
    return found if isinstance(found, Declared) else Declared()


def declare(**declarations: Any) -> Callable[[Function], Function]:
    """A decorator that says what a kernel computes and supports, for `check` and for `--impl` alike.

    @fla_verify.declare(op="gated_delta_rule", dtypes=["bf16"], omit=["dinitial_state"])
    def my_kernel(q, k, v, g, beta, initial_state=None): ...
    """

    def attach(function: Function) -> Function:
        vars(function)["__fla_verify__"] = declared_of(function).updated(declarations)
        return function

    return attach
