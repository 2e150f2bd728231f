"""Calls a user's reference as an operator, and gives it packing, grouped heads and gradients."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ._description import Described, Description, Output
from ._errors import InputError, summarize
from ._modes import Float64, Noisy
from ._results import positional_members
from ._shortcuts import Shortcuts, dispatching

Tensors = dict[str, Tensor]
Options = dict[str, Any]


class Reference:
    def __init__(self, function: Callable[..., Any], description: Description) -> None:
        self._function, self.description = function, description
        self.takes_shortcuts = False  # until they are known to change nothing

    def produced(self, options: Options) -> list[Output]:
        return [output for output in self.description.outputs if not output.when or options[output.when]]

    def _error(self, tensors: Tensors, options: Options, cause: str, fix: str) -> InputError:
        shapes = [f"{name}{list(x.shape)}" for name, x in tensors.items()]
        call = ", ".join([*shapes, *(f"{name}={value!r}" for name, value in options.items())])
        return InputError(f"the reference for {self.description.name} fails on {call}.", cause, fix)

    def _call(self, tensors: Tensors, options: Options) -> Tensors:
        """One plain batch, with as many H as wide heads."""
        passed = {option.parameter: options[option.name] for option in self.description.options}
        try:  # it may write to its arguments
            returned = self._function(**{name: x.clone() for name, x in tensors.items()}, **passed)
        except Exception as error:
            fix = (
                "check the order of each tensor's axes. It runs on the CPU, and must take any B, T and H. "
                "If it takes only some values of a size, list them, as in K=[64, 128]."
            )
            raise self._error(tensors, options, summarize(error), fix) from error
        names = [output.name for output in self.description.outputs]
        if not isinstance(returned, Mapping):
            members = positional_members(returned).values()
            returned = dict(zip(itertools.chain(names, itertools.count(len(names))), members, strict=False))
        if any(member is not None for name, member in returned.items() if name not in names):
            cause = f"it returns {len(returned)} results, and `returns` describes {', '.join(names)}."
            fix = (
                'describe each in order, as in returns={"o": "B T H V", "final_state": "B H K V"}. '
                "Those of a dictionary need its keys for names."
            )
            raise self._error(tensors, options, cause, fix)
        sizes = self.description.sizes_of(tensors)
        for output in self.produced(options):
            value, shape = returned.get(output.name), [sizes[axis] for axis in output.axes]
            if not isinstance(value, Tensor) or not value.is_floating_point():
                cause = f"it returns no floating tensor for {output.name}."
                fix = (
                    f'if a flag asks for it, describe that, and add ": if FLAG" to the axes of {output.name}.'
                )
                raise self._error(tensors, options, cause, fix)
            if list(value.shape) != shape:
                cause = (
                    f"{output.name} has shape {list(value.shape)}, but {' '.join(output.axes)} is {shape}."
                )
                raise self._error(tensors, options, cause, "correct the axes in `returns`, or the inputs'.")
        return {output.name: returned[output.name] for output in self.produced(options)}

    def _batch(self, tensors: Tensors, options: Options) -> Tensors:
        """Sequences of one length. Without tokens, a state stays as it was."""
        sizes, inputs = self.description.sizes_of(tensors), self.description.inputs
        if sizes.get("T") == 0:
            return {
                output.name: tensors.get(output.resumes, torch.zeros([sizes[axis] for axis in output.axes]))
                for output in self.produced(options)
            }
        group = sizes.get(self.description.wide_heads, 1) // sizes.get("H", 1)
        if group == 1:
            return self._call(tensors, options)
        narrow = [spec for spec in inputs if "H" in spec.axes and spec.name in tensors]
        repeated = {spec.name: tensors[spec.name].repeat_interleave(group, spec.axis("H")) for spec in narrow}
        outputs = self._call(tensors | repeated, options)
        for output in self.produced(options):
            if (axis := output.axis("H")) is not None:
                outputs[output.name] = torch.unflatten(outputs[output.name], axis, (-1, group)).select(
                    axis + 1, 0
                )
        return outputs

    def outputs(self, tensors: Tensors, options: Options, offsets: list[int] | None = None) -> Tensors:
        """Call it under one of the modes of _modes.py.

        Offsets pack each batch entry alike. The states then go by entry, and within it by sequence.
        """
        if offsets is None:
            return self._batch(tensors, options)
        lengths = [end - begin for begin, end in itertools.pairwise(offsets)]
        padding = self.description.sizes_of(tensors)["T"] - offsets[-1]

        def by_sequence(spec: Described) -> tuple[Tensor, ...]:
            x = tensors[spec.name]
            if "T" in spec.axes:
                return x.split_with_sizes([*lengths, padding], 1)
            return (
                torch.unflatten(x, 0, (-1, len(lengths))).unbind(1) if spec.batched else (x,) * len(lengths)
            )

        split = {spec.name: by_sequence(spec) for spec in self.description.inputs if spec.name in tensors}
        parts = [
            self._batch({name: xs[n] for name, xs in split.items()}, options) for n in range(len(lengths))
        ]
        joined = {}
        for output in self.produced(options):
            xs = [part[output.name] for part in parts]
            if "T" in output.axes:
                joined[output.name] = torch.cat([*xs, torch.zeros(len(xs[0]), padding, *xs[0].shape[2:])], 1)
            else:
                joined[output.name] = torch.stack(xs, 1).flatten(0, 1)
        return joined

    def in_float64(self, arguments: dict[str, Any]) -> Any:
        """The outputs for a user's tensors and options, on the tensors' device. Autograd follows them."""
        given = {i.name: x for i in self.description.inputs if (x := arguments.get(i.name)) is not None}
        if missing := [i.name for i in self.description.inputs if not i.optional and i.name not in given]:
            raise InputError(f"{missing[0]} is missing.", f"{self.description.name} needs it.", "pass it.")
        given = {name: torch.as_tensor(x) for name, x in given.items()}
        tensors = {name: x.cpu().double() if x.is_floating_point() else x.cpu() for name, x in given.items()}
        options = {o.name: arguments.get(o.name, o.value(o.default)) for o in self.description.options}
        offsets = None if (packed := arguments.get("cu_seqlens")) is None else [int(x) for x in packed]
        with Float64():
            outputs = self.outputs(tensors, options, offsets)
        results = [x.to(next(iter(given.values())).device) for x in outputs.values()]
        return results[0] if len(results) == 1 else tuple(results)

    def results(
        self, arguments: Tensors, options: Options, offsets: list[int] | None, mode: Float64
    ) -> Tensors:
        """The outputs and, if the arguments hold a cotangent, the gradients."""
        with mode:
            if self.takes_shortcuts:
                # They refuse a few things, such as a write to x[:, t]. Any other error comes again below.
                with contextlib.suppress(InputError), dispatching(isinstance(mode, Noisy)), Shortcuts():
                    return self._results(arguments, options, offsets)
                self.takes_shortcuts = False
            return self._results(arguments, options, offsets)

    def _results(self, arguments: Tensors, options: Options, offsets: list[int] | None) -> Tensors:
        inputs = {i.name: arguments[i.name] for i in self.description.inputs if i.name in arguments}
        cotangents = {name[1:]: x for name, x in arguments.items() if name not in inputs}
        traced = self.description.backward  # even without a cotangent: that is how Noisy knows the constants
        leaves = {
            name: x.detach().requires_grad_(traced) for name, x in inputs.items() if x.is_floating_point()
        }
        with torch.set_grad_enabled(traced):
            results = self.outputs(inputs | leaves, options, offsets)
        if cotangents:
            gradients = self._gradients(leaves, options, results, cotangents)
            results |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
        return {name: x.detach() for name, x in results.items()}

    def _gradients(
        self, leaves: Tensors, options: Options, outputs: Tensors, cotangents: Tensors
    ) -> list[Tensor]:
        names = [name for name in cotangents if outputs[name].requires_grad]
        if not names:
            return [torch.zeros_like(x) for x in leaves.values()]
        ends, given = [outputs[name] for name in names], [cotangents[name] for name in names]
        try:
            return list(torch.autograd.grad(ends, list(leaves.values()), given, materialize_grads=True))
        except RuntimeError as error:
            fix = "write s = s + x for s += x, and likewise elsewhere; or pass backward=False to define."
            raise self._error(leaves, options, f"autograd says: {summarize(error)}", fix) from error
