"""References as people write them."""

import fla_verify
import pytest
from fla_verify import check, define

torch = pytest.importorskip("torch")
F = torch.nn.functional


def verdict(op, kernel, *lines, **settings):
    return check(op, kernel, cases=lines, device="cpu", no_shrink=True, **settings).verdict


def test_labels_are_whole_numbers_below_a_size():
    seen = set()

    def reference(logits, labels):
        return -logits.float().log_softmax(-1).gather(-1, labels[..., None])[..., 0]

    def kernel(logits, labels):
        seen.update(labels.flatten().tolist())
        return F.cross_entropy(logits.double().mT, labels, reduction="none").to(logits.dtype)

    op = define(reference, logits="B T V", labels="B T: index below V", returns="B T")
    assert verdict(op, kernel, "B=2 T=40 V=5", "B=5 T=3 V=5 distinct=2 dtype=fp64") == "pass"
    assert seen == set(range(5))
    assert verdict(op, lambda logits, labels: kernel(logits, labels % 4), "T=40 V=5") == "fail"


def test_a_result_for_each_sequence_is_no_state():
    def pooled(x, mask):
        return ((x.float() * mask[..., None]).sum(1) / x.shape[1]).to(x.dtype)

    op = define(pooled, x="B T D", mask="B T: index below 2", returns="B D")
    assert verdict(op, pooled, "B=2 T=9 D=3") == "pass"


def test_names_may_be_those_of_axes_and_of_case_keys():
    def reference(K, N, beta=1.0, shift=0):
        assert type(shift) is int
        y = beta * K.float() @ N.float()
        return y.to(K.dtype), (y + shift).to(K.dtype)

    op = define(reference, K="M K", N="K N", beta=[1.0, 2.0], shift=[0, -1, 5000], returns=["M N", "M N"])
    line = "M=3 K=4 N_=5 beta_=2 shift=-1 dtype=fp32"
    assert verdict(op, reference, line) == "pass"
    assert verdict(op, lambda K, N, beta, shift: reference(K, N, 1.0, shift), line) == "fail"


def scan(x, g):
    x, state, y = x.float(), 0, torch.empty_like(x, dtype=torch.float32)
    for t in range(x.shape[1]):
        state = state * g[..., t, :].exp()
        state += x[:, t]
        y[:, t] = state
    return y


def test_the_oracle_of_a_definition_is_differentiable():
    op = define(scan, x="B T D", g="B T D: log_decay", returns="B T D")
    x, g = torch.ones(1, 3, 1, dtype=torch.bfloat16, requires_grad=True), torch.zeros(1, 3, 1)
    y = fla_verify.oracle(op, x, g, cu_seqlens=[0, 1, 3])
    assert (y.dtype, y.flatten().tolist()) == (torch.float64, [1, 1, 2])
    assert torch.autograd.grad(y.sum(), x)[0].flatten().tolist() == [1, 2, 1]


def test_a_loop_is_called_once_where_the_verdict_is_clear():
    entries = []

    def reference(x, g):
        entries.append(len(x))
        return scan(x, g)

    op = define(reference, x="B T D", g="B T D: log_decay", returns="B T D")
    entries.clear()
    assert verdict(op, lambda x, g: scan(x, g).to(x.dtype), "T=20 D=4", laws=[]) == "pass"
    assert entries == [3]


