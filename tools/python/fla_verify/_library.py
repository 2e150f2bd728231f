"""A plugin's kernels on PyTorch's tensors, allocator and stream. Nothing here waits for the GPU.

Checking and planning a call take longer than a small kernel runs, so they are done once for each
combination of layouts and options.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _core
from ._errors import InputError, Unsupported
from ._frameworks import LONG_NAMES, SHORT_NAMES

Tensors = dict[str, Tensor]
Argument = tuple[str, int, str, Sequence[int], Sequence[int], bool]

_OK, _UNSUPPORTED = 0, 1
_ALIGNED = 256  # stands in for an address that is not allocated yet
_NO_INPUT = torch.empty(0, device="cpu")  # stands in until the check says which input is missing


@functools.cache
def open_library(name: str) -> _core.Library:
    return _core.Library(name)


def type_name(dtype: torch.dtype) -> str:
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
        return type_name(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _describe(tensors: Tensors, written: bool) -> list[Argument]:
    return [
        (name, _ALIGNED if x.is_meta else x.data_ptr(), type_name(x.dtype), x.shape, x.stride(), written)
        for name, x in tensors.items()
    ]


def _layouts(tensors: Tensors) -> list[Hashable]:
    return [(n, x.dtype, x.shape, x.stride(), x.device, x.data_ptr() % _ALIGNED) for n, x in tensors.items()]


class Call:
    """Inputs and options by name, with what follows from their shapes. The sizes may be symbolic.

    With `v_first` a state lies in memory as [N, HV, V, K]. With `in_place` the final one overwrites it.
    `settings` stands for the options where plans are looked up, which saves turning them into text.
    """

    def __init__(
        self,
        op: _core.Operator,
        inputs: Tensors,
        options: Mapping[str, object],
        v_first: bool = False,
        in_place: bool = False,
        settings: Hashable = None,
    ) -> None:
        self.op, self.inputs, self._options = op, inputs, options
        self.v_first, self.in_place = v_first, in_place
        self.settings = settings or tuple(self.options.items())
        self.outputs: Tensors = {}  # that the caller has allocated
        self.first = next(iter(inputs.values()), _NO_INPUT)

    @functools.cached_property
    def options(self) -> dict[str, str]:
        defaults = {o.name: o.default_text for o in self.op.options if o.default_text}
        return defaults | {name: _text(value) for name, value in self._options.items() if value is not None}

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """Finding them checks the inputs' ranks and devices."""
        sizes = {axis.name: int(self.options[axis.option]) for axis in self.op.sizes if axis.option}
        for spec in self.op.inputs:
            sizes = self._measure(spec) | sizes
        return {"N": sizes["N+1"] - 1 if "N+1" in sizes else sizes["B"]} | sizes

    def _measure(self, spec: _core.Input) -> dict[str, int]:
        x, axes, name = self.inputs.get(spec.name), spec.axes, f"{self.op.name}: {spec.name}"
        expected = f"it must have the axes [{', '.join(axes)}]."
        if x is None:
            if spec.required:
                raise InputError(f"{name} is missing.", expected, "pass it.")
            return {}
        may_have_channels = spec.channel_axis or spec.name == "beta"  # the kernels take more than the oracle
        if x.dim() != len(axes) and not (may_have_channels and x.dim() == len(axes) + 1):
            raise InputError(f"{name} has shape {list(x.shape)}.", expected, "reshape it.")
        self._check_device(spec.name, x)
        return dict(zip(axes, x.shape, strict=False))

    def _check_device(self, name: str, x: Tensor) -> None:
        if x.device != self.first.device:
            raise InputError(
                f"{self.op.name}: {name} is on {x.device}.",
                f"the first input is on {self.first.device}.",
                "move it there.",
            )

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
        def empty(output: _core.Output) -> Tensor:
            if self.in_place and output.resumes:
                return self.inputs[output.resumes]
            shape = [self.sizes[axis] for axis in output.axes]
            return self._empty(shape, self._type_of(output), bool(output.resumes), device)

        return {output.name: empty(output) for output in self.output_specs()}

    def empty_gradients(self, device: str | None = None) -> Tensors:
        states = {output.resumes for output in self.op.outputs}
        floating = {name: x for name, x in self.inputs.items() if x.is_floating_point()}
        return {f"d{n}": self._empty(x.shape, x.dtype, n in states, device) for n, x in floating.items()}

    def _empty(self, shape: Sequence[int], dtype: torch.dtype, is_state: bool, device: str | None) -> Tensor:
        if not (is_state and self.v_first):
            return self.first.new_empty(shape, dtype=dtype, device=device)
        _, heads, keys, values = shape
        strides = heads * values * keys, values * keys, 1, keys
        return self.first.new_empty_strided(shape, strides, dtype=dtype, device=device)

    def without_tensors(self) -> Callable[[Tensors], "Call"]:
        """Makes the same call again from its inputs."""
        op, rest = self.op, (self._options, self.v_first, self.in_place, self.settings)
        return lambda inputs: Call(op, inputs, *rest)

    def scratch(self, size: int) -> Tensor:
        return self.first.new_empty([size], dtype=torch.uint8)


