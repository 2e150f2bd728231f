"""`cp_context`, on ranks that are threads of one process, against the oracle on all the tokens."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import fla_verify
import pytest

torch = pytest.importorskip("torch")

from fla_verify import _library, _operators, ops  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

TOKENS, K, V = 24, 8, 6


@pytest.fixture(autouse=True)
def groups_of_threads(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group: group.rank())


def inputs(op, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = {"q": (1, K), "k": (1, K), "v": (2, V)}
    given = {n: torch.nn.functional.normalize(torch.randn(1, TOKENS, *s), dim=-1) for n, s in shapes.items()}
    given = {name: x.to(dtype) for name, x in given.items()}
    if op != "delta_rule":
        channels = {"kda": (K,), "gla": (K,), "gated_oja_rule": (V,)}.get(op, ())
        given["gv" if "oja" in op else "g"] = -torch.rand(1, TOKENS, 2, *channels) / 20
    if "gla" not in op:
        given["beta"] = torch.rand(1, TOKENS, 2)
    return {name: x.requires_grad_() for name, x in given.items()}


def with_gradients(o, given):
    weights = torch.linspace(-1, 1, o.numel()).view(o.shape).roll(7, 1)
    return [o.detach(), *(torch.autograd.grad(o, [*given.values()], weights) if o.requires_grad else ())]


def on_ranks(function, given, offsets, ranks, layout):
    """The output and the gradients, as sums of what each rank finds for its own tokens."""
    store, offsets = torch.distributed.HashStore(), torch.tensor(offsets)

    def work(rank):
        group = torch.distributed.ProcessGroupGloo(store, rank, ranks, timedelta(seconds=60))
        places = [rank] if layout == "contiguous" else [rank, 2 * ranks - 1 - rank]
        tokens = torch.arange(TOKENS).view(ranks * len(places), -1)[places].flatten()
        context = ops.build_cp_context(offsets, group, layout=layout)
        o, _ = function(**{name: x[:, tokens] for name, x in given.items()}, cp_context=context)
        return with_gradients(torch.zeros(1, TOKENS, 2, V).index_copy(1, tokens, o.float()), given)

    with ThreadPoolExecutor(ranks) as threads:
        return [sum(shares) for shares in zip(*threads.map(work, range(ranks)), strict=True)]


def exact(op, given, offsets):
    return with_gradients(fla_verify.oracle(op, **given, cu_seqlens=torch.tensor(offsets))[0], given)


@pytest.mark.parametrize(("ranks", "layout"), [(4, "contiguous"), (2, "zigzag")])
@pytest.mark.parametrize("op", _operators.RECURRENCES)
def test_ranks_give_the_results_and_gradients_of_the_whole(op, ranks, layout):
    given, offsets = inputs(op), [0, 3, 3, 19, 24]
    got = on_ranks(getattr(ops, f"chunk_{op}"), given, offsets, ranks, layout)
    torch.testing.assert_close(got, exact(op, given, offsets), rtol=1e-4, atol=1e-5, check_dtype=False)


def test_activation_checkpointing_repeats_the_exchange_on_every_rank():
    def checkpointed(**arguments):
        return checkpoint(ops.chunk_gla, **arguments, use_reentrant=False)

    given, offsets = inputs("gla"), [0, 8, 20, 24]  # the first rank shares no sequence
    got = on_ranks(checkpointed, given, offsets, 3, "contiguous")
    torch.testing.assert_close(got, exact("gla", given, offsets), rtol=1e-4, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize(
    ("op", "trained", "ranks", "layout"),
    [
        ("gated_delta_rule", True, 2, "zigzag"),
        ("gated_oja_rule", True, 4, "contiguous"),
        ("gla", True, 4, "contiguous"),
        ("kda", False, 2, "zigzag"),
    ],
)
def test_the_kernels_summarize_within_the_one_call(op, trained, ranks, layout, built, monkeypatch):
    monkeypatch.setattr(_operators, "host_library", str(built("lib/libfla_verify_emulated.so")))

    def counted(**arguments):
        with torch.set_grad_enabled(trained), _library.recording() as launches:
            results = getattr(ops, f"chunk_{op}")(**arguments)
        assert len(launches) == 1
        return results

    given, offsets = inputs(op, torch.bfloat16), [0, 3, 20, 24]
    got = on_ranks(counted, given, offsets, ranks, layout)
    for ours, wanted in zip(got, exact(op, given, offsets), strict=trained):
        assert (ours - wanted).norm() < 0.02 * wanted.norm()


def test_tokens_that_do_not_fit_the_context_are_refused():
    with pytest.raises(fla_verify.InputError, match="multiple of 4"):
        on_ranks(ops.chunk_gla, inputs("gla"), [0, 22], 2, "zigzag")
    with pytest.raises(fla_verify.InputError, match="one row of 24 tokens"):
        on_ranks(ops.chunk_gla, inputs("gla"), [0, 48], 2, "contiguous")