def test_a_cast_in_a_hand_written_backward_loses_nothing():
    class Third(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x / 3

        @staticmethod
        def backward(ctx, d):
            return d.float() / 3

    op = define(lambda x: Third.apply(x), x="B D", returns="B D")
    assert verdict(op, lambda x: x / 3, "dtype=fp64") == "pass"


def test_a_reference_may_write_to_a_token_and_detach_another():
    def reference(x):
        rows = [x[:, t] * 1 for t in range(x.shape[1])]
        if x.shape[1] > 12:
            with torch.no_grad():
                constant = x[:, 11]
            rows[11] = constant * 1
        if x.shape[1] > 14:
            rows[14] = x[:, 14].mul_(1)
        return torch.stack(rows, 1)

    def kernel(x):
        return torch.cat([x[:, :11], x[:, 11:12].detach(), x[:, 12:]], 1)

    op = define(reference, x="B T D", returns="B T D")
    assert verdict(op, kernel, "T=13 D=2", "T=15 D=2", laws=[]) == "pass"


def test_a_cast_to_fp8_is_meant():
    def quantised(x):
        return x.float().to(torch.float8_e4m3fn).to(x.dtype)

    op = define(quantised, x="B D", returns="B D", backward=False)
    assert verdict(op, quantised, "dtype=fp32") == "pass"
    assert verdict(op, lambda x: x.clone(), "dtype=fp32") == "fail"


def test_a_jump_in_a_loop_does_not_excuse_everything():
    def reference(x, g):
        return scan(32 * x + (x.float() + 0.5).round(), g)  # whole numbers are ties

    op = define(reference, x="B T D", g="B T D: log_decay", returns="B T D: fp32")
    line = "T=20 D=16 values=integers"
    assert verdict(op, lambda x, g: reference(x, g) + 100, line, grads=False, laws=[]) == "fail"


def test_results_may_be_nested():
    def reference(x):
        total = x.float().cumsum(1)
        return total, (total[:, -1], x.float().square().sum(1))

    def swapped(x):
        total, states = reference(x)
        return total, states[::-1]

    text = fla_verify.propose(reference, torch.randn(2, 7, 5))
    op = eval(text)
    assert '"out2": "B D"' in text
    assert verdict(op, reference, "T=9 D=4", laws=[]) == "pass"
    assert verdict(op, swapped, "T=9 D=4", laws=[]) == "fail"


def test_a_failure_that_is_judged_again_costs_no_more_calls():
    arguments = []

    def reference(x):
        arguments.append(repr(x.detach().tolist()))
        return x.tanh()

    op = define(reference, x="B D", returns="B D")
    arguments.clear()
    report = check(
        op, lambda x: 1.1 * x.tanh(), cases="D=16 dtype=fp16", device="cpu", no_shrink=True, laws=[]
    )
    assert "the exact result times 1.1" in str(report)
    assert len(arguments) <= len(set(arguments)) + 1  # the cause is sought without the cotangent


def test_an_intermediate_that_overflows_is_named_in_every_case():
    def reference(x):
        return (x @ x.mT * 2.0**20) @ x / 2.0**20

    op = define(reference, x="B M D", returns="B M D")
    report = check(op, reference, cases=["M=4 D=4 dtype=fp16"] * 2, device="cpu", no_shrink=True, laws=[])
    assert ["fp16 overflow" in str(case) for case in report.cases] == [True, True]


def test_a_gates_logit_gets_the_regimes_of_gates():
    def reference(x, f):
        return scan(x, F.logsigmoid(f.float()))

    def parallel(x, f, window=None):
        total = F.logsigmoid(f.float()).cumsum(1)
        decay = (total[:, :, None] - total[:, None]).permute(0, 3, 1, 2).tril().exp().tril()
        return torch.einsum("bdij,bjd->bid", decay.triu(-window) if window else decay, x.float()).to(x.dtype)

    op = define(reference, x="B T D", f="B T D: decay_logit", returns="B T D")
    lines = [f"T=60 D=4 dtype=fp32 gate={gate}" for gate in ("none", "steep", "spiky", "half_zero")]
    assert verdict(op, lambda x, f: parallel(x, f), *lines, laws=[]) == "pass"
    assert verdict(op, lambda x, f: parallel(x, f, window=48), "T=60 D=4", laws=[]) == "fail"


@pytest.mark.parametrize("mask", [-1e9, -1e30])
@pytest.mark.parametrize("fused", [False, True])
def test_a_finite_mask_may_cover_a_whole_row(mask, fused):
    def reference(x):
        hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu()  # all of it for the first token
        logits = (x.float() @ x.float().mT / 4).masked_fill(hidden, mask)
        weights = logits.softmax(-1) if fused else (logits - logits.amax(-1, keepdim=True)).exp()
        return (weights @ x.float() / weights.sum(-1, keepdim=True)).to(x.dtype)

    op = define(reference, x="B T D", returns="B T D: noncausal")
    line = "T=6 D=4 dtype=fp16"
    assert verdict(op, reference, line, laws=[]) == "pass"
    assert verdict(op, lambda x: 1.2 * reference(x), line, laws=[]) == "fail"
