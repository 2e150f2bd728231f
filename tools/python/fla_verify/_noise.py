"""The exact and the noisy runs of a reference, from which the judge takes its limits. See docs/define.md."""

import functools
import hashlib
import itertools
import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _core
from ._description import Description
from ._modes import Float64, Noisy, rounded
from ._rearranged import Rearranged
from ._reference import Options, Reference, Tensors
from ._rows import row_power

Arrays = Mapping[str, Any]

_BATCH_ELEMENTS = 1 << 24  # of one intermediate that autograd keeps, in all runs that are made together
_REMEMBERED_CALLS = 4  # the judge's threads take turns, each with a call of its own
_REMEMBERED_REQUESTS, _REMEMBERED_BYTES = 128, 1 << 29
_FIRST_SITE = 8  # the modes have the earlier ones
_FIRST_SEEDS = [1, 2, 3, 4]  # of the runs after which the judge may pass a result, and never fails one
_NUDGE = 2.0**-24  # fp32's unit roundoff
_WITH_PRODUCTS = 1.5  # rounded products add about as much variance as rounded arguments
_SMOOTH = 2.0**-14  # a nudge that changes a result by more may have met a jump, as in sign or top-k


def _run_axes(description: Description) -> dict[str, int]:
    """The axis of each argument and result along which runs can share a call. It is empty if there is none.

    Heads come first, since a reference may loop over its batch, and the batch may share a weight.
    """
    heads = {t.name: t.head_axis for t in description.tensors if t.head_axis is not None}
    entries = {t.name: 0 for t in description.tensors if t.batched}
    axes = next((axes for axes in (heads, entries) if len(axes) == len(description.tensors)), {})
    return axes | {f"d{name}": axis for name, axis in axes.items()}


def _nudged(arguments: Tensors) -> list[Tensors]:
    """With noise of fp32's size: once keyed, so that equal values get equal errors, and once independent."""
    generator = torch.Generator().manual_seed(0)
    keyed, independent = dict(arguments), dict(arguments)
    for name, x in arguments.items():
        if not x.is_floating_point():
            continue
        stretch = 1 - float(torch.rand((), generator=generator)) / 2
        keyed[name] = (x * stretch).float().double() / stretch
        independent[name] = x + x * torch.empty_like(x).uniform_(-_NUDGE, _NUDGE, generator=generator)
    return [keyed, independent]


