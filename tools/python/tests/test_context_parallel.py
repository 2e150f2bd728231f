"""`cp_context`, on ranks that are threads of one process, against the oracle on all the tokens."""

import bisect
import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import fla_verify
import pytest

torch = pytest.importorskip("torch")

from fla_verify import ops  # noqa: E402

OFFSETS, RANKS = [0, 3, 19, 24], 3


def share_of(rank, layout, group):
    """A rank's tokens, and what flash-linear-attention's build_cp_context would give it."""
    places = [rank] if layout == "contiguous" else [rank, 2 * RANKS - 1 - rank]
    size = OFFSETS[-1] // RANKS // len(places)
    parts = [range(place * size, (place + 1) * size) for place in places]
    tokens = list(itertools.chain(*parts))
    starts = [n for n, token in enumerate(tokens) if token in OFFSETS or n % size == 0]
    leading = [part[0] // size - OFFSETS[bisect.bisect(OFFSETS, part[0]) - 1] // size for part in parts]
    return tokens, SimpleNamespace(
        group=group,
        layout=layout,
        cu_seqlens=torch.tensor([*starts, len(tokens)]),
        cu_seqlens_cpu=None,
        pre_num_ranks=leading[0],
        pre_num_ranks_by_part=leading,
        front_num_seqs=sum(start < size for start in starts),
    )


@pytest.mark.parametrize(("op", "layout"), [("gated_delta_rule", "contiguous"), ("kda", "zigzag")])
def test_ranks_give_the_results_and_gradients_of_the_whole(op, layout, monkeypatch):
    torch.manual_seed(0)
    shapes = {"q": (1, 8), "k": (1, 8), "v": (2, 6), "beta": (2,), "g": (2, 8) if op == "kda" else (2,)}
    given = {name: torch.randn(1, 24, *shape) for name, shape in shapes.items()}
    given |= {"g": -given["g"].abs() / 20, "beta": given["beta"].sigmoid()}
    given = {name: x.requires_grad_() for name, x in given.items()}
    options, store = {"use_qk_l2norm_in_kernel": True}, torch.distributed.HashStore()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group: group.rank())

    def with_gradients(o):
        return o.detach(), *torch.autograd.grad(o.square().sum(), list(given.values()))

    def work(rank):
        group = torch.distributed.ProcessGroupGloo(store, rank, RANKS, timedelta(seconds=60))
        tokens, context = share_of(rank, layout, group)
        own = {name: x[:, tokens] for name, x in given.items()}
        o, _ = getattr(ops, f"chunk_{op}")(**own, **options, cp_context=context)
        return with_gradients(torch.zeros(1, 24, 2, 6).index_copy(1, torch.tensor(tokens), o))

    with ThreadPoolExecutor(RANKS) as ranks:
        got = [sum(shares) for shares in zip(*ranks.map(work, range(RANKS)), strict=True)]
    whole = fla_verify.oracle(op, **given, **options, cu_seqlens=torch.tensor(OFFSETS))[0]
    torch.testing.assert_close(got, list(with_gradients(whole)), rtol=1e-4, atol=1e-5, check_dtype=False)
