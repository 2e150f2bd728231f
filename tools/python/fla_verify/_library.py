"""A plugin's kernels on PyTorch's tensors, allocator and stream. Nothing here waits for the GPU."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _core
from ._errors import InputError
from ._frameworks import LONG_NAMES, SHORT_NAMES

Tensors = dict[str, Tensor]
Argument = tuple[str, int, str, Sequence[int], Sequence[int], bool]

_OK = 0
_ALIGNED = 256  # stands in for an address that is not allocated yet


@functools.cache
def open_library(name: str) -> _core.Library:
    return _core.Library(name)


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    long = str(dtype).removeprefix("torch.")
    if long not in SHORT_NAMES:
        raise InputError(
            f"a tensor has type {long}.",
            "no kernel takes that type.",
            "cast it to bfloat16, float16 or float32.",
        )
    return SHORT_NAMES[long]


def _text(value: object) -> str:
    if isinstance(value, torch.dtype):
        return _type_name(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _describe(tensors: Tensors, written: bool) -> list[Argument]:
    return [
        (name, _ALIGNED if x.is_meta else x.data_ptr(), _type_name(x.dtype), x.shape, x.stride(), written)
        for name, x in tensors.items()
    ]


class Call:
    """Inputs and options by name, with what follows from their shapes. The sizes may be symbolic."""

    def __init__(
        self,
        op: _core.Operator,
        inputs: Mapping[str, Tensor | None],
        options: Mapping[str, object],
        v_first: bool = False,
    ) -> None:
        self.v_first = v_first  # whether a final state lies in memory as [N, HV, V, K]
        self.op, self.inputs = op, {name: x for name, x in inputs.items() if x is not None}
        self.options = {o.name: o.default_text for o in op.options if o.default_text}
        self.options |= {name: _text(value) for name, value in options.items() if value is not None}
        self.sizes = {axis.name: int(self.options[axis.option]) for axis in op.sizes if axis.option}
        for spec in op.inputs:
            self._measure(spec)
        self.sizes.setdefault("N", self.sizes["N+1"] - 1 if "N+1" in self.sizes else self.sizes["B"])
        self.first = self.inputs[op.inputs[0].name]
        for name, x in self.inputs.items():
            if x.device != self.first.device:
                raise InputError(
                    f"{op.name}: {name} is on {x.device}.",
                    f"the first input is on {self.first.device}.",
                    "move it there.",
                )

    def _measure(self, spec: _core.Input) -> None:
        x, axes = self.inputs.get(spec.name), spec.axes
        expected = f"it must have the axes [{', '.join(axes)}]."
        if x is None:
            if spec.required:
                raise InputError(f"{self.op.name}: {spec.name} is missing.", expected, "pass it.")
            return
        if x.dim() != len(axes) and not (spec.channel_axis and x.dim() == len(axes) + 1):
            raise InputError(
                f"{self.op.name}: {spec.name} has shape {list(x.shape)}.", expected, "reshape it."
            )
        for axis, size in zip(axes, x.shape, strict=False):
            self.sizes.setdefault(axis, size)

    def _holds(self, condition: str) -> bool:
        if condition.startswith("!"):
            return not self._holds(condition[1:])
        return not condition or self.options.get(condition, "false") != "false"

    def _type_of(self, output: _core.Output) -> Any:
        if self.first.dtype == torch.float64:
            return torch.float64
        if output.type in self.inputs:
            return self.inputs[output.type].dtype
        return getattr(torch, LONG_NAMES[self.options.get(output.type, output.type)])

    def output_specs(self) -> list[_core.Output]:
        return [output for output in self.op.outputs if self._holds(output.when)]

    def empty_outputs(self, device: str | None = None) -> Tensors:
        return {o.name: self._empty(o, device) for o in self.output_specs()}

    def _empty(self, output: _core.Output, device: str | None) -> Tensor:
        shape, dtype = [self.sizes[axis] for axis in output.axes], self._type_of(output)
        if not (self.v_first and output.resumes):
            return self.first.new_empty(shape, dtype=dtype, device=device)
        _, heads, keys, values = shape
        strides = heads * values * keys, values * keys, 1, keys
        return self.first.new_empty_strided(shape, strides, dtype=dtype, device=device)

    def empty_gradients(self, device: str | None = None) -> Tensors:
        return {
            f"d{n}": x.new_empty(x.shape, device=device)
            for n, x in self.inputs.items()
            if x.is_floating_point()
        }

    def scratch(self, size: int) -> Tensor:
        return self.first.new_empty([size], dtype=torch.uint8)


class _Answer(NamedTuple):
    status: int
    message: str
    forward_bytes: int
    backward_bytes: int
    saved_bytes: int


_Choice = tuple[str, bool, _Answer]  # the variant, whether it needs dense copies, and its plan
_choices: dict[tuple[object, ...], _Choice] = {}
_MOST_CHOICES = 4096  # packed training has a new length at every step


@dataclass
class _Kernel:
    """One variant, and the inputs as it takes them."""

    library: _core.Library
    call: Call
    variant: str
    inputs: Tensors
    needs_backward: bool

    def step(
        self, name: str, read: Tensors, written: Tensors, workspace: int = 0, saved: Tensor | None = None
    ) -> _Answer:
        call, device = self.call, self.call.first.device
        options = call.options
        if "scale" not in options and any(option.name == "scale" for option in call.op.options):
            options = options | {"scale": repr(1 / call.sizes["K"] ** 0.5)}
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        scratch = call.scratch(workspace + _ALIGNED) if workspace else None
        tensors = _describe(self.inputs | read, False) + _describe(written, True)
        what = name, call.op.name, self.variant, tensors, options, self.needs_backward
        answer = _Answer(*self.library.call(*what, device.index or 0, stream, _block(scratch), _block(saved)))
        if answer.status != _OK and name != "plan":
            raise RuntimeError(answer.message)
        return answer

    def plan(self) -> _Answer:
        outputs = self.call.empty_outputs("meta")
        if not self.needs_backward:
            return self.step("plan", {}, outputs)
        first, like = next(iter(outputs.items()))
        return self.step("plan", {f"d{first}": like}, outputs | self.call.empty_gradients("meta"))


def _block(buffer: Tensor | None) -> tuple[int, int]:
    """The aligned part of a buffer that has _ALIGNED bytes to spare."""
    if buffer is None or buffer.numel() == 0:
        return 0, 0
    return buffer.data_ptr() + -buffer.data_ptr() % _ALIGNED, buffer.numel() - _ALIGNED


def _kernel(library: _core.Library, call: Call, variant: str, copied: bool, needs_backward: bool) -> _Kernel:
    inputs = call.inputs
    if copied:
        inputs = {name: x.clone(memory_format=torch.contiguous_format) for name, x in inputs.items()}
    return _Kernel(library, call, variant, inputs, needs_backward)


def _choose(library: _core.Library, call: Call, variant: str, needs_backward: bool) -> _Choice:
    """The named variant if it serves the call, else the first that does. Refused inputs are copied."""
    refusal = f"this build has no kernel for {call.op.name}"
    for name in sorted(library.variants(call.op.name), key=lambda name: name != variant):
        for copied in (False, True):
            plan = _kernel(library, call, name, copied, needs_backward).plan()
            if plan.status == _OK:
                return name, copied, plan
            refusal = plan.message
    raise Refused(refusal)


def _select(
    library: _core.Library, call: Call, variant: str, needs_backward: bool
) -> tuple[_Kernel, _Answer]:
    """Choosing takes longer than a small kernel runs, so it is done once for all that a plan can see."""
    layouts = [(n, x.dtype, x.shape, x.stride(), x.data_ptr() % _ALIGNED) for n, x in call.inputs.items()]
    what = library, call.op.name, variant, needs_backward, call.v_first, call.first.device
    key = *what, *call.options.items(), *layouts
    if (choice := _choices.get(key)) is None:
        if len(_choices) >= _MOST_CHOICES:
            _choices.clear()
        choice = _choices[key] = _choose(library, call, variant, needs_backward)
    name, copied, plan = choice
    return _kernel(library, call, name, copied, needs_backward), plan


class Refused(ValueError):
    """No kernel takes these arguments. The message is the kernel's own."""


