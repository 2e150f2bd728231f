"""Cuts a call's tensors into each rank's tokens, and joins the ranks' results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._partition import places_of

Axes = Sequence[str]


class Shards:
    """With `offsets`, all batch entries are packed into one row, and a sequence of filler may follow them so
    that the tokens divide into parts. With `repeats`, every token comes so many times.
    """

    def __init__(
        self, batch: int, tokens: int, offsets: list[int] | None, ranks: int, layout: str, repeats: int = 1
    ) -> None:
        self._rows, self._packed = (batch, tokens), offsets is not None
        places = torch.tensor([places_of(rank, ranks, layout) for rank in range(ranks)], device="cpu")
        self._tokens = batch * tokens if self._packed else tokens
        self._filler = -self._tokens % places.numel()
        length = (self._tokens + self._filler) // places.numel()
        within = torch.arange(length, device="cpu").repeat_interleave(repeats)
        self._held = (places[..., None] * length + within).flatten(1)  # [ranks, tokens]

        ends = [tokens] * batch if offsets is None else offsets[1:]
        holders = places.flatten().argsort() // places.shape[1]
        self._last_holders = holders[[max(end - 1, 0) // length for end in ends]]  # for each sequence
        filled = (offsets or []) + [self._tokens + self._filler] * bool(self._filler)
        self.offsets = [offset * repeats for offset in filled]
        cuts = range(length, self._tokens, length)
        self.crossed = any(cut not in filled for cut in cuts)  # whether a sequence lies in several parts

    def _rank_tokens(self, x: Tensor, axes: Axes, rank: int, filled_with_zeros: bool) -> Tensor:
        time = axes.index("T")
        if self._packed and "B" in axes:
            rows = axes.index("B"), time
            x = x.movedim(rows, (0, 1)).flatten(0, 1)[None].movedim((0, 1), rows)
        held = self._held[rank]
        own = x.index_select(time, held.clamp(max=self._tokens - 1))
        return own.index_fill(time, (held >= self._tokens).nonzero()[:, 0], 0) if filled_with_zeros else own

    def _all_states(self, x: Tensor, axes: Axes) -> Tensor:
        axis = axes.index("N")
        return torch.cat([x, torch.zeros_like(x.narrow(axis, 0, int(self._filler > 0)))], axis)

    def input(self, x: Tensor, axes: Axes, rank: int) -> Tensor:
        """The filler repeats the last token, and starts from zeros. A rank gets all weights and states."""
        if "T" in axes:
            return self._rank_tokens(x, axes, rank, False).contiguous()
        return self._all_states(x, axes) if "N" in axes else x.contiguous().clone()

    def cotangent(self, x: Tensor, axes: Axes, rank: int) -> Tensor:
        """A final state's goes to the rank that has its sequence's last token."""
        if "T" in axes:
            return self._rank_tokens(x, axes, rank, True).contiguous()
        others = (self._last_holders != rank).nonzero()[:, 0]
        return self._all_states(x.index_fill(axes.index("N"), others, 0), axes)

    def shape(self, whole: Sequence[int], axes: Axes) -> list[int]:
        """Of a rank's tensor."""
        sizes = {"T": self._held.shape[1], "N": len(self._last_holders) + (self._filler > 0)}
        sizes |= {"B": 1} if self._packed else {}
        return [sizes.get(axis, size) for axis, size in zip(axes, whole, strict=True)]

    def must_give(self, axes: Axes, rank: int) -> bool:
        return "T" in axes or bool((self._last_holders == rank).any())

    def _joined_tokens(self, shards: list[Tensor], axes: Axes) -> Tensor:
        time = axes.index("T")
        x = torch.cat(shards, time).index_select(time, self._held.flatten().argsort()[: self._tokens])
        if self._packed and "B" in axes:
            rows = axes.index("B"), time
            x = torch.unflatten(x.movedim(rows, (0, 1))[0], 0, self._rows).movedim((0, 1), rows)
        return x

    def output(self, shards: list[Tensor], axes: Axes) -> Tensor:
        if "T" in axes:
            return self._joined_tokens(shards, axes)
        axis, holders = axes.index("N"), self._last_holders.tolist()
        return torch.stack([shards[rank].select(axis, n) for n, rank in enumerate(holders)], axis)

    def gradient(self, shards: list[Tensor], axes: Axes) -> Tensor:
        """That of a weight or a state is the sum of the ranks'."""
        if "T" in axes:
            return self._joined_tokens(shards, axes)
        total = torch.stack(shards).double().sum(0)
        return total.narrow(axes.index("N"), 0, len(self._last_holders)) if "N" in axes else total
