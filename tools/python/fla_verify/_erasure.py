"""The errors that a chunked kernel keeps and a loop over tokens erases.

A delta rule erases what its state holds along each new key, and so it also erases the rounding errors of
earlier tokens with that key. A chunked kernel forms all of a chunk's updates from one state, so their errors
add up. The count of tokens whose errors meet at token i is the sum over the 64 tokens j before it of

    beta_j max(2 - beta_j, 1) (k_i . k_j)^2 decay(j, i)^2

It is 64 for one repeated key with beta = 1 and no decay, and little over 1 for random keys of size 64.
A step above 1 erases less again, but the chunk's triangular inverse then has more large entries to round.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ._description import GATES, Description, Input
from ._reference import Tensors
from ._rows import CHUNK, mean_within_a_chunk, row_power

_OTHER_SIGNS = 2  # how many more runs have a state with random signs, since a product with it may cancel


def _largest_count(keys: Tensor, strength: Tensor, gate_sums: Tensor) -> float:
    """Of [..., T, K], [T] and [T]. The nearest key counts twice, since two equal ones erase all."""
    keys, largest = F.normalize(keys, dim=-1), 0.0
    for begin in range(0, len(strength), CHUNK):
        i, j = slice(begin, begin + CHUNK), slice(max(begin - CHUNK, 0), begin + CHUNK)
        decay = (gate_sums[i, None] - gate_sums[j]).clamp(max=0).exp()
        pairs = (keys[..., i, :] @ keys[..., j, :].mT * decay).square() * strength[j]
        earlier = pairs.tril(i.start - j.start - 1).triu(i.start - j.start - CHUNK)
        largest = max(largest, float((earlier.sum(-1) + earlier.amax(-1)).max()))
    return largest


def as_log_decay(spec: Input, x: Tensor) -> Tensor:
    return F.logsigmoid(x) if spec.role == "decay_logit" else x


def _gain(power: Tensor, x: Tensor, axes: list[str]) -> Tensor:
    """Over the power of each token's row of x. A row of one element may be small by chance."""
    gained = (power - row_power(x, axes)).clamp(min=0) if "T" in axes else power
    return mean_within_a_chunk(gained, axes) if gained.shape == x.shape else gained


class Erasure:
    """Of one call. `kept` is the largest such count, less the one token that every limit allows for."""

    def __init__(self, description: Description, arguments: Tensors) -> None:
        self._description, self._arguments = description, arguments
        self._keys = [i for i in description.per_token(arguments, "unit") if i.axes[-1] != "T"]
        has_state = any(output.resumes for output in description.outputs)
        of_state = description.per_token(arguments) if has_state else []
        self._gates = [i for i in of_state if i.role in GATES]
        self._written = [i for i in of_state if i.role in ("key", "value")]
        self.kept = self._count(self._gates) - 1

    def _by_token(self, spec: Input) -> Tensor:
        """As [T, all the rest], and a gate as its log decay."""
        x = as_log_decay(spec, self._arguments[spec.name]).movedim(spec.axes.index("T"), 0)
        return x.reshape(len(x), -1)

    def _count(self, gates: list[Input]) -> float:
        if not self._keys:
            return 1.0
        keys = [self._arguments[i.name].movedim(i.axes.index("T"), -2) for i in self._keys]
        ones = keys[0].new_ones(keys[0].shape[-2])
        steps = map(self._by_token, self._description.per_token(self._arguments, "step"))
        strength = max(((x * (2 - x).clamp(min=1)).mean(1) for x in steps), key=torch.sum, default=ones)
        sums = self._by_token(gates[0]).cumsum(0) if gates else ones[:, None]
        return max(1.0, *(_largest_count(x, strength, sums[:, sums[-1].argmax()]) for x in keys))

    def erased_power(self, exact: Tensors, run: Callable[[list[Tensors]], list[Tensors]]) -> Tensors:
        """A chunk erases by subtracting a rounded copy, so it errs in proportion to what it has erased.

        That is what each token's row gains in a run whose steps are so short that erasing takes a whole
        chunk. A state may have had any of its parts erased, so all of it counts. One large write shrinks
        with its step, so what is read from the state also gains what it would if the writes kept their size.
        """
        if (count := self._count([])) == 1:
            return {}
        slowed, losses = self._slowed(count)
        # A write that has a key of its own has not shrunk.
        writing = [self._with_full_writes(slowed, losses)] if len(self._written) == 1 else []
        runs = run([slowed, *self._with_other_signs(slowed), *writing])
        written = runs.pop() if writing else {}
        readings = {output.name for output in self._description.outputs}
        readings |= {f"d{i.name}" for i in self._description.inputs if i.role == "query"}
        powers = {}
        for name, x in exact.items():
            axes = self._description.result_axes[name]
            power = losses.get(name, 1) * torch.stack([row_power(r[name], axes) for r in runs]).mean(0)
            gained = (1 + self.kept / 2) * _gain(power, x, axes)
            if name in written and name in readings:
                gained = gained + _gain(row_power(written[name], axes), x, axes)
            powers[name] = min(count - 1, 1) * gained
        return powers

    def _slowed(self, count: float) -> tuple[Tensors, dict[str, float]]:
        """That run's arguments, and the factors by which gradients lose power because it writes less."""
        arguments, sizes = dict(self._arguments), self._description.sizes_of(self._arguments)
        steps = [
            i for i in self._description.inputs if i.role == "step" and (i.name in arguments or i.neutral)
        ]
        for step in steps:
            absent = torch.ones([sizes[axis] for axis in step.axes], dtype=torch.float64)
            arguments[step.name] = arguments.get(step.name, absent) / count
        for key in () if steps else self._keys:
            arguments[key.name] = arguments[key.name] / math.sqrt(count)
        losses = {f"d{i.name}": count**2 if steps else count for i in [*self._keys, *self._written]}
        return arguments, losses | {f"d{gate.name}": count for gate in self._gates}

    def _with_full_writes(self, slowed: Tensors, losses: dict[str, float]) -> Tensors:
        """Each token writes as much as with its own step, and with a random sign, as its errors have."""
        name = self._written[0].name
        signs = torch.randn(slowed[name].shape, generator=torch.Generator().manual_seed(0)).sign()
        return slowed | {name: slowed[name] * signs * math.sqrt(losses[f"d{name}"])}

    def _with_other_signs(self, arguments: Tensors) -> list[Tensors]:
        states = {
            i.name: arguments[i.name]
            for i in self._description.inputs
            if i.role == "state" and i.name in arguments
        }
        generator = torch.Generator().manual_seed(0)
        return [
            arguments
            | {name: x * torch.randn(x.shape, generator=generator).sign() for name, x in states.items()}
            for _ in range(_OTHER_SIGNS if states else 0)
        ]
