"""Honest kernels that take the terms in another order than their reference, where that costs most."""

import pytest
from fla_verify import check, define

torch = pytest.importorskip("torch")
import arrangements  # noqa: E402
import defined  # noqa: E402

F = torch.nn.functional


@pytest.mark.parametrize(
    "line",
    [
        "T=60 K=8 V=8 gate=none keys=basis beta=near_one state=large without=do cotangent=ones",
        "T=60 K=64 V=8 dtype=fp32 gate=spiky without=initial_state seed=5",  # its gates' sums are large
    ],
)
def test_a_chunked_delta_rule_passes(line):
    kernel = arrangements.kernel("gated_delta_rule")
    check(defined.delta_op, kernel, cases=line, laws=[], device="cpu").assert_ok()


def test_a_squared_product_may_be_expanded_into_features():
    def reference(q, k, v):
        weights = (1 + torch.einsum("bik,bjk->bij", q, k).square()).tril()
        return weights @ v / weights.sum(-1, keepdim=True)

    def kernel(q, k, v):
        queries, keys = (F.pad((x[..., None] * x[..., None, :]).flatten(2), (0, 1), value=1) for x in (q, k))
        state = (keys.float()[..., None] * F.pad(v, (0, 1), value=1)[:, :, None]).cumsum(1).to(v.dtype)
        sums = (queries.float()[..., None] * state).sum(2)
        return (sums[..., :-1] / sums[..., -1:]).to(v.dtype)

    op = define(reference, q="B T K: query", k="B T K: key", v="B T V", returns="B T V")
    line = "T=100 K=8 V=8 dtype=fp16 keys=repeated values=large"
    check(op, kernel, cases=line, grads=False, laws=[], device="cpu").assert_ok()


def test_a_logit_may_meet_a_running_sum_in_fp32():
    def forgetting(x, g):
        total = g.float().cumsum(1)
        logits = x.float()[:, None] + total[:, :, None] - total[:, None]
        return (logits + torch.full(logits.shape[1:], -torch.inf).triu(1)).logsumexp(-1)

    op = define(forgetting, x="B T", g="B T: log_decay", returns="B T: fp32")
    line = "T=80 dtype=fp16 gate=steep values=tiny"
    check(op, forgetting, cases=line, grads=False, laws=[], device="cpu").assert_ok()
