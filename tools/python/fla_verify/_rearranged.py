"""The errors that a kernel may have and its reference has not, because it takes the terms in another order.

docs/define.md lists them. The largest is that of erasure. A delta rule erases what its state holds along each
new key, and so it also erases the rounding errors of earlier tokens with that key. A chunked kernel forms all
of a chunk's updates from one state, so their errors add up. The count of tokens whose errors meet at token i is
the sum over the earlier tokens j of a chunk of

    beta_j (2 - beta_j) (k_i . k_j)^2

It is 63 for one repeated key with beta = 1, and about 1 for random keys of size 64.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ._description import Description
from ._modes import FP32_NOISE
from ._reference import Tensors

_WIDENING = 1.5  # a chunked kernel rounds more intermediates than a token loop
_CHUNK = 64


def _row_power(x: Tensor, axes: list[str]) -> Tensor:
    """The mean square over the sizes, whose axes stay."""
    sizes = [i for i, axis in enumerate(axes) if axis not in ("B", "T", "N") and not axis.startswith("H")]
    return x.square().mean(sizes, keepdim=True) if sizes else x.square()


def _floor_of(power: Tensor, axes: list[str]) -> Tensor:
    """A token's row that cancels in the reference need not in a kernel, so each gets half the median row."""
    return power.median(axes.index("T"), True).values / 4 if "T" in axes else power.new_zeros(())


def _mean_within_a_chunk(power: Tensor, axes: list[str]) -> Tensor:
    """Over the tokens on either side, if it has tokens."""
    if "T" not in axes:
        return power
    rows = power.movedim(axes.index("T"), -1)
    flat = rows.reshape(-1, 1, rows.shape[-1])
    pooled = F.avg_pool1d(flat, 2 * _CHUNK + 1, 1, _CHUNK, count_include_pad=False)
    return torch.movedim(pooled.view(rows.shape), -1, axes.index("T"))


def _alignment(keys: Tensor, strength: Tensor) -> float:
    """Of [..., T, K] and [T], at the token where it is largest."""
    keys, largest = F.normalize(keys, dim=-1), 0.0
    for begin in range(0, len(strength), _CHUNK):
        first, end = max(begin - _CHUNK, 0), begin + _CHUNK
        pairs = (keys[..., begin:end, :] @ keys[..., first:end, :].mT).square() * strength[first:end]
        largest = max(
            largest, float(pairs.tril(begin - first - 1).triu(begin - first - _CHUNK).sum(-1).max())
        )
    return largest


