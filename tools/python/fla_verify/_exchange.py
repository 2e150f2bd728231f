"""What the ranks of a context-parallel recurrence send one another, and how they chain it.

Let M be the state, of Y x X, or for all but Oja's rule its transpose. A piece of a sequence maps the M that
it starts from to M F + E, and the cotangent of its last M to that of its first as dM F^T + D.

    forward    The ranks exchange E above F for their parts' last sequences, and chain them to their starts.
    backward   They exchange D for their parts' first sequences, and chain those to the cotangents of their
               own final states.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from ._partition import places_of


class _Part(NamedTuple):
    place: int  # among all parts
    first: int  # of this rank's sequences
    last: int
    leading: int  # the earlier parts that hold some of its first sequence
    following: int  # the later ones that hold some of its last


def _parts_of(context: Any, sequences: int) -> list[_Part]:
    rank, ranks = distributed.get_rank(context.group), distributed.get_world_size(context.group)
    if context.layout != "zigzag":
        return [_Part(rank, 0, sequences - 1, context.pre_num_ranks, context.post_num_ranks)]
    front = context.front_num_seqs
    ends = (0, front), (front - 1, sequences - 1)
    crossed = context.pre_num_ranks_by_part, context.post_num_ranks_by_part
    return list(map(_Part, places_of(rank, ranks, "zigzag"), *ends, *crossed))


def _in_float64(x: Tensor) -> Tensor:
    """For a chain, which tf32 would round, and which overwrites its offsets."""
    return x.to(torch.float64, copy=True)


def _chain(offsets: Tensor, factors: Tensor, step: int = 1) -> Tensor:
    """From zeros, x -> x factor + offset for each in turn, in this direction."""
    states = offsets.unbind()[::step]
    for before, state, factor in zip(states, states[1:], factors.unbind()[::step][1:], strict=False):
        state.baddbmm_(before, factor)
    return states[-1]


class Exchange:
    """One rank's side. It holds no tensor, so that activation checkpointing can drop them all."""

    def __init__(self, context: Any, offsets: list[int], like: Tensor, heads: int, y: int, x: int) -> None:
        self.offsets, self._sizes = offsets, (heads, y, x)
        self._group, self._parts = context.group, _parts_of(context, len(offsets) - 1)
        self._dtype, self._device = torch.promote_types(like.dtype, torch.float32), like.device
        self.unfinished = [part.last for part in self._parts if part.following]
        self.resumed = [part.first for part in self._parts if part.leading]

    def zeros(self, count: int = 0, with_factor: bool = False) -> Tensor:
        """So many memories, or one for each sequence."""
        heads, y, x = self._sizes
        shape = count or len(self.offsets) - 1, heads, y + x * with_factor, x
        return torch.zeros(shape, dtype=self._dtype, device=self._device)

    def message(self, backward: bool) -> tuple[Tensor, Tensor]:
        """What this rank sends, and the view of it for the summaries of `unfinished`, or of `resumed`."""
        first, listed = self._parts[0], self.resumed if backward else self.unfinished
        sent = self.zeros(len(self._parts), with_factor=not backward)
        return sent, sent.narrow(0, 0 if (first.leading if backward else first.following) else 1, len(listed))

    def find_starts(self, sent: Tensor, starts: Tensor) -> Tensor:
        """Fills in those of `resumed`, and returns all parts' F."""
        summaries, y = self._gather(sent), self._sizes[1]
        for part in self._parts:
            if part.leading:
                earlier = _in_float64(summaries[part.place - part.leading : part.place])
                starts[part.first] = _chain(earlier[:, :, :y], earlier[:, :, y:])
        return summaries[:, :, y:]

    def find_final_cotangents(self, sent: Tensor, factors: Tensor, cotangents: Tensor) -> None:
        """Fills in those of `unfinished`."""
        summaries = self._gather(sent)
        for part in self._parts:
            if part.following:
                later = slice(part.place + 1, part.place + 1 + part.following)
                cotangents[part.last] = _chain(_in_float64(summaries[later]), factors[later].double().mT, -1)

    def _gather(self, sent: Tensor) -> Tensor:
        """All parts' summaries, in order."""
        gathered = sent.new_empty(distributed.get_world_size(self._group), *sent.shape)
        distributed.all_gather(list(gathered.unbind()), sent, self._group)
        return torch.cat([gathered[:, 0], gathered[:, 1].flip(0)]) if self._parts[1:] else gathered[:, 0]
