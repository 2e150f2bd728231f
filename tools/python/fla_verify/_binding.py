"""Binds a call's tensors and options to a function's parameters by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from . import _core
from ._declared import Declared
from ._errors import Excluded, Unwanted
from ._signature import RAW_GATE_FLAG, Signature, Spec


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
    if spec.neutral is None or spec.is_slots:
        return None
    dtype = next((key.choices[0] for key in request.op.type_keys if key.name == spec.type), spec.type)
    main = request.tensors[request.op.inputs[0].name].dtype
    dtype = main if dtype == "dtype" or main == "fp64" else dtype
    return Neutral([request.sizes[axis] for axis in spec.axes], dtype, spec.neutral)


class Binding:
    def __init__(
        self, op: _core.Operator, function: Callable[..., Any], label: str, declared: Declared
    ) -> None:
        self._op, self._function = op, function
        self._signature = Signature(op, function, label, declared)

    def require_parameters(self, tensors: Sequence[str]) -> None:
        self._signature.require_parameters(tensors)

    def bind(self, request: _core.Request) -> Bound:
        """Raises Excluded if the function has no way to be told something that the call needs."""
        bound, present, options, defaults = Bound(), request.tensors, request.options, request.defaults
        for spec in request.op.inputs:  # as the convention has them
            parameter = self._signature.parameter_of[spec.name]
            if spec.name in present:
                bound.tensors[parameter or self._spill(spec, bound)] = spec.name
            elif self._is_required(parameter):
                bound.values[parameter] = _neutral(spec, request)
            if spec.is_gate_rate and (flag := self._signature.parameter_of[RAW_GATE_FLAG]):
                bound.values[flag] = spec.name in present
        for option in self._op.options:
            self._bind_option(option, options.get(option.name), defaults[option.name], bound)
        return bound

    def _is_required(self, parameter: str) -> bool:
        return self._default_of(parameter) is Parameter.empty

    def _default_of(self, parameter: str) -> object:
        """None for a name that only **kwargs takes."""
        listed = self._signature.parameters.get(parameter)
        return None if listed is None else listed.default

    def _spill(self, spec: Spec, bound: Bound) -> str:
        if not self._signature.has_kwargs or _is_fused_extra(spec) or spec.name in self._signature.parameters:
            raise Unwanted(f"it has no parameter for {spec.name}", spec.name)
        bound.into_kwargs.append(spec.name)
        return spec.name

    def _bind_option(self, option: _core.Option, text: str | None, default: str, bound: Bound) -> None:
        parameter = self._signature.parameter_of[option.name]
        if text is None:
            if self._is_required(parameter):
                bound.values[parameter] = None
            return
        value = _option_value(option, text)
        switched = [output.name for output in self._op.outputs if output.when == option.name]
        if not parameter:
            if switched and default == "true" and not self._signature.has_kwargs:
                return  # the function returns that output always, or never
            if text == default and not (switched and value):
                return
            parameter = self._spill(option, bound)
        elif text == default and not option.default_text and self._default_of(parameter) is None:
            return  # the function derives the default, and that code is under test too
        if bound.values.setdefault(parameter, value) != value:
            raise Excluded(f"{parameter} sets several options at once, and this case has them differ")
        bound.asked.update(switched if value else ())

    def call(self, arguments: dict[str, Any]) -> Any:
        positional = [p for p in self._signature.parameters.values() if p.kind is Parameter.POSITIONAL_ONLY]
        if not positional:
            return self._function(**arguments)
        rest = dict(arguments)
        return self._function(*[rest.pop(p.name, p.default) for p in positional], **rest)


def is_output_name(op: _core.Operator, key: object) -> bool:
    return any(key in (output.name, *output.aliases) for output in op.outputs)
