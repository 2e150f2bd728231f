"""Python functions as kernels. The C++ side owns the buffers and judges; this only calls."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from . import _core
from ._autotune import Autotuning
from ._binding import Binding
from ._declared import Declared, outputs_of
from ._errors import Excluded, Unimplemented, Unsupported, Unwanted, WrongResult, summarize
from ._frameworks import SHORT_NAMES, Arrays, Framework, Jax, NotDifferentiable, Pullback, guess_framework
from ._results import check_type, in_full_shape, name_gradients, name_outputs


@dataclass(frozen=True)
class Form:
    """One function that serves one operator."""

    op: str
    variant: str
    function: Callable[..., Any]
    declared: Declared
    prepare: Callable[[Arrays], Arrays] = dict  # brings the inputs into the function's domain; never timed
    refusals: tuple[str, ...] = ()  # an error with such a text is the function's way of declining a case


_FRESH_FLAGS = "has_initial_state"  # the one input that engines pass as bool

# Whether a way of calling first gave an output, and for which shape. Which outputs a function gives may
# follow its arguments and flags, but not their sizes.
_Habits = dict[Hashable, tuple[bool, list[int]]]


class Attempt:
    """One call of one form. native/python_kernel.cc drives it: forward, backward, and perhaps timing."""

    def __init__(
        self, form: Form, binding: Binding, framework: Framework, habits: _Habits, request: _core.Request
    ) -> None:
        self.form, self._binding, self._framework, self._habits = form, binding, framework, habits
        self._op, self._views, self._backward = request.op, request.tensors, request.backward
        self._has_tokens = request.has_tokens
        self._serving = not {*request.options, *self._views}.isdisjoint(binding.serving)
        self._resumed_by = {o.resumes: o.name for o in self._op.outputs if o.resumes}
        self._pools = {output: state for state, output in self._resumed_by.items() if request.pooled}
        self._refuse_what_is_declared(request)
        with framework.verifying():
            self._bound = binding.bind(request, framework)
        self.precision = form.declared.precision_for(request.precision)
        self.deterministic = bool(form.declared.deterministic)
        self._outputs = [o.name for o in outputs_of(self._op) if o.name in self._of_kind("output")]
        self.omitted = [name for name in form.declared.omit if name in self._views]
        self._gradients = [name for name in self._of_kind("gradient") if name not in self.omitted]
        self.missing: list[str] = []  # outputs that it did not return, without declaring so
        self._refuse_idle_cotangents()
        self.unused = ""  # the floating results that were not recognised, as a clause
        self._inputs: Arrays = {}
        self._cotangents: Arrays = {}
        self._pull_back: Pullback | None = None

    def _of_kind(self, kind: str) -> list[str]:
        return [name for name, view in self._views.items() if view.kind == kind]

    def _refuse_what_is_declared(self, request: _core.Request) -> None:
        declared, defaults = self.form.declared, request.defaults
        changed = {name for name, text in request.options.items() if text != defaults[name]}
        for name in declared.unsupported:
            if name in self._views or name in changed:
                raise Unwanted(f"{name} is declared unsupported", name)
        main = self._views[next(spec.name for spec in self._op.inputs if spec.type == "dtype")].dtype
        if main not in declared.dtypes:
            raise Excluded(f"{main} is not among its declared dtypes")
        for axis in declared.squeeze:
            if request.sizes.get(axis, 1) != 1:
                raise Excluded(f"its tensors have no axis {axis}")
        if request.backward and declared.backward is False:
            raise Excluded("it has no backward")

    def _refuse_idle_cotangents(self) -> None:
        for name in (*self.omitted, *self.missing):
            if name in self._outputs and f"d{name}" in self._views:
                raise Unwanted(f"the case has a gradient on {name}, which it does not return", name)

    @contextlib.contextmanager
    def _verifying(self) -> Iterator[None]:
        try:
            with self._framework.verifying():
                yield
        except Exception as error:
            if any(text in str(error) for text in self.form.refusals):
                raise Unsupported(str(error)) from None
            if isinstance(error, NotImplementedError):
                raise Unimplemented(summarize(error)) from None
            raise

    def _arguments(self, inputs: Arrays) -> Arrays:
        return self._bound.values | {
            parameter: self._squeezed(name, inputs.get(name))
            for parameter, name in self._bound.tensors.items()
        }

    def _squeezed(self, name: str, array: Any) -> Any:
        if array is None or not self.form.declared.squeeze:
            return array
        spec = self._views.get(name) or next(spec for spec in self._op.inputs if spec.name == name)
        return array[tuple(0 if axis in self.form.declared.squeeze else slice(None) for axis in spec.axes)]

    def _wrap_inputs(self) -> Arrays:
        """With the buffers that the function writes its outputs into. A pool is its own buffer."""
        wrap = self._framework.wrap
        inputs = self.form.prepare({name: wrap(self._views[name]) for name in self._of_kind("input")})
        if _FRESH_FLAGS in inputs:
            inputs[_FRESH_FLAGS] = inputs[_FRESH_FLAGS] != 0
        for name in self._binding.buffer_of.keys() & self._outputs:
            inputs[name] = inputs[self._pools[name]] if name in self._pools else wrap(self._views[name])
        return inputs | self._bound.neutral

    def _call(self, differentiated: Arrays) -> Arrays:
        declared, inputs = self.form.declared, self._inputs | differentiated
        for name in declared.in_place:
            output = self._resumed_by.get(name, "")
            if inputs.get(name) is not None and output not in self._pools:
                inputs[name] = self._framework.copy(inputs[name], self._views.get(output))
            inputs[output] = inputs.get(name)
        returned = self._binding.call(self._arguments(inputs))
        named, self.unused = name_outputs(
            self._op, self._binding.outputs, self._outputs, returned, self._binding.result_names
        )

        # What counts is what the caller finds in its own tensors, but autograd follows what is returned.
        written = {name: inputs[name] for name in self._outputs if inputs.get(name) is not None}
        return written | {
            name: in_full_shape(name, self._views[name], value, declared.squeeze)
            for name, value in named.items()
            if name not in declared.omit and (differentiated or name not in written)
        }

    def compute_outputs(self) -> Arrays:
        if not self._backward or callable(self.form.declared.backward):
            with self._framework.serving() if self._serving else contextlib.nullcontext():
                return self._call({})
        wanted = {name[1:]: self._inputs[name[1:]] for name in self._gradients}
        outputs, self._pull_back = self._framework.differentiate(self._call, wanted)
        return outputs

    def compute_gradients(self) -> Arrays:
        pull_back, self._pull_back = self._pull_back, None
        if pull_back is not None:
            try:
                return {f"d{name}": gradient for name, gradient in pull_back(self._cotangents).items()}
            except NotDifferentiable:
                if self._has_tokens:
                    raise
                return {}  # without tokens, the outputs may rightly be constants
        backward = self.form.declared.backward
        assert callable(backward)
        cotangents = {f"d{name}": self._squeezed(name, x) for name, x in self._cotangents.items()}
        gradients = name_gradients(
            backward(**self._arguments(self._inputs), **cotangents), self._bound.tensors
        )
        return {
            name: in_full_shape(name, self._views[name], gradients[name], self.form.declared.squeeze)
            for name in self._gradients
            if gradients.get(name) is not None
        }

    def _store(self, name: str, array: Any) -> None:
        dtype = str(array.dtype).removeprefix("torch.")
        check_type(name, self._views[name], SHORT_NAMES.get(dtype, dtype))
        self._framework.store(self._views[name], array)

    def _note_output(self, name: str, given: bool) -> None:
        if name in self.omitted:
            return
        if not given and (name == self._outputs[0] or name in self._bound.asked):
            advice = f"if it never does, declare omit=['{name}']"
            raise WrongResult("; ".join(filter(None, [f"it did not return {name}", self.unused, advice])))
        flags = frozenset(item for item in self._bound.values.items() if isinstance(item[1], bool))
        tensors = frozenset(self._bound.tensors.values()).intersection(self._views)
        way = (self._op.name, self.form.variant, tensors, flags, self._backward)
        shape = self._views[self._outputs[0]].shape
        was_given, earlier = self._habits.setdefault((way, name), (given, shape))
        if given != was_given:
            with_it, without = (shape, earlier) if given else (earlier, shape)
            raise WrongResult(
                f"it returned {name} for an output of shape {with_it}, but not for one of shape {without}; "
                f"return it always, or declare omit=['{name}']"
            )
        if not given:
            self.missing.append(name)

    def forward(self) -> str:
        """Returns a remark to show if the case fails; so does `backward`."""
        with self._verifying():
            wrap = self._framework.wrap
            self._inputs = self._wrap_inputs()
            self._cotangents = {name[1:]: wrap(self._views[name]) for name in self._of_kind("cotangent")}
            # A pool that is not returned was updated in place, which for NumPy may have been in a copy.
            outputs = {
                name: self._inputs[pool] for name, pool in self._pools.items()
            } | self.compute_outputs()
            for name in self._outputs:
                self._note_output(name, name in outputs)
                if name in outputs:
                    self._store(name, outputs[name])
        self._refuse_idle_cotangents()
        spilled = ", ".join(self._bound.into_kwargs)
        return (
            spilled
            and f"{spilled} went into **kwargs. What the kernel ignores there, declare as unsupported=[...]."
        )

    def backward(self) -> str:
        """A gradient that is None counts as zero, which the oracle accepts only where it is zero."""
        with self._verifying():
            gradients = self.compute_gradients()
            missing = [name for name in self._gradients if gradients.get(name) is None]
            for name in self._gradients:
                view = self._views[name]
                given = (
                    self._framework.full(view.shape, view.dtype, 0) if name in missing else gradients[name]
                )
                self._store(name, given)
        return (
            f"It gave no {', '.join(missing)}. If that is meant, declare omit={missing}." if missing else ""
        )

    def whole(self) -> Arrays:
        outputs = self.compute_outputs()
        results = outputs | self.compute_gradients() if self._backward else outputs
        self._framework.wait(results)
        return results

    def repeat(self) -> None:
        self.whole()

    def extra_bytes(self) -> int:
        return self._framework.peak_bytes(self.whole)


def _open_framework(name: str, device: str | None, index: int | None) -> Framework:
    if name == "torch":
        from ._torch import Torch  # imports torch

        return Torch(device, index)
    return Jax() if name == "jax" else Framework()


def _framework_of(form: Form) -> str:
    return form.declared.framework or guess_framework(form.function)


def as_its_engine_calls(form: Form) -> list[Form]:
    """A variant for each way in which its preset's engine calls such a function, or else the form itself."""
    if form.variant or not form.declared.preset or _framework_of(form) != "torch":
        return [form]
    from ._engines import REFUSALS, engine_calls  # imports torch

    return [
        replace(form, variant=variant, function=function, declared=declared, refusals=REFUSALS)
        for variant, function, declared in engine_calls(form.op, form.function, form.declared)
    ] or [form]


