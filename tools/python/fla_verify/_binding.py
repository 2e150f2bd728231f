"""Binds a call's tensors and options to a function's parameters by name."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from inspect import Parameter
from typing import Any

from . import _core
from ._declared import arguments_of, options_of, outputs_of
from ._errors import Excluded, Unwanted
from ._frameworks import Framework
from ._signature import RAW_GATE_FLAG, Signature, Spec

# How the states are kept. Their tensors' types say that, so these options need no parameter.
_STORAGE = ("state_dtype", "round_each_token")


@dataclass
class Bound:
    """By parameter: the name of the tensor that it gets, or its value."""

    tensors: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    neutral: dict[str, Any] = field(default_factory=dict)  # by name: those tensors that the call lacks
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
    if isinstance(spec, _core.Input):
        return bool(spec.rare and not spec.is_offsets)
    return bool(spec.needs or spec.serving)


def _neutral(spec: _core.Input, request: _core.Request, framework: Framework) -> Any:
    """Stands for an absent input that the function requires."""
    if spec.neutral is None or spec.is_index:
        return None
    dtype = next((key.choices[0] for key in request.op.type_keys if key.name == spec.type), spec.type)
    dtype = request.options.get("state_dtype", dtype) if "N" in spec.axes else dtype
    main = request.tensors[request.op.inputs[0].name].dtype
    dtype = main if dtype == "dtype" or main == "fp64" else dtype
    return framework.full([request.sizes[axis] for axis in spec.axes], dtype, spec.neutral)


class Binding(Signature):
    @cached_property
    def serving(self) -> list[str]:
        """The serving engines' inputs and options that the function has a way to take."""
        limited = set(re.findall(r"\w+", " ".join(self._declared.limits))).intersection(_STORAGE)
        taken = {*limited, *self._declared.implied, *self._given_unasked}
        return [
            spec.name
            for spec in arguments_of(self._op)
            if spec.serving
            and (self.parameter_of[spec.name] or spec.name in taken)
            and spec.name not in self._declared.unsupported
        ]

    @cached_property
    def outputs(self) -> list[_core.Output]:
        """Those that some call may judge."""
        return [*self._op.outputs, *(o for o in self._op.serving_outputs if o.when in self.serving)]

    @cached_property
    def result_names(self) -> dict[str, str | None]:
        """The declared names, less those of its buffers."""
        names = self._declared.names.items()
        return {theirs: ours for theirs, ours in names if theirs not in self.buffer_of.values()}

    @cached_property
    def _given_unasked(self) -> set[str]:
        """The flags that need no parameter, since their output has a buffer or a declared name."""
        named = set(self._declared.names.values())
        given = {o.when for o in self._op.serving_outputs if not named.isdisjoint([o.name, *o.aliases])}
        given |= {o.when for o in outputs_of(self._op) if o.name in self.buffer_of}
        return given & {option.name for option in options_of(self._op) if option.kind == "flag"}

    def bind(self, request: _core.Request, framework: Framework) -> Bound:
        """Raises Excluded if the function has no way to be told something that the call needs."""
        bound, present = Bound(values=dict(self._declared.values)), request.tensors
        for spec in (*request.op.inputs, *request.op.serving_inputs):  # as the convention has them
            parameter = self.parameter_of[spec.name]
            if spec.name in present:
                bound.tensors[parameter or self._spill(spec, bound)] = spec.name
            elif self._is_required(parameter):
                bound.tensors[parameter] = spec.name
                bound.neutral[spec.name] = _neutral(spec, request, framework)
            if spec.is_gate_rate and (flag := self.parameter_of[RAW_GATE_FLAG]):
                bound.values[flag] = spec.name in present
        for option in options_of(self._op):
            self._bind_option(option, request, framework, bound)
        for output, parameter in self.buffer_of.items():
            if output in present or self._is_required(parameter):
                bound.tensors[parameter] = output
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
        members = [o.name for o in self._op.options if self.parameter_of[o.name] == parameter]
        if parameter and option.kind == "real" and members[1:]:  # as in dt_limit=(0.0, inf)
            bound.values[parameter] = tuple(float(request.options.get(name, "inf")) for name in members)
            return
        if option.name in self._declared.implied and text != "true":
            raise Excluded(f"it always has {option.name}")
        if text is None and option.kind == "flag" and parameter:
            text = "false"  # FlashInfer's disable_state_update is true by default
        if text is None:
            # A convolution's activation may be "silu" by default.
            if self._is_required(parameter) or (option.kind == "word" and parameter):
                bound.values[parameter] = None
            return
        switched = [output.name for output in outputs_of(self._op) if output.when == option.name]
        if not parameter:
            if option.name in (*_STORAGE, *self._declared.implied, *self._given_unasked):
                return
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
