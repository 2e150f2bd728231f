"""The errors that a chunked kernel keeps and a loop over tokens erases.

A delta rule erases what its state holds along each new key, and so it also erases the rounding errors of
earlier tokens with that key. A chunked kernel forms all of a chunk's updates from one state, so their errors
add up. The count of tokens whose errors meet at token i is the sum over the earlier tokens j of a chunk of

    beta_j (2 - beta_j) (k_i . k_j)^2 decay(j, i)^2

It is 63 for one repeated key with beta = 1 and no decay, and at most about 1 for random keys of size 64.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ._description import Description, Input
from ._reference import Tensors
from ._rows import CHUNK, mean_within_a_chunk, row_power

_OTHER_SIGNS = 2  # how many more runs have a state with random signs, since a product with it may cancel


def _largest_count(keys: Tensor, strength: Tensor, gate_sums: Tensor) -> float:
    """Of [..., T, K], [T] and [T]."""
    keys, largest = F.normalize(keys, dim=-1), 0.0
    for begin in range(0, len(strength), CHUNK):
        i, j = slice(begin, begin + CHUNK), slice(max(begin - CHUNK, 0), begin + CHUNK)
        decay = (gate_sums[i, None] - gate_sums[j]).clamp(max=0).exp()
        pairs = (keys[..., i, :] @ keys[..., j, :].mT * decay).square() * strength[j]
        earlier = pairs.tril(i.start - j.start - 1).triu(i.start - j.start - CHUNK)
        largest = max(largest, float(earlier.sum(-1).max()))
    return largest


class Erasure:
    """Of one call. `kept` is that count where it is largest, less the one token that every limit allows for."""

    def __init__(self, description: Description, arguments: Tensors) -> None:
        self._description, self._arguments = description, arguments
        self._keys = [i for i in description.per_token(arguments, "unit") if i.axes[-1] != "T"]
        has_state = any(output.resumes for output in description.outputs)  # for the gates to decay
        self.kept = self._count(description.per_token(arguments, "log_decay") if has_state else []) - 1

    def _by_token(self, spec: Input) -> Tensor:
        """As [T, all the rest]."""
        x = self._arguments[spec.name].movedim(spec.axes.index("T"), 0)
        return x.reshape(len(x), -1)

    def _count(self, gates: list[Input]) -> float:
        if not self._keys:
            return 1.0
        keys = [self._arguments[i.name].movedim(i.axes.index("T"), -2) for i in self._keys]
        ones = keys[0].new_ones(keys[0].shape[-2])
        steps = map(self._by_token, self._description.per_token(self._arguments, "step"))
        strength = max(((x * (2 - x)).mean(1) for x in steps), key=torch.sum, default=ones)
        sums = self._by_token(gates[0]).cumsum(0) if gates else ones[:, None]
        return max(1.0, *(_largest_count(x, strength, sums[:, sums[-1].argmax()]) for x in keys))

    def erased_power(self, exact: Tensors, run: Callable[[list[Tensors]], list[Tensors]]) -> Tensors:
        """A chunk erases by subtracting a rounded copy, so it errs in proportion to what it has erased.

        That is what each row gains in a run whose steps are so short that erasing takes a whole chunk.
        """
        if (count := self._count([])) == 1:
            return {}
        slowed, gains = self._slowed(count)
        runs, powers = run([slowed, *self._with_other_signs(slowed)]), {}
        for name, x in exact.items():
            axes = self._description.result_axes[name]
            power = gains.get(name, 1) * torch.stack([row_power(r[name], axes) for r in runs]).mean(0)
            gained = power - row_power(x, axes)
            if gained.shape == x.shape:  # a row of one element may be small by chance
                gained = mean_within_a_chunk(gained, axes)
            powers[name] = min(count - 1, 1) * gained.clamp(min=0)
        return powers

    def _slowed(self, count: float) -> tuple[Tensors, dict[str, float]]:
        """The arguments of that run, and the factors by which the keys' gradients lose power in it."""
        arguments, sizes = dict(self._arguments), self._description.sizes_of(self._arguments)
        steps = [
            i for i in self._description.inputs if i.role == "step" and (i.name in arguments or i.neutral)
        ]
        for step in steps:
            absent = torch.ones([sizes[axis] for axis in step.axes], dtype=torch.float64)
            arguments[step.name] = arguments.get(step.name, absent) / count
        for key in () if steps else self._keys:
            arguments[key.name] = arguments[key.name] / math.sqrt(count)
        return arguments, {f"d{key.name}": count**2 if steps else count for key in self._keys}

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
