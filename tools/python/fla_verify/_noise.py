"""The exact and the noisy runs of a reference, from which the judge takes its limits. See docs/define.md."""

import hashlib
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _core
from ._description import Description
from ._erasure import erased_tokens, mean_within_a_chunk
from ._modes import FP32_NOISE, Float64, Noisy, rounded
from ._reference import Options, Reference, Tensors

_WIDENING = 1.5  # a chunked kernel rounds more intermediates than a token loop
_BATCH_ELEMENTS = 1 << 24  # of one intermediate that autograd keeps, in all runs that are made together
_REMEMBERED = 4  # the judge's threads take turns, each with a call of its own
_FIRST_SITE = 8  # the modes have the earlier ones


def _row_power(x: Tensor, axes: list[str]) -> Tensor:
    """The mean square over the sizes, whose axes stay."""
    sizes = [i for i, axis in enumerate(axes) if axis not in ("B", "T", "N") and not axis.startswith("H")]
    return x.square().mean(sizes, keepdim=True) if sizes else x.square()


def _run_axes(description: Description) -> dict[str, int]:
    """The axis of each argument and result along which runs can share a call. It is empty if there is none.

    Heads come first, since a reference may loop over its batch, and the batch may share a weight.
    """
    heads = {t.name: t.head_axis for t in description.tensors if t.head_axis is not None}
    entries = {t.name: 0 for t in description.tensors if t.batched}
    axes = next((axes for axes in (heads, entries) if len(axes) == len(description.tensors)), {})
    return axes | {f"d{name}": axis for name, axis in axes.items()}


