"""Honest kernels that take the terms in another order than their reference, where that costs most."""

import pytest
from fla_verify import check, define

torch = pytest.importorskip("torch")
import arrangements  # noqa: E402
import defined  # noqa: E402


def rounded(x):
    return arrangements.OnCotangent.apply(x.bfloat16().float(), lambda d: d.bfloat16().float())


@pytest.mark.parametrize(
    "line",
    [
        "T=50 K=1 V=8 gate=none beta=one state=large",  # it erases a large state at once
        "T=40 K=8 V=8 gate=none keys=basis beta=one state=large without=do",  # and the cotangent at the other end
        "T=60 K=16 V=16 dtype=fp32 gate=spiky beta=small without=initial_state",  # its gates' sums are large
    ],
)
def test_a_chunked_delta_rule_passes(line):
    kernel = arrangements.kernel("gated_delta_rule")
    check(defined.delta_op, kernel, cases=line, laws=[], device="cpu").assert_ok()


def test_a_squared_product_may_be_expanded_into_features():
    def reference(q, k):
        return torch.einsum("bik,bjk->bij", q, k).square().tril().sum(-1)

    def kernel(q, k):
        queries, keys = (rounded((x.float()[..., None] * x.float()[..., None, :]).flatten(2)) for x in (q, k))
        return (queries * keys.cumsum(1)).sum(-1)

    op = define(reference, q="B T K: query", k="B T K: key", returns="B T: fp32")
    check(op, kernel, cases="T=60 K=8 keys=repeated", laws=[], device="cpu").assert_ok()


def test_a_logit_may_meet_a_running_sum_in_fp32():
    def forgetting(x, g):
        total = g.float().cumsum(1)
        logits = x.float()[:, None] + total[:, :, None] - total[:, None]
        return (logits + torch.full(logits.shape[1:], -torch.inf).triu(1)).logsumexp(-1)

    op = define(forgetting, x="B T", g="B T: log_decay", returns="B T: fp32")
    lines = ["T=80 gate=steep values=tiny", "T=1 values=fading"]
    check(op, forgetting, cases=lines, grads=False, laws=[], device="cpu").assert_ok()