class CallInto(Call):
    """A call whose outputs are the caller's own. An output may be an input too, so none is copied."""

    def __init__(
        self,
        op: _core.Operator,
        inputs: Tensors,
        outputs: Tensors,
        options: Mapping[str, object],
        settings: Hashable,
    ) -> None:
        super().__init__(op, inputs, options, settings=(settings, *_layouts(outputs)))
        self.outputs = outputs

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        for name, x in (self.inputs | self.outputs).items():
            self._check_device(name, x)
        return {"K": self.first.shape[-1]}

    def empty_outputs(self, device: str | None = None) -> Tensors:
        _ = self.sizes  # checks the devices
        return self.outputs


class Refused(ValueError):
    """No kernel takes these arguments. The message is the kernel's own."""


class _Unserved(Refused, Unsupported):
    """The call is legal, but not for these kernels or this GPU. `check` skips it."""


class _Answer(NamedTuple):
    status: int
    message: str
    forward_bytes: int
    backward_bytes: int
    saved_bytes: int


class Pause(NamedTuple):
    """Stops a recurrence once it has written its `summaries`, if there are any, for the ranks' `exchange`.

    That may fill the initial state, or the final one's cotangent.
    """

    summaries: Tensor
    exchange: Callable[[], None]


class _Kernel:
    """One variant, planned for all calls that are laid out like this one. It keeps none of their tensors."""

    def __init__(self, library: _core.Library, call: Call, variant: str, copies: bool, keeps: bool) -> None:
        self.library, self.variant, self.copies, self.keeps = library, variant, copies, keeps
        outputs, inputs = call.empty_outputs("meta"), self.inputs_of(call)
        self._gpu = call.first.get_device()  # -1 for the CPU
        resumed = {output.name: output.resumes for output in call.op.outputs if call.in_place}
        self._outputs = [(n, resumed.get(n), x.shape, x.stride(), x.dtype) for n, x in outputs.items()]
        self._forward = whole = self.step(call, inputs, outputs)
        if keeps:
            name, first = next(iter(outputs.items()))
            whole = self.step(call, inputs | {f"d{name}": first}, outputs | call.empty_gradients("meta"))
        self.plan = self.answer(whole)

    def inputs_of(self, call: Call) -> Tensors:
        if not self.copies:
            return call.inputs
        return {name: x.clone(memory_format=torch.contiguous_format) for name, x in call.inputs.items()}

    def step(self, call: Call, read: Tensors, written: Tensors) -> _core.Step:
        options = call.options
        if "scale" not in options and any(option.name == "scale" for option in call.op.options):
            options = options | {"scale": repr(1 / call.sizes["K"] ** 0.5)}
        tensors = _describe(read, False) + _describe(written, True)
        return _core.Step(
            self.library, call.op.name, self.variant, tensors, options, self.keeps, max(self._gpu, 0)
        )

    def answer(self, step: _core.Step) -> _Answer:
        with torch.cuda.device(self._gpu):
            return _Answer(*step.plan())

    def run(
        self,
        step: _core.Step,
        backward: bool,
        tensors: list[Tensor],
        workspace: Tensor | None,
        saved: Tensor | None,
    ) -> None:
        """torch.cuda.device and current_stream would take as long as all the rest of a decode step."""
        stream = torch._C._cuda_getCurrentRawStream(self._gpu) if self._gpu >= 0 else 0
        previous = torch.cuda._exchange_device(self._gpu)
        try:
            step.run(backward, [x.data_ptr() for x in tensors], stream, _block(workspace), _block(saved))
        finally:
            torch.cuda._maybe_exchange_device(previous)

    def run_to(
        self,
        pause: Pause,
        call: Call,
        backward: bool,
        read: Tensors,
        written: Tensors,
        *memory: Tensor | None,
    ) -> None:
        """`memory` is the workspace and the saved buffer, with which the rest of the step must go on."""
        if len(pause.summaries):
            written = written | {"summaries": pause.summaries}
            self.run(self.step(call, read, written), backward, [*read.values(), *written.values()], *memory)
        pause.exchange()

    def launch(self, tensors: list[Tensor], saved: Tensor | None) -> None:
        """The forward, on the inputs and then the outputs. Only their addresses are read."""
        self.run(self._forward, False, tensors, _buffer(tensors[0], self.plan.forward_bytes), saved)

    def forward(self, call: Call, pause: Pause | None = None) -> tuple[Tensors, Tensor | None]:
        outputs = call.outputs or {
            name: call.inputs[resumed]
            if resumed
            else call.first.new_empty_strided(shape, strides, dtype=dtype)
            for name, resumed, shape, strides, dtype in self._outputs
        }
        inputs, saved = self.inputs_of(call), _buffer(call.first, self.plan.saved_bytes)
        workspace = _buffer(call.first, self.plan.forward_bytes)
        if pause:
            self.run_to(pause, call, False, inputs, outputs, workspace, saved)
        self.run(self._forward, False, [*inputs.values(), *outputs.values()], workspace, saved)
        if (launches := _launches.get()) is not None:
            launches.append((self, call.inputs, outputs))
        return outputs, saved if self.keeps else None


