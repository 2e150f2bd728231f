"""How packed tokens are shared out over ranks, in the terms of flash-linear-attention's `cp_context`.

The tokens are cut into parts of one length. A rank holds one part or, in the zigzag layout, two.
"""

import bisect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from ._declared import require_choice
from ._errors import InputError


def places_of(rank: int, ranks: int, layout: str) -> list[int]:
    """Of the parts that a rank holds, among all parts."""
    return [rank, 2 * ranks - 1 - rank] if layout == "zigzag" else [rank]


@dataclass(frozen=True)
class Context:
    """The fields have FLA's names. `pre` counts the parts, or tokens, of a part's first sequence before it,
    and `post` the parts of its last sequence after it. Those without `by_part` are of the rank's first part.
    """

    group: Any
    layout: str
    part_len: int
    cu_seqlens: Tensor  # of this rank's tokens
    cu_seqlens_cpu: Tensor
    front_num_seqs: int  # in its first part
    conv1d_kernel_size: int | None
    pre_num_ranks_by_part: tuple[int, ...]
    post_num_ranks_by_part: tuple[int, ...]
    pre_num_conv_tokens_by_part: tuple[int, ...]

    pre_num_ranks = property(lambda self: self.pre_num_ranks_by_part[0])
    post_num_ranks = property(lambda self: self.post_num_ranks_by_part[0])
    pre_num_conv_tokens = property(lambda self: self.pre_num_conv_tokens_by_part[0])
    is_first_by_part = property(lambda self: tuple(n == 0 for n in self.pre_num_ranks_by_part))
    is_last_by_part = property(lambda self: tuple(n == 0 for n in self.post_num_ranks_by_part))
    is_first_rank = property(lambda self: self.pre_num_ranks == 0)
    is_last_rank = property(lambda self: self.post_num_ranks == 0)
    num_seqs = property(lambda self: len(self.cu_seqlens_cpu) - 1)


def build_cp_context(
    cu_seqlens: Tensor,
    group: Any,
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    layout: str = "contiguous",
) -> Context:
    """This rank's `cp_context`, from the offsets of all ranks' tokens together."""
    require_choice("layout", layout, ("contiguous", "zigzag"))
    offsets = (cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu).tolist()
    ranks = distributed.get_world_size(group)
    places = places_of(distributed.get_rank(group), ranks, layout)
    length, spare = divmod(offsets[-1], ranks * len(places))
    if spare or not length or offsets[0] != 0 or offsets != sorted(offsets):
        raise InputError(
            f"build_cp_context: cu_seqlens goes from {offsets[0]} to {offsets[-1]}.",
            f"it must rise from 0 to a multiple of {ranks * len(places)}, the number of parts.",
            "pass the offsets of all ranks' tokens, with a sequence of padding at the end if that is needed.",
        )
    lengths, earlier_tokens, later_parts = [], [], []
    for place in places:
        begin, end = place * length, (place + 1) * length
        first, last = bisect.bisect_right(offsets, begin), bisect.bisect_left(offsets, end)
        lengths.append([b - a for a, b in itertools.pairwise([begin, *offsets[first:last], end]) if a < b])
        earlier_tokens.append(begin - offsets[first - 1])
        later_parts.append((offsets[last] - 1) // length - place)
    own = torch.tensor([0, *itertools.accumulate(itertools.chain(*lengths))], dtype=torch.int32, device="cpu")
    return Context(
        group=distributed.group.WORLD if group is None else group,
        layout=layout,
        part_len=length,
        cu_seqlens=own.to(cu_seqlens.device),
        cu_seqlens_cpu=own,
        front_num_seqs=len(lengths[0]),
        conv1d_kernel_size=conv1d_kernel_size,
        pre_num_ranks_by_part=tuple(-(-tokens // length) for tokens in earlier_tokens),
        post_num_ranks_by_part=tuple(later_parts),
        pre_num_conv_tokens_by_part=tuple(earlier_tokens),
    )