class _Call:
    """The runs of one call.

    Most verdicts are clear after the first four. For a costly reference those round only the arguments and
    the results. To first order they follow from two small nudges of the arguments, whatever the precision.
    The nudges need no dispatch mode, and so share the exact run's call.
    """

    def __init__(
        self, reference: Reference, arguments: Tensors, options: Options, offsets: list[int] | None
    ) -> None:
        self._reference, self._description = reference, reference.description
        self._arguments, self._options, self._offsets = arguments, options, offsets
        self._run_axes, self._has_features = _run_axes(self._description), False
        costly = self._description.loops or self._description.quadratic
        runs = [arguments, *(_nudged(arguments) if costly else [])]
        self.exact, *nudged = self._results(runs, Float64())
        changes = [{name: run[name] - x for name, x in self.exact.items()} for run in nudged]
        smooth = all(
            x.norm() <= _SMOOTH * self.exact[name].norm() for run in changes for name, x in run.items()
        )
        self._changes = changes if smooth else []

    @functools.cached_property
    def _rearranged(self) -> Rearranged:
        return Rearranged(self._description, self._arguments, self.exact)

    @functools.cached_property
    def _erased_power(self) -> Tensors:
        return self._rearranged.erasure.erased_power(self.exact, lambda runs: self._results(runs, Float64()))

    def answers(self, noises: Sequence[_core.Noise]) -> list[Arrays]:
        if noises[0].random:
            runs = self._with_noise(noises)
        else:
            runs = [self.exact if noise.exact else self._with_real_rounding(noise) for noise in noises]
        return [{name: x.contiguous().numpy(force=True) for name, x in run.items()} for run in runs]

    def _with_real_rounding(self, noise: _core.Noise) -> Tensors:
        return self._reference.results(self._arguments, self._options, self._offsets, Noisy(noise))

    def _with_noise(self, noises: Sequence[_core.Noise]) -> list[Tensors]:
        if self._changes and [noise.seed for noise in noises] == _FIRST_SEEDS:
            runs, added = self._first_runs(noises), []
        else:
            runs = self._whole_runs(noises)
            erased = {name: noises[0].roundoff ** 2 * x for name, x in self._erased_power.items()}
            added = [erased, self._variance_with_other_queries(noises)]
        answers = []
        for run, noise in zip(runs, noises, strict=True):
            errors = {name: rounded(noise, run[name], _FIRST_SITE - 1) - x for name, x in self.exact.items()}
            answers.append(self._rearranged.widened(errors, added, noise))
        return answers

    def _first_runs(self, noises: Sequence[_core.Noise]) -> list[Tensors]:
        """Each mixes the effects of the two nudges in its own proportion."""
        keyed, independent = self._changes
        runs = []
        for index, noise in enumerate(noises):
            angle, size = math.pi * index / len(noises), _WITH_PRODUCTS * noise.roundoff / _NUDGE
            a, b = size * math.cos(angle), size * math.sin(angle)
            runs.append({name: x + a * keyed[name] + b * independent[name] for name, x in self.exact.items()})
        return runs

    def _whole_runs(self, noises: Sequence[_core.Noise]) -> list[Tensors]:
        """Runs of one kind share calls. Each rounds its arguments in its own way, so its products differ.

        A loop is not worth a second call for a few runs. They all get the last one's independent noise, under
        which nothing cancels exactly.
        """
        few = self._description.loops and len(noises) <= len(_FIRST_SEEDS)
        kinds = [noises] if few else [[n for n in noises if n.keyed == keyed] for keyed in (True, False)]
        answers: dict[int, Tensors] = {}
        for alike in filter(None, kinds):
            mode = Noisy(alike[-1])
            results = self._results([self._perturbed(self._arguments, noise) for noise in alike], mode)
            answers.update(zip((noise.seed for noise in alike), results, strict=True))
            self._has_features = mode.has_features
        return [answers[noise.seed] for noise in noises]

    def _variance_with_other_queries(self, noises: Sequence[_core.Noise]) -> Tensors:
        """A polynomial of q . k may have no slope by chance, and the features that it expands into do.

        So the gradients also get half the variance that they have with some of the queries' channels negated.
        """
        independent = [noise for noise in noises if not noise.keyed]
        gradients = self.exact.keys() - {output.name for output in self._description.outputs}
        if not (self._has_features and independent and gradients):
            return {}
        arguments, generator = dict(self._arguments), torch.Generator().manual_seed(independent[0].seed)
        for query in self._description.per_token(arguments, "query"):
            x = arguments[query.name]
            arguments[query.name] = x * torch.randn(x.shape[-1], generator=generator).sign()
        exact = self._results([arguments], Float64())[0]
        runs = self._results(
            [self._perturbed(arguments, noise) for noise in independent], Noisy(independent[0])
        )
        axes = self._description.result_axes
        return {
            name: torch.stack([row_power(run[name] - exact[name], axes[name]) for run in runs]).mean(0) / 2
            for name in gradients
        }

    def _perturbed(self, arguments: Tensors, noise: _core.Noise) -> Tensors:
        moved = {
            name: rounded(noise, x, site) for site, (name, x) in enumerate(arguments.items(), _FIRST_SITE)
        }
        return self._rearranged.with_summed_gates(moved, noise.seed)

    def _results(self, runs: list[Tensors], mode: Float64) -> list[Tensors]:
        answers: list[Tensors] = []
        axes, together = self._run_axes, self._runs_together()
        while batch := runs[len(answers) : len(answers) + together]:
            joined = {name: torch.cat([run[name] for run in batch], axes.get(name, 0)) for name in batch[0]}
            results = self._reference.results(joined, self._options, self._offsets, mode)
            parts = {name: x.tensor_split(len(batch), axes.get(name, 0)) for name, x in results.items()}
            answers += [{name: xs[index] for name, xs in parts.items()} for index in range(len(batch))]
        return answers

    def _runs_together(self) -> int:
        if not self._run_axes:
            return 1
        sizes = self._description.sizes_of(self._arguments)
        widths = [sizes.get(size.name, 1) for size in self._description.sizes]
        per_token = math.prod(sorted(widths)[-2:])  # a state, or an outer product
        if self._description.quadratic:
            per_token = sizes["T"] * max(widths, default=1)
        rows = sizes.get("B", 1) * sizes.get("T", 1) * sizes.get(self._description.wide_heads, 1)
        return max(1, _BATCH_ELEMENTS // max(1, rows * per_token))


class Runs:
    """Answers the judge's requests. It remembers the latest, since a failure is judged several times."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._lock = threading.Lock()
        self.forget()

    def forget(self) -> None:
        self._calls: dict[bytes, _Call] = {}
        self._answers: dict[Hashable, list[Arrays]] = {}

    def evaluate(
        self, arrays: Arrays, texts: Mapping[str, str], noises: Sequence[_core.Noise]
    ) -> list[Arrays]:
        """The noises of one request differ only in their seeds, and in how they are random."""
        digest = hashlib.sha256(repr(([(n, x.shape) for n, x in arrays.items()], texts)).encode())
        for array in arrays.values():
            digest.update(array.tobytes())
        request = (digest.digest(), *(noise.identity for noise in noises))
        with self._lock:
            if (answers := self._answers.pop(request, None)) is None or noises[0].finds_peak:
                answers = self._call(digest.digest(), arrays, texts).answers(noises)
            kept = [*self._answers.items(), (request, answers)][::-1][:_REMEMBERED_REQUESTS]
            totals = itertools.accumulate(
                sum(x.nbytes for run in runs for x in run.values()) for _, runs in kept
            )
            self._answers = dict(kept[: sum(total <= _REMEMBERED_BYTES for total in totals)][::-1])
        return answers

    def _call(self, digest: bytes, arrays: Arrays, texts: Mapping[str, str]) -> _Call:
        if (call := self._calls.pop(digest, None)) is None:
            options = {o.name: o.value(texts.get(o.name, "")) for o in self._reference.description.options}
            arguments: dict[str, Tensor] = {name: torch.from_numpy(array) for name, array in arrays.items()}
            offsets = arguments.pop("cu_seqlens").long().tolist() if "cu_seqlens" in arguments else None
            indices = [i.name for i in self._reference.description.inputs if i.below and i.name in arguments]
            arguments |= {name: arguments[name].long() for name in indices}
            call = _Call(self._reference, arguments, options, offsets)
        self._calls = dict([*self._calls.items(), (digest, call)][-_REMEMBERED_CALLS:])
        return call
