"""What a signature cannot say about a kernel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from . import _core
from ._errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])

PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "bf16")  # finest first
_CHOICES = {
    "framework": ("torch", "jax", "numpy"),
    "device": ("cpu", "cuda"),
    "precision": PRECISIONS,
    "dtypes": ("bf16", "fp16", "fp32", "fp64"),
}


def require_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(
            f"{what} has the value {value!r}.",
            "that is not one of its choices.",
            _core.suggest(str(value), choices),
        )


@dataclass(frozen=True)
class Declared:
    """docs/python.md explains each field."""

    op: str | None = None
    framework: str | None = None
    device: str | None = None
    dtypes: tuple[str, ...] = _CHOICES["dtypes"]
    precision: str | None = None
    deterministic: bool = True
    omit: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    backward: Callable[..., Any] | bool = True
    compiles_per_shape: bool | None = None

    def updated(self, changes: dict[str, Any]) -> "Declared":
        checked: dict[str, Any] = {}
        for name, value in changes.items():
            require_choice("a declaration's name", name, DECLARATIONS)
            many = isinstance(getattr(self, name), tuple)
            values = (
                tuple(value)
                if many and isinstance(value, Iterable) and not isinstance(value, str)
                else (value,)
            )
            for one in values if name in _CHOICES and value is not None else ():
                require_choice(name, one, _CHOICES[name])
            checked[name] = values if many else value
        return replace(self, **checked)

    def check_names(self, op: _core.Operator) -> None:
        outputs, inputs = [o.name for o in op.outputs], [i.name for i in op.inputs]
        for name in self.omit:
            require_choice("omit", name, outputs + [f"d{i}" for i in inputs])
        for name in self.unsupported:
            require_choice(
                "unsupported", name, inputs + [o.name for o in op.options] + [f"d{o}" for o in outputs]
            )


DECLARATIONS = [field.name for field in fields(Declared)]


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