class Adapter:
    """The forms of one implementation, in one framework."""

    processes = 1  # that each call needs

    def __init__(
        self, name: str, forms: Sequence[Form], index: int | None = None, versions: str = ""
    ) -> None:
        self._forms: dict[tuple[str, str], tuple[Form, Binding]] = {}
        for form in (called for given in forms for called in as_its_engine_calls(given)):
            op = _core.find_operator(form.op)
            form.declared.check_names(op)
            self._forms[op.name, form.variant] = form, Binding(op, form.function, name, form.declared)
        declared = forms[0].declared
        framework = _open_framework(_framework_of(forms[0]), declared.device, index)

        self._habits: _Habits = {}
        self.name, self.framework = name, framework
        self.variants = [
            (*key, form.declared.all_limits(), binding.serving)
            for key, (form, binding) in self._forms.items()
        ]
        self.versions = ", ".join(filter(None, [versions, framework.version]))
        compiles = declared.compiles_per_shape
        self.compiles_per_shape = framework.compiles_per_shape if compiles is None else compiles

    def autotuning(self) -> Autotuning:
        return Autotuning()

    def require_parameters(self, op: str, tensors: list[str]) -> None:
        for (served, _), (_, binding) in self._forms.items():
            if served == op:
                binding.require_parameters(tensors)

    def plan(self, request: _core.Request) -> Attempt:
        return Attempt(*self._forms[request.op.name, request.variant], self.framework, self._habits, request)