class Rearranged:
    """Adds those errors to the noisy runs of one call."""

    def __init__(self, description: Description, arguments: Tensors, exact: Tensors) -> None:
        self._description, self._arguments, self._exact = description, arguments, exact
        self._axes = {o.name: o.axes for o in description.outputs}
        self._axes |= {f"d{i.name}": i.axes for i in description.inputs}
        given = [i for i in description.inputs if i.name in arguments and arguments[i.name].numel()]
        self._per_token = [i for i in given if "T" in i.axes and not i.below]
        self._keys = [i for i in self._per_token if i.role == "unit" and i.axes[-1] != "T"]
        self._gates = [
            f"d{i.name}" for i in self._per_token if i.role == "log_decay" and f"d{i.name}" in exact
        ]
        self._erased = self._erased_tokens()
        self._floors = {name: self._floor(name) for name, x in exact.items() if x.numel()}
        self._gate_terms = self._power_of_gate_terms() if self._gates else 0.0

    def with_summed_gates(self, arguments: Tensors, seed: int) -> Tensors:
        """A chunked kernel takes each decay as a difference of two running sums, which it holds in fp32."""
        generator, changed = torch.Generator().manual_seed(seed), dict(arguments)
        for gate in (i for i in self._per_token if i.role == "log_decay"):
            g = arguments[gate.name].movedim(gate.axes.index("T"), -1)
            total = F.pad(g.cumsum(-1), (_CHUNK, 0))
            size = total[..., _CHUNK:] - total[..., :-_CHUNK]
            error = FP32_NOISE / 2 * size * torch.randn(g.shape, generator=generator)
            changed[gate.name] = (g + F.pad(error, (1, 0)).diff()).movedim(-1, gate.axes.index("T"))
        return changed

    def unerased_power(self, run: Callable[[Tensors], Tensors]) -> Tensors:
        """A chunk erases by subtracting a rounded copy, so it errs in proportion to what it has erased.

        This gives each row's power in a run whose steps are so short that erasing takes a whole chunk.
        """
        if not self._erased:
            return {}
        count, arguments = 1 + self._erased, dict(self._arguments)
        steps = [
            i for i in self._description.inputs if i.role == "step" and (i.name in arguments or i.neutral)
        ]
        sizes = self._description.sizes_of(arguments)
        for step in steps:
            absent = torch.ones([sizes[axis] for axis in step.axes], dtype=torch.float64)
            arguments[step.name] = arguments.get(step.name, absent) / count
        for key in () if steps else self._keys:
            arguments[key.name] = arguments[key.name] / math.sqrt(count)
        powers = {name: _row_power(x, self._axes[name]) for name, x in run(arguments).items() if x.numel()}
        for name in powers.keys() & {
            f"d{key.name}" for key in self._keys
        }:  # which have shrunk with the steps
            powers[name] = powers[name] * (count**2 if steps else count)
        for name in powers.keys() & self._exact.keys():
            if powers[name].shape == self._exact[name].shape:  # a row of one element may be small by chance
                powers[name] = _mean_within_a_chunk(powers[name], self._axes[name])
        return {name: min(self._erased, 1) * power for name, power in powers.items()}

    def widened(self, errors: Tensors, unerased: Tensors, roundoff: float, seed: int) -> Tensors:
        """The results of a run that has these errors, and a kernel's besides."""
        generator, results = torch.Generator().manual_seed(seed), {}
        for name, x in self._exact.items():
            if not x.numel():
                results[name] = x
                continue
            axes, error = self._axes[name], errors[name]
            power = _row_power(error, axes)
            variance = roundoff**2 * (self._floors[name] + unerased.get(name, 0)) + _floor_of(power, axes)
            if name in self._gates:
                variance = variance + FP32_NOISE**2 * self._gate_terms
            if self._erased:  # half of those errors are like the row's own
                variance = variance + self._erased / 2 * _mean_within_a_chunk(power, axes)
                error = error * math.sqrt(1 + self._erased / 2)
            results[name] = x + _WIDENING * (
                error + variance.sqrt() * torch.randn(x.shape, generator=generator)
            )
        return results

    def _erased_tokens(self) -> float:
        """The count above, less the one token that every limit allows for."""
        if not self._keys:
            return 0.0
        keys = [self._arguments[i.name].movedim(i.axes.index("T"), -2) for i in self._keys]
        steps = [
            self._arguments[i.name].movedim(i.axes.index("T"), 0) for i in self._per_token if i.role == "step"
        ]
        strengths = [(x * (2 - x)).reshape(len(x), -1).mean(1) for x in steps]
        strength = torch.stack(strengths).amax(0) if strengths else keys[0].new_ones(keys[0].shape[-2])
        return max(0.0, max(_alignment(x, strength) for x in keys) - 1)

    def _floor(self, name: str) -> Tensor:
        """A gate's gradient is a running sum, so all its rows share their errors."""
        axes = self._axes[name]
        power = _row_power(self._exact[name], axes)
        return power.mean(axes.index("T"), True) if name in self._gates else _floor_of(power, axes)

    def _power_of_gate_terms(self) -> float:
        """A chunked kernel finds a gate's gradient from sums such as q . dq - k . dk."""
        terms = [(self._arguments[i.name] * self._exact[f"d{i.name}"], i.axes) for i in self._per_token]
        return max(float(x.square().sum()) / _row_power(x, axes).numel() for x, axes in terms)