class Runs:
    def __init__(self, reference: Reference) -> None:
        self._reference, self._description = reference, reference.description
        self._run_axes = _run_axes(reference.description)
        self._axes = {o.name: o.axes for o in self._description.outputs}
        self._axes |= {f"d{i.name}": i.axes for i in self._description.inputs}
        self._exact: dict[bytes, Tensors] = {}
        self._lock = threading.Lock()

    def evaluate(
        self, arrays: Mapping[str, Any], texts: Mapping[str, str], noises: Sequence[_core.Noise]
    ) -> list[dict[str, Any]]:
        """The noises of one request differ only in their seeds, and in how they are random."""
        options = {
            option.name: option.value(texts.get(option.name, "")) for option in self._description.options
        }
        arguments = {name: torch.from_numpy(array) for name, array in arrays.items()}
        offsets = arguments.pop("cu_seqlens").long().tolist() if "cu_seqlens" in arguments else None
        with self._lock:
            if not noises[0].exact and not noises[0].random:
                answers = [self._noisy(arguments, options, offsets, [noise])[0] for noise in noises]
            elif noises[0].exact:
                answers = [self._exact_results(arguments, options, offsets)] * len(noises)
            else:
                answers = self._widened_runs(arguments, options, offsets, noises)
        return [{name: x.contiguous().numpy(force=True) for name, x in answer.items()} for answer in answers]

    def _exact_results(self, arguments: Tensors, options: Options, offsets: list[int] | None) -> Tensors:
        digest = hashlib.sha256(
            repr(([(n, x.shape) for n, x in arguments.items()], options, offsets)).encode()
        )
        for x in arguments.values():
            digest.update(x.numpy().tobytes())
        if (results := self._exact.pop(digest.digest(), None)) is None:
            with Float64():  # type: ignore[no-untyped-call]
                results = self._reference.results(arguments, options, offsets)
        self._exact = dict([*self._exact.items(), (digest.digest(), results)][-_REMEMBERED:])
        return results

    def _widened_runs(
        self, arguments: Tensors, options: Options, offsets: list[int] | None, noises: Sequence[_core.Noise]
    ) -> list[Tensors]:
        """Noisy runs with their results rounded, and with the errors of other arrangements added."""
        exact = self._exact_results(arguments, options, offsets)
        erased, together = erased_tokens(self._description, arguments), self._runs_together(arguments)
        floors = self._floors(arguments, exact, noises[0].roundoff, erased)
        answers: list[Tensors] = []
        while batch := noises[len(answers) : len(answers) + together]:
            for noisy, noise in zip(self._noisy(arguments, options, offsets, batch), batch, strict=True):
                generator = torch.Generator().manual_seed(noise.seed)
                answers.append({})
                for name, x in exact.items():
                    error, axes = rounded(noise, noisy[name], _FIRST_SITE - 1) - x, self._axes[name]
                    variance = floors.get(name, x.new_zeros(()))
                    if erased and x.numel():  # half of those errors are unlike the row's own
                        variance = variance + erased / 2 * mean_within_a_chunk(_row_power(error, axes), axes)
                        error *= math.sqrt(1 + erased / 2)
                    error += variance.sqrt() * torch.randn(x.shape, generator=generator)
                    answers[-1][name] = x + _WIDENING * error
        return answers

    def _runs_together(self, arguments: Tensors) -> int:
        if not self._run_axes:
            return 1
        sizes = self._reference.sizes(arguments)
        widths = [sizes.get(size.name, 1) for size in self._description.sizes]
        per_token = math.prod(sorted(widths)[-2:])  # a state, or an outer product
        if self._description.quadratic:
            per_token = sizes["T"] * max(widths, default=1)
        rows = sizes.get("B", 1) * sizes.get("T", 1) * sizes.get(self._description.wide_heads, 1)
        return max(1, _BATCH_ELEMENTS // max(1, rows * per_token))

    def _noisy(
        self, arguments: Tensors, options: Options, offsets: list[int] | None, noises: Sequence[_core.Noise]
    ) -> list[Tensors]:
        """Each run rounds its arguments in its own way, so the products' errors differ too."""
        moved = {
            name: torch.cat(
                [rounded(noise, x, site) if noise.random else x for noise in noises],
                self._run_axes.get(name, 0),
            )
            for site, (name, x) in enumerate(arguments.items(), _FIRST_SITE)
        }
        with Noisy(noises[0]):
            results = self._reference.results(moved, options, offsets)
        parts = {n: x.tensor_split(len(noises), self._run_axes.get(n, 0)) for n, x in results.items()}
        return [{name: xs[run] for name, xs in parts.items()} for run in range(len(noises))]

    def _gate_terms(self, arguments: Tensors, exact: Tensors) -> float:
        """A chunked kernel finds a gate's gradient from sums such as q . dq - k . dk. This is their power."""
        given = [i for i in self._description.inputs if "T" in i.axes and i.name in arguments]
        terms = [(arguments[i.name] * exact[f"d{i.name}"], i.axes) for i in given]
        powers = [(x.square().sum(), _row_power(x, axes).numel()) for x, axes in terms]
        return max(float(total) / rows for total, rows in powers)

    def _floors(self, arguments: Tensors, exact: Tensors, roundoff: float, erased: float) -> Tensors:
        """Each row's variance from what a kernel may lose, and the reference does not."""
        gates = {f"d{i.name}" for i in self._description.inputs if i.role == "log_decay"}
        floors = {}
        for name, x in exact.items():
            if "T" not in self._axes[name] or not x.numel():
                continue
            # A row that cancels here need not in a kernel, and a gate's gradient is a running sum.
            tokens, power = self._axes[name].index("T"), _row_power(x, self._axes[name])
            if name in gates:
                floors[name] = roundoff**2 * power.mean(tokens, True)
                floors[name] += FP32_NOISE**2 * self._gate_terms(arguments, exact)
            else:
                floors[name] = roundoff**2 * power.median(tokens, True).values / 4
        # A chunk erases a state by subtracting a rounded copy of it, and likewise a state's cotangent.
        for state in self._description.outputs if erased else ():
            for result, source in (state.name, state.resumes), (f"d{state.resumes}", f"d{state.name}"):
                if result in exact and source in arguments:
                    floors[result] = min(erased, 1) * roundoff**2 * _row_power(arguments[source], state.axes)
        return floors
