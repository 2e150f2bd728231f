"""Tries a reference on a few small calls, to find mistakes in its description and the laws that it keeps."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ._description import Described, Input, Output
from ._errors import InputError
from ._modes import Counting, Float64
from ._reference import Options, Reference, Tensors

_TOKENS, _CUT = 7, 3


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=1e-8, atol=1e-10)


def _draw(spec: Input, sizes: dict[str, int], generator: torch.Generator) -> Tensor:
    shape = [sizes[axis] for axis in spec.axes]
    if spec.below:
        return torch.randint(sizes.get(spec.below) or int(spec.below), shape, generator=generator)
    x = torch.randn(shape, generator=generator, dtype=torch.float64)
    if spec.role == "unit":
        return torch.nn.functional.normalize(x, dim=-1)
    return {"log_decay": -x.abs() / 4, "step": x.sigmoid(), "positive": x.exp()}.get(spec.role, x)


def _part(spec: Described, x: Tensor, axis: str, begin: int, end: int) -> Tensor:
    at = {"B": 0 if spec.batched else None, "H": spec.head_axis, "T": spec.axis("T")}[axis]
    return x if at is None else x.narrow(at, begin, end - begin)


class _Probe:
    def __init__(self, reference: Reference, options: Options) -> None:
        self._reference, self._description, self._options = reference, reference.description, options
        self._tensors = self.draw(_TOKENS)
        self._outputs = self._run(self._tensors)

    def draw(self, tokens: int) -> Tensors:
        """Sizes that differ, so that axes in the wrong order show."""
        sizes = {"B": 2, "N": 2, "T": tokens, "H": 4, self._description.wide_heads: 4}
        for size, odd in zip(
            self._description.sizes, itertools.chain([3, 5], itertools.count(9, 2)), strict=False
        ):
            sizes[size.name] = size.choices[0] if size.choices else min(odd, size.largest)
        generator = torch.Generator().manual_seed(0)
        return {i.name: _draw(i, sizes, generator) for i in self._description.inputs}

    def _run(self, tensors: Tensors, changed: Options | None = None) -> Tensors:
        with Float64(), torch.no_grad():
            return self._reference.outputs(tensors, self._options | (changed or {}))

    def _inputs_along(self, axis: str, begin: int, end: int) -> Tensors:
        return {i.name: _part(i, self._tensors[i.name], axis, begin, end) for i in self._description.inputs}

    def _agrees(self, output: Output, results: Tensors, axis: str, begin: int, end: int) -> bool:
        name = output.name
        return name not in results or _same(
            results[name], _part(output, self._outputs[name], axis, begin, end)
        )

    def _refuse(self, cause: str, fix: str) -> InputError:
        return InputError(
            f"the reference for {self._description.name} does not fit its description.", cause, fix
        )

    def check(self) -> None:
        again = self._run(self._tensors)
        for name, x in self._outputs.items():
            if not x.isfinite().all():
                fix = "give each input that has a domain its role: log_decay, step, unit or positive."
                raise self._refuse(f"its {name} is not finite on ordinary inputs.", fix)
            if not _same(x, again[name]):
                raise self._refuse(
                    f"its {name} differs between equal calls.", "turn dropout and the like off."
                )
        apart = {"B": any("B" in i.axes for i in self._description.inputs)}
        apart["H"] = all(tensor.head_axis is not None for tensor in self._description.tensors)
        for axis in filter(apart.get, apart):
            alone = self._run(self._inputs_along(axis, 1, 2))
            for output in self._description.outputs:
                if (output.batched or axis == "H") and not self._agrees(output, alone, axis, 1, 2):
                    raise self._refuse(
                        f"its {output.name} changes when one entry of {axis} is computed alone.",
                        f"check the order of the axes. If it mixes or numbers those entries, {axis} is a "
                        "plain size: rename it, or pass what depends on the number as a tensor.",
                    )
        self._results = self._all_results()
        if self._description.backward and not any(
            x.any() for name, x in self._results.items() if name not in self._outputs
        ):
            raise self._refuse(
                "autograd finds no gradient.", "take out no_grad and detach, or pass backward=False."
            )

    def _all_results(self) -> Tensors:
        cotangents = {f"d{name}": x.cos() for name, x in self._outputs.items() if self._description.backward}
        return self._reference.results(self._tensors | cotangents, self._options, None, Float64())

    def allows_shortcuts(self) -> bool:
        """They would miss a cast in TorchScript, or in a hand-written backward."""
        self._reference.takes_shortcuts = True
        results = self._all_results()
        return self._reference.takes_shortcuts and all(
            x.dtype == results[name].dtype and torch.allclose(x, results[name], rtol=1e-11, atol=1e-13)
            for name, x in self._results.items()
        )

    def is_causal(self, output: Output) -> bool:
        return self._agrees(output, self._run(self._inputs_along("T", 0, _CUT)), "T", 0, _CUT)

    def resumes(self, pairs: dict[str, str]) -> bool:
        """Whether a call can go on from these outputs, as those inputs."""
        first = self._run(self._inputs_along("T", 0, _CUT))
        if not pairs.keys() <= first.keys():
            return True  # these options do not ask for them
        rest = self._run(self._inputs_along("T", _CUT, _TOKENS) | {i: first[o] for o, i in pairs.items()})
        carried = [o for o in self._description.outputs if o.causal or o.name in pairs]
        return all(self._agrees(output, rest, "T", _CUT, _TOKENS) for output in carried)

    def is_neutral(self, spec: Input, value: float) -> bool:
        absent = self._run({name: x for name, x in self._tensors.items() if name != spec.name})
        filled = self._run(self._tensors | {spec.name: torch.full_like(self._tensors[spec.name], value)})
        return all(_same(x, filled[name]) for name, x in absent.items())

    def is_linear(self, output: Output, names: list[str]) -> bool:
        """In these inputs, taken together."""
        part = {name: 3 * self._tensors[name].cos() for name in names}
        rest = {name: self._tensors[name] - x for name, x in part.items()}
        a, b = (self._run(self._tensors | changed).get(output.name) for changed in (part, rest))
        return a is None or b is None or _same(a + b, self._outputs[output.name])

    def has_usual_scale(self, option: str) -> bool:
        size = self._description.sizes_of(self._tensors).get("K", 0)
        if option != "scale" or size < 2:
            return False
        none, usual = (self._run(self._tensors, {option: value}) for value in (None, size**-0.5))
        return all(_same(x, usual[name]) for name, x in none.items())

    def count(self, tokens: int) -> Counting:
        tensors, mode = self.draw(tokens), Counting()
        with mode, torch.no_grad():
            self._reference.outputs(tensors, self._options)
        return mode


def _option_choices(reference: Reference) -> Iterator[Options]:
    """The defaults, and each option changed alone."""
    options = reference.description.options
    defaults = {option.name: option.value(option.default) for option in options}
    yield defaults
    yield from (defaults | {option.name: option.value(text)} for option in options for text in option.samples)


def complete(reference: Reference) -> None:
    """Raises InputError if the description is wrong, and otherwise adds to it what was found."""
    description = reference.description
    probes = [_Probe(reference, options) for options in _option_choices(reference)]
    for probe in probes:
        probe.check()
    reference.takes_shortcuts = all(probe.allows_shortcuts() for probe in probes)
    for spec in (i for i in description.inputs if i.optional and not i.below):
        neutral = (x for x in (0.0, 1.0) if all(p.is_neutral(spec, x) for p in probes))
        spec.neutral = next(neutral, None)
    carried = [i.name for i in description.inputs if i.role == "state"]
    free = [[i.name, *carried] for role in ("value", "key") for i in description.inputs if i.role == role]
    for output in description.outputs:
        output.linear_in = next((xs for xs in free if all(p.is_linear(output, xs) for p in probes)), [])
    for option in description.options:
        option.usual_scale = not option.default and all(p.has_usual_scale(option.name) for p in probes)
    if not any("T" in spec.axes for spec in description.inputs):
        return
    short, middle, long = map(probes[0].count, (4, 8, 12))
    description.quadratic = long.elements - middle.elements > middle.elements - short.elements
    description.loops = long.operations - middle.operations >= 4
    for output in description.outputs:
        output.causal = output.causal and all(probe.is_causal(output) for probe in probes)

    states = [
        i
        for i in description.inputs
        if i.role == "state" and "N" in i.axes and (i.neutral == 0 or not i.optional)
    ]
    finals = [output for output in description.outputs if "N" in output.axes]
    for chosen in itertools.permutations(finals, len(states)) if states else ():
        pairs = list(zip(chosen, states, strict=True))
        names = {output.name: state.name for output, state in pairs}
        if all(o.axes == i.axes for o, i in pairs) and all(probe.resumes(names) for probe in probes):
            for output, state in pairs:
                output.resumes = state.name
            return
