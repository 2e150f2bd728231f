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
from ._modes import FP32_NOISE, Float64, Noisy, rounded
from ._reference import Options, Reference, Tensors

_WIDENING = 1.5  # a chunked kernel loses more than a token loop when keys align
_BATCH_ELEMENTS = 1 << 24  # of one intermediate that autograd keeps, in all runs that are made together
_REMEMBERED = 4  # the judge's threads take turns, each with a call of its own
_FIRST_SITE = 8  # the modes have the earlier ones


def _row_power(x: Tensor, axes: list[str]) -> Tensor:
    """The mean square over the sizes, whose axes stay."""
    sizes = [i for i, axis in enumerate(axes) if axis not in ("B", "T") and not axis.startswith("H")]
    return x.square().mean(sizes, keepdim=True) if sizes else x.square()


def _widened(exact: Tensors, sigmas: Tensors, noisy: Tensors, noise: _core.Noise) -> Tensors:
    """One noisy run, with its results rounded and those sigmas added."""
    generator = torch.Generator().manual_seed(noise.seed)
    widened = {}
    for name, x in exact.items():
        error = rounded(noise, noisy[name], _FIRST_SITE - 1) - x
        if name in sigmas:
            error += sigmas[name] * torch.randn(x.shape, generator=generator)
        widened[name] = x + _WIDENING * error
    return widened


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
            else:
                exact = self._exact_results(arguments, options, offsets)
                answers = [exact] * len(noises) if noises[0].exact else []
                together = self._runs_together(arguments)
                sigmas = {} if noises[0].exact else self._added_sigmas(arguments, exact, noises[0].roundoff)
                while batch := noises[len(answers) : len(answers) + together]:
                    noisy = self._noisy(arguments, options, offsets, batch)
                    answers += [_widened(exact, sigmas, *run) for run in zip(noisy, batch, strict=True)]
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

    def _runs_together(self, arguments: Tensors) -> int:
        if not self._run_axes:
            return 1
        sizes = self._reference.sizes(arguments)
        per_token = math.prod(sizes.get(size.name, 1) for size in self._description.sizes)
        if self._description.quadratic:
            per_token = sizes["T"] * max(
                (sizes.get(size.name, 1) for size in self._description.sizes), default=1
            )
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

    def _added_sigmas(self, arguments: Tensors, exact: Tensors, roundoff: float) -> Tensors:
        """For each row, what a kernel may lose, and the reference's own order of operations does not."""
        axes = {o.name: o.axes for o in self._description.outputs}
        axes |= {f"d{i.name}": i.axes for i in self._description.inputs}
        gates = {f"d{i.name}" for i in self._description.inputs if i.role == "log_decay"}
        sigmas = {}
        for name, x in exact.items():
            if "T" not in axes[name] or not x.numel():
                continue
            # A row that cancels here need not in a kernel, and a gate's gradient is a running sum.
            tokens, power = axes[name].index("T"), _row_power(x, axes[name])
            if name in gates:
                variance = roundoff**2 * power.mean(tokens, True)
                variance += FP32_NOISE**2 * self._gate_terms(arguments, exact)
            else:
                variance = roundoff**2 * power.median(tokens, True).values / 4
            sigmas[name] = variance.sqrt()
        return sigmas
