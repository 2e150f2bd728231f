"""A recurrence whose tokens are shared out over ranks, behind flash-linear-attention's `cp_context`.

A rank holds one part of the tokens or, in the zigzag layout, two. A part's last sequence maps the state that
it starts from to F S + E. E is its final state from zeros, and F that from the identity with no values. The
ranks exchange E and F, and each finds its own starts from those of the parts before it.
"""

from typing import Any

import torch
from torch import Tensor, distributed

from ._errors import InputError
from ._operators import run_recurrence, token_major


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group = group
        gathered = own.new_empty(distributed.get_world_size(group), *own.shape)
        distributed.all_gather(list(gathered), own, group)
        return gathered

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        total = cotangent.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=ctx.group)
        return total[distributed.get_rank(ctx.group)], None


def run_across_ranks(
    op: str,
    tokens: dict[str, Tensor | None],
    head_first: bool,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    v_first: bool,
    *,
    context: Any,
    **rest: Any,
) -> tuple[Tensor, Tensor | None]:
    """As run_recurrence. The context's offsets stand in for `cu_seqlens`."""
    if initial_state is not None or output_final_state or context.cu_seqlens is None:
        raise InputError(
            f"chunk_{op}: cp_context is given with a state, or has no cu_seqlens.",
            "a sequence that crosses ranks starts from zeros and gives no final state.",
            "make it with build_cp_context, and leave initial_state and output_final_state out.",
        )
    if context.group is None:
        return run_recurrence(op, "chunk", tokens, head_first, scale, None, False, context.cu_seqlens, **rest)
    offsets = (context.cu_seqlens if context.cu_seqlens_cpu is None else context.cu_seqlens_cpu).tolist()
    given: dict[str, Any] = token_major(head_first, **tokens)
    heads, keys, values = given["v"].shape[2], given["k"].shape[3], given["v"].shape[3]
    rank, ranks = distributed.get_rank(context.group), distributed.get_world_size(context.group)

    # For each part: its first and its last sequence, its place among all parts, and how many lead into it.
    parts = [(0, len(offsets) - 2, rank, context.pre_num_ranks)]
    if context.layout == "zigzag":
        front, before = context.front_num_seqs, context.pre_num_ranks_by_part
        parts = [(0, front - 1, rank, before[0]), (front, len(offsets) - 2, 2 * ranks - 1 - rank, before[1])]

    def summary(sequence: int) -> Tensor:
        """E beside F."""
        own: dict[str, Any] = {
            n: x if x is None else x[:, offsets[sequence] : offsets[sequence + 1]] for n, x in given.items()
        }
        identity = torch.eye(keys, device=own["v"].device).expand(1, heads, keys, keys)
        no_values = own | {"v": own["v"].new_zeros(*own["v"].shape[:3], keys)}
        runs = [(own, None), (no_values, identity)]
        states: Any = [
            run_recurrence(op, "chunk", x, False, scale, start, True, None, **rest)[1] for x, start in runs
        ]
        return torch.cat(states, -1)

    gathered: Tensor = _Gather.apply(torch.cat([summary(part[1]) for part in parts]), context.group)  # type: ignore[no-untyped-call]
    chain = torch.cat([gathered[:, 0], gathered[:, 1:].flatten(0, 1).flip(0)]).double()  # tf32 would round it
    starts = gathered.new_zeros(len(offsets) - 1, heads, keys, values)
    for first, _, place, leading in parts:
        state = chain[:0, ..., :values].sum(
            0
        )  # zeros, through which every rank joins the backward's exchange
        for part in chain[place - leading : place]:
            state = part[..., values:] @ state + part[..., :values]
        starts[first] = state
    return run_recurrence(op, "chunk", tokens, head_first, scale, starts, False, context.cu_seqlens, **rest)
