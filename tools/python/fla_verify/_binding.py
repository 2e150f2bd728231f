"""Binds a call's tensors and options to a function's parameters by name."""

from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from . import _core
from ._errors import Excluded, Unwanted
from ._frameworks import Framework
from ._signature import RAW_GATE_FLAG, Signature, Spec


@dataclass
class Bound:
    """By parameter: the name of the tensor that it gets, or its value."""

    tensors: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    into_kwargs: list[str] = field(default_factory=list)
    asked: set[str] = field(default_factory=set)  # outputs that a parameter explicitly requested


def _option_value(option: _core.Option, text: str, framework: Framework) -> Any:
    if option.kind == "dtype":
        return framework.dtype(text)
    if option.kind == "word":
        return text
    return text == "true" if option.kind == "flag" else int(text) if option.kind == "integer" else float(text)


def _is_fused_extra(spec: Spec) -> bool:
    """What only serving engines take. It is not worth trying on a function that does not name it."""
    return spec.rare and not spec.is_offsets if isinstance(spec, _core.Input) else bool(spec.needs)


def _neutral(spec: _core.Input, request: _core.Request, framework: Framework) -> Any:
    """Stands for an absent input that the function requires."""
    if spec.neutral is None or spec.is_slots:
        return None
    dtype = next((key.choices[0] for key in request.op.type_keys if key.name == spec.type), spec.type)
    main = request.tensors[request.op.inputs[0].name].dtype
    dtype = main if dtype == "dtype" or main == "fp64" else dtype
    return framework.full([request.sizes[axis] for axis in spec.axes], dtype, spec.neutral)


class Binding(Signature):
    def bind(self, request: _core.Request, framework: Framework) -> Bound:
        """Raises Excluded if the function has no way to be told something that the call needs."""
        bound, present = Bound(), request.tensors
        for spec in request.op.inputs:  # as the convention has them
            parameter = self.parameter_of[spec.name]
            if spec.name in present:
                bound.tensors[parameter or self._spill(spec, bound)] = spec.name
            elif self._is_required(parameter):
                bound.values[parameter] = _neutral(spec, request, framework)
            if spec.is_gate_rate and (flag := self.parameter_of[RAW_GATE_FLAG]):
                bound.values[flag] = spec.name in present
        for option in self._op.options:
            self._bind_option(option, request, framework, bound)
        return bound

    def _is_required(self, parameter: str) -> bool:
        return self._default_of(parameter) is Parameter.empty

    def _default_of(self, parameter: str) -> object:
        """None for a name that only **kwargs takes."""
        listed = self.parameters.get(parameter)
        return None if listed is None else listed.default

    def _spill(self, spec: Spec, bound: Bound) -> str:
        if not self.has_kwargs or _is_fused_extra(spec) or spec.name in self.parameters:
            raise Unwanted(f"it has no parameter for {spec.name}", spec.name)
        bound.into_kwargs.append(spec.name)
        return spec.name

    def _bind_option(
        self, option: _core.Option, request: _core.Request, framework: Framework, bound: Bound
    ) -> None:
        text, default = request.options.get(option.name), request.defaults[option.name]
        parameter = self.parameter_of[option.name]
        if text is None:
            if self._is_required(parameter):
                bound.values[parameter] = None
            return
        switched = [output.name for output in self._op.outputs if output.when == option.name]
        if not parameter:
            if switched and default == "true" and not self.has_kwargs:
                return  # the function returns that output always, or never
            if text == default and not (switched and text == "true"):
                return
            parameter = self._spill(option, bound)
        elif text == default and not option.default_text and self._default_of(parameter) is None:
            return  # the function derives the default, and that code is under test too
        value = _option_value(option, text, framework)
        if bound.values.setdefault(parameter, value) != value:
            raise Excluded(f"{parameter} sets several options at once, and this case has them differ")
        bound.asked.update(switched if value else ())

    def call(self, arguments: dict[str, Any]) -> Any:
        positional = [p for p in self.parameters.values() if p.kind is Parameter.POSITIONAL_ONLY]
        rest = dict(arguments)
        return self._function(*[rest.pop(p.name, p.default) for p in positional], **rest)
