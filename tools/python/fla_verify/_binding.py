"""Binds a call's tensors and options to a function's parameters by name, and its results back."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import _core
from ._errors import InputError, Unsupported, Unwanted, WrongResult

Parameter = inspect.Parameter
Spec = _core.Input | _core.Option

RAW_GATE_FLAG = "use_gate_in_kernel"  # flash-linear-attention's way of saying that A_log is given


@dataclass(frozen=True)
class Neutral:
    """Stands for an absent input that the function requires."""

    shape: list[int]
    dtype: str
    value: float


@dataclass(frozen=True)
class TypeName:
    name: str


@dataclass
class Bound:
    """By parameter: the name of the tensor that it gets, or its value."""

    tensors: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    into_kwargs: list[str] = field(default_factory=list)
    asked: set[str] = field(default_factory=set)  # outputs that a parameter explicitly requested


def _option_value(option: _core.Option, text: str) -> Any:
    if option.kind == "dtype":
        return TypeName(text)
    return text == "true" if option.kind == "flag" else int(text) if option.kind == "integer" else float(text)


def _is_fused_extra(spec: Spec) -> bool:
    """What only serving engines take. It is not worth trying on a function that does not name it."""
    return spec.rare and not spec.is_offsets if isinstance(spec, _core.Input) else bool(spec.needs)


def _neutral(spec: _core.Input, request: _core.Request) -> Neutral | None:
    if spec.neutral is None:
        return None
    dtype = next((key.choices[0] for key in request.op.type_keys if key.name == spec.type), spec.type)
    main = request.tensors[request.op.inputs[0].name].dtype
    dtype = main if dtype == "dtype" or main == "fp64" else dtype
    return Neutral([request.sizes[axis] for axis in spec.axes], dtype, spec.neutral)


class Binding:
    def __init__(self, op: _core.Operator, function: Callable[..., Any], label: str) -> None:
        self._op, self._function, self._label = op, function, label
        try:  # a Module's parameters are its forward's
            listed = inspect.signature(getattr(function, "forward", function)).parameters.values()
        except (TypeError, ValueError) as error:
            raise self._unbindable(f"its signature cannot be read: {error}.") from None
        self._has_kwargs = any(p.kind is Parameter.VAR_KEYWORD for p in listed)
        self._parameters = {
            p.name: p for p in listed if p.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
        }

        specs: list[Spec] = [*op.inputs, *op.options]
        self._parameter_of = {
            spec.name: next((name for name in (spec.name, *spec.aliases) if name in self._parameters), "")
            for spec in specs
        }
        for spec in op.inputs:
            if spec.required and not self._parameter_of[spec.name] and not self._has_kwargs:
                raise self._unbindable(f"it has no parameter for {spec.name}.")
        for name, parameter in self._parameters.items():
            if parameter.default is Parameter.empty and name not in (
                *self._parameter_of.values(),
                RAW_GATE_FLAG,
            ):
                raise self._unbindable(
                    f"its parameter '{name}' has no default, and is nothing that {op.name} has."
                )

    def _unbindable(self, cause: str) -> InputError:
        names = [spec.name for spec in self._op.inputs] + [spec.name for spec in self._op.options]
        return InputError(
            f"{self._label} cannot be called as {self._op.name}.",
            cause,
            f"arguments go by name; wrap it in a function whose parameters are among {', '.join(names)}.",
        )

    def bind(self, request: _core.Request) -> Bound:
        """Raises Unsupported if the function has no way to be told something that the call needs."""
        bound, present, options, defaults = Bound(), request.tensors, request.options, request.defaults
        for spec in self._op.inputs:
            parameter = self._parameter_of[spec.name]
            if spec.name in present:
                bound.tensors[parameter or self._spill(spec, bound)] = spec.name
            elif self._is_required(parameter):
                bound.values[parameter] = _neutral(spec, request)
            if spec.is_gate_rate and RAW_GATE_FLAG in self._parameters:
                bound.values[RAW_GATE_FLAG] = spec.name in present
        for option in self._op.options:
            self._bind_option(option, options.get(option.name), defaults[option.name], bound)
        return bound

    def _is_required(self, parameter: str) -> bool:
        return bool(parameter) and self._parameters[parameter].default is Parameter.empty

    def _spill(self, spec: Spec, bound: Bound) -> str:
        if not self._has_kwargs or _is_fused_extra(spec):
            raise Unwanted(f"{self._label} has no parameter for {spec.name}", spec.name)
        bound.into_kwargs.append(spec.name)
        return spec.name

    def _bind_option(self, option: _core.Option, text: str | None, default: str, bound: Bound) -> None:
        parameter = self._parameter_of[option.name]
        if text is None:
            if self._is_required(parameter):
                bound.values[parameter] = None
            return
        value = _option_value(option, text)
        switched = [output.name for output in self._op.outputs if output.when == option.name]
        if not parameter:
            if switched and default == "true" and not self._has_kwargs:
                return  # the function returns that output always, or never
            if text == default and not (switched and value):
                return
            parameter = self._spill(option, bound)
        elif text == default and not option.default_text and self._parameters[parameter].default is None:
            return  # the function derives the default, and that code is under test too
        if bound.values.setdefault(parameter, value) != value:
            raise Unsupported(f"{parameter} sets several options at once, and this case has them differ")
        bound.asked.update(switched if value else ())

    def call(self, arguments: dict[str, Any]) -> Any:
        positional = [p for p in self._parameters.values() if p.kind is Parameter.POSITIONAL_ONLY]
        if not positional:
            return self._function(**arguments)
        rest = dict(arguments)
        return self._function(*[rest.pop(p.name, p.default) for p in positional], **rest)


def is_output_name(op: _core.Operator, key: object) -> bool:
    return any(key in (output.name, *output.aliases) for output in op.outputs)


def name_outputs(op: _core.Operator, expected: list[str], returned: Any) -> tuple[dict[str, Any], list[str]]:
    """Reads one array, a tuple in the operator's order, or a mapping by name. Leaves out what is None.

    Also describes the members that were not used.
    """
    if isinstance(returned, Mapping):
        spellings = {output.name: (output.name, *output.aliases) for output in op.outputs}
        found = {
            name: next((returned[s] for s in spellings[name] if s in returned), None) for name in expected
        }
        others = {f"key {key!r}": value for key, value in returned.items() if not is_output_name(op, key)}
    else:
        members = returned if isinstance(returned, tuple | list) else [returned]
        found = dict(zip(expected, members, strict=False))
        others = {f"member {i}": members[i] for i in range(len(expected), len(members))}
    unused = [label for label, value in others.items() if value is not None]
    return {name: value for name, value in found.items() if value is not None}, unused


def check_result(name: str, view: _core.View, shape: tuple[int, ...], dtype: str) -> None:
    """A wider type will do: it is rounded to the stored one."""
    if list(shape) != view.shape:
        raise WrongResult(f"{name} has shape {list(shape)}, but these inputs give {view.shape}")
    if dtype not in (view.dtype, "fp64") and (dtype != "fp32" or view.dtype == "fp64"):
        raise WrongResult(f"{name} has type {dtype}, but must be {view.dtype} or wider")