def forward(library: _core.Library, call: Call, variant: str, keep: bool) -> tuple[Tensors, Tensor]:
    """The outputs and, with `keep`, what the backward needs besides them."""
    try:
        kernel, plan = _select(library, call, variant, keep)
    except Refused:
        if not keep:
            raise
        return forward(
            library, call, variant, False
        )  # the refusal can wait for a backward that may never come
    outputs = call.empty_outputs()
    saved = call.scratch(plan.saved_bytes and plan.saved_bytes + _ALIGNED)
    kernel.step("forward", {}, outputs, plan.forward_bytes, saved)
    return outputs, saved if keep else call.scratch(0)


def backward(
    library: _core.Library,
    call: Call,
    variant: str,
    outputs: Tensors | None,
    saved: Tensor,
    cotangents: Tensors,
) -> Tensors:
    """Repeats the forward if `outputs` is None, or if it kept nothing and the kernel needs it to."""
    kernel, plan = _select(library, call, variant, True)
    if outputs is None or (plan.saved_bytes and saved.numel() == 0):
        outputs, saved = forward(library, call, variant, True)
    given = {name: x.contiguous() for name, x in (outputs | cotangents).items()}
    gradients = call.empty_gradients()
    plan = kernel.step("plan", given, gradients)
    if plan.status != _OK:
        raise Refused(plan.message)
    kernel.step("backward", given, gradients, plan.backward_bytes, saved)
    return gradients
