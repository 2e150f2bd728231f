"""Token-by-token float64 PyTorch loops: the baseline that the oracle's speed is measured against.

They take equal head counts and no packing, as such references usually do.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def _scan(step: Step, q: Tensor, tokens: list[Tensor], state: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    outputs = []
    memory = state.double()
    for query, *rest in zip(*(x.double().unbind(1) for x in [q, *tokens]), strict=True):
        memory = step(memory, *rest)
        outputs.append(torch.einsum("bhkv,bhk->bhv", memory, scale * query))
    return torch.stack(outputs, 1).to(q.dtype), memory.to(state.dtype)


def _oja_step(state: Tensor, k: Tensor, v: Tensor, gv: Tensor, beta: Tensor) -> Tensor:
    state = state * gv.exp()[..., None, :]
    error = k - torch.einsum("bhkv,bhv->bhk", state, v)
    return state + (beta[..., None] * error)[..., None] * v[..., None, :]


def _delta_step(state: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    state = state * g.exp()[..., None, None]
    error = v - torch.einsum("bhkv,bhk->bhv", state, k)
    return state + k[..., None] * (beta[..., None] * error)[..., None, :]


def gated_oja_rule(
    q: Tensor, k: Tensor, v: Tensor, gv: Tensor, beta: Tensor, initial_state: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    return _scan(_oja_step, q, [k, v, gv, beta], initial_state, scale)


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    return _scan(_delta_step, q, [k, v, g, beta], initial_state, scale)
