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


def passes(op, kernel, *lines):
    check(op, kernel, cases=lines, laws=[], device="cpu").assert_ok()


def test_a_gradient_that_cancels_exactly_need_not_in_a_kernel():
    def reference(x, y):
        return x * y.exp() / y.exp()

    def kernel(x, y):
        return (x * y.float().exp() * (-y.float()).exp()).to(x.dtype)

    passes(define(reference, x="B D", y="B D", returns="B D"), kernel, "D=16", "D=16 dtype=fp32")


@pytest.mark.parametrize("function", [torch.tanh, F.gelu])
def test_pytorchs_activations_raise_no_alarm_where_they_saturate(function):
    op = define(lambda x: function(x), x="B D", returns="B D")
    lines = [f"D=1 dtype=fp32 values=large seed={seed}" for seed in range(20)]
    report = check(op, lambda x: function(x), cases=lines, laws=[], device="cpu")
    assert {case["status"] for case in report.cases} - {"inconclusive"} == {"pass"}


def test_pytorchs_logsumexp_may_round_its_sum():
    def reference(x):
        return torch.stack([x, x - 4], -1).logsumexp(-1)

    passes(define(reference, x="B D", returns="B D"), reference, "D=64 values=tiny")


def test_a_chunk_may_keep_the_error_of_a_large_write_that_it_erases():
    line = "T=40 K=2 V=4 dtype=fp16 gate=weak beta=near_one values=massive"
    passes(defined.delta_op, arrangements.kernel("gated_delta_rule"), line)
