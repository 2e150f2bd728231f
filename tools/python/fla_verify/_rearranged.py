"""The errors that a kernel may have and its reference has not, since it takes the terms in another order."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _core
from ._description import GATES, Description
from ._erasure import Erasure, as_log_decay
from ._modes import FP32_NOISE
from ._reference import Tensors
from ._rows import CHUNK, mean_within_a_chunk, row_power

_WIDENING = 1.5  # a chunked kernel rounds more intermediates than a token loop
_LEAST_SLOPE = 1e-30


def _half_the_median_row(power: Tensor, axes: list[str]) -> Tensor:
    """A token's row that cancels in the reference need not in a kernel."""
    return power.median(axes.index("T"), True).values / 4 if "T" in axes else power.new_zeros(())


class Rearranged:
    """Adds those errors to the noisy runs of one call."""

    def __init__(self, description: Description, arguments: Tensors, exact: Tensors) -> None:
        self._description, self._arguments, self._exact = description, arguments, exact
        self._axes, self._gates = description.result_axes, description.per_token(arguments, *GATES)
        self._slopes = {  # of each log decay along its logit
            f"d{gate.name}": (-arguments[gate.name]).sigmoid().clamp(min=_LEAST_SLOPE)
            for gate in description.per_token(arguments, "decay_logit")
        }
        self._gate_gradients = {f"d{gate.name}" for gate in self._gates} & exact.keys()
        self._floors = {name: self._floor(name) for name, x in exact.items() if x.numel()}
        self._gate_terms = self._power_of_gate_terms() if self._gate_gradients else 0.0
        self._largest_factors = self._find_largest_factors() if self._gates else {}
        self.erasure = Erasure(description, arguments)

    def with_summed_gates(self, arguments: Tensors, seed: int) -> Tensors:
        """A chunked kernel takes each decay as a difference of two running sums, which it holds in fp32."""
        generator, changed = torch.Generator().manual_seed(seed), dict(arguments)
        for gate in self._gates:
            g = as_log_decay(gate, arguments[gate.name]).movedim(gate.axes.index("T"), -1)
            total = F.pad(g.cumsum(-1), (CHUNK, 0))
            size = total[..., CHUNK:] - total[..., :-CHUNK]
            error = FP32_NOISE / 2 * size * torch.randn(g.shape, generator=generator)
            shift = F.pad(error, (1, 0)).diff().movedim(-1, gate.axes.index("T"))
            if (slope := self._slopes.get(f"d{gate.name}")) is not None:
                shift = (shift / slope).clamp(-1, 1)  # as far as the slope holds
            changed[gate.name] = arguments[gate.name] + shift
        return changed

    def widened(self, errors: Tensors, variances: list[Tensors], noise: _core.Noise) -> Tensors:
        """The results of a run that has these errors, errors of these variances, and a kernel's besides."""
        generator, kept, results = (
            torch.Generator().manual_seed(noise.seed),
            self.erasure.kept,
            dict(self._exact),
        )
        for name, floor in self._floors.items():
            axes, error = self._axes[name], errors[name]
            power = row_power(error, axes)
            variance = noise.roundoff**2 * floor + _half_the_median_row(power, axes)
            variance = variance + sum(more.get(name, 0) for more in variances)
            variance = variance + (noise.underflow * self._largest_factors.get(name, 0)) ** 2
            if name in self._gate_gradients:
                variance = variance + (FP32_NOISE * self._slopes.get(name, 1)) ** 2 * self._gate_terms
            if kept:  # half of those errors are like the row's own
                variance = variance + kept / 2 * mean_within_a_chunk(power, axes)
                error = error * math.sqrt(1 + kept / 2)
            error = error.addcmul(variance.sqrt(), torch.randn(error.shape, generator=generator))
            results[name] = results[name].add(error, alpha=_WIDENING)
        return results

    def _floor(self, name: str) -> Tensor:
        """A gate's gradient is a running sum, so all its rows share their errors."""
        axes, slope = self._axes[name], self._slopes.get(name, 1)
        power = row_power(self._exact[name] / slope, axes)
        return (
            power.mean(axes.index("T"), True) * slope**2
            if name in self._gate_gradients
            else _half_the_median_row(power, axes)
        )

    def _power_of_gate_terms(self) -> float:
        """A chunked kernel finds a gate's gradient from sums such as q . dq - k . dk."""
        inputs = self._description.per_token(self._arguments)
        terms = [(self._arguments[i.name] * self._exact[f"d{i.name}"], i.axes) for i in inputs]
        return max(float(x.square().sum()) / row_power(x, axes).numel() for x, axes in terms)

    def _find_largest_factors(self) -> dict[str, float]:
        """A kernel rounds an operand after its decay, and multiplies what underflows by another argument."""
        others = {i.name for i in self._description.inputs if i.role in (*GATES, "index")}
        peaks = {
            name: float(x.abs().max())
            for name, x in self._arguments.items()
            if name not in others and x.numel()
        }
        forward = max((peaks.get(i.name, 0.0) for i in self._description.inputs), default=0.0)
        outputs = {output.name for output in self._description.outputs}
        return {
            name: forward if name in outputs else max(peaks.values(), default=0.0) for name in self._exact
        }