Launch = tuple[_Kernel, Tensors, Tensors]  # with its inputs and outputs
_launches: ContextVar[list[Launch] | None] = ContextVar("launches", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Lists the forwards that this thread launches."""
    launches: list[Launch] = []
    token = _launches.set(launches)
    try:
        yield launches
    finally:
        _launches.reset(token)


class _Planned(Exception):
    pass


_planning = ContextVar("planning", default=False)


class planning:
    """Ends its block where the first kernel would be launched. A refusal, also of the backward, is raised.

    As a generator it would tie the exception into a cycle, which keeps every caller's tensors alive.
    """

    def __enter__(self) -> None:
        self._token = _planning.set(True)

    def __exit__(self, kind: object, *error: object) -> bool:
        _planning.reset(self._token)
        return kind is _Planned


def is_planning() -> bool:
    return _planning.get()


def stop_if_planning() -> None:
    if _planning.get():
        raise _Planned


def _buffer(like: Tensor, size: int) -> Tensor | None:
    return like.new_empty([size + _ALIGNED], dtype=torch.uint8) if size else None


def _block(buffer: Tensor | None) -> tuple[int, int]:
    """The aligned part of a buffer that has _ALIGNED bytes to spare."""
    if buffer is None or buffer.numel() == 0:
        return 0, 0
    return buffer.data_ptr() + -buffer.data_ptr() % _ALIGNED, buffer.numel() - _ALIGNED


_choices: dict[Hashable, _Kernel] = {}
MOST_PLANS = 4096  # packed training has a new length at every step


def _choose(library: _core.Library, call: Call, variant: str, keep: bool) -> _Kernel:
    """The named variant if it serves the call, else the first that does. Refused inputs are copied."""
    status, refusal = _UNSUPPORTED, f"this build has no kernel for {call.op.name}"
    for name in sorted(library.variants(call.op.name), key=lambda name: name != variant):
        for copies in (False,) if call.outputs else (False, True):
            kernel = _Kernel(library, call, name, copies, keep)
            if kernel.plan.status == _OK:
                return kernel
            status, refusal = kernel.plan.status, kernel.plan.message
    raise (_Unserved if status == _UNSUPPORTED else Refused)(refusal)


def _select(library: _core.Library, call: Call, variant: str, keep: bool) -> _Kernel:
    """The key has all that the checks and a plan can see."""
    key = library, call.op, variant, keep, call.v_first, call.in_place, call.settings, *_layouts(call.inputs)
    if (kernel := _choices.get(key)) is None:
        if len(_choices) >= MOST_PLANS:
            _choices.clear()
        kernel = _choices[key] = _choose(library, call, variant, keep)
    return kernel


def can_pause(library: _core.Library, call: Call, variant: str, keep: bool) -> bool:
    """Whether a kernel serves the call from its own tensors, and so sees what an exchange writes there."""
    try:
        return not _select(library, call, variant, keep).copies
    except Refused:
        return False


def forward(
    library: _core.Library, call: Call, variant: str, keep: bool, pause: Pause | None = None
) -> tuple[Tensors, Tensor | None]:
    """The outputs and, with `keep`, whatever the backward needs besides them."""
    try:
        kernel = _select(library, call, variant, keep)
    except Refused:
        if not keep or _planning.get():
            raise
        kernel = _select(
            library, call, variant, False
        )  # the refusal can wait for a backward that may never come
    stop_if_planning()
    return kernel.forward(call, pause)


def backward(
    library: _core.Library,
    call: Call,
    variant: str,
    outputs: Tensors | None,
    saved: Tensor | None,
    cotangents: Tensors,
    pause: Pause | None = None,
) -> Tensors:
    """Repeats the forward if `outputs` is None, or if it kept nothing and the kernel needs it to.

    A cotangent is read where it lies, unless the kernel refuses that or would have to gather each element.
    """
    kernel = _select(library, call, variant, True)
    if outputs is None or (kernel.plan.saved_bytes and not _block(saved)[1]):
        outputs, saved = kernel.forward(call)
    states = {f"{d}{output.name}" for output in call.op.outputs if output.resumes for d in ("", "d")}
    inputs, gradients, given = kernel.inputs_of(call), call.empty_gradients(), outputs | cotangents
    uncopied = {name for name, x in given.items() if x.stride(-1) == 1} | states
    for kept in (uncopied, states if pause else ()):  # the exchange fills a state's cotangent later
        read = inputs | {name: x if name in kept else x.contiguous() for name, x in given.items()}
        step = kernel.step(call, read, gradients)
        if (plan := kernel.answer(step)).status == _OK:
            workspace = _buffer(call.first, plan.backward_bytes)
            if pause:
                kernel.run_to(pause, call, True, read, gradients, workspace, saved)
            kernel.run(step, True, [*read.values(), *gradients.values()], workspace, saved)
            return gradients
    raise Refused(plan.message)
