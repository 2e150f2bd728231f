"""The pass/fail rule, against kernels that round for real and share no code with its noise model."""

import json
import math

import fla_verify
import pytest

torch = pytest.importorskip("torch")
from arrangements import kernel  # noqa: E402

QUICK = {"laws": "none", "no_shrink": True, "device": "cpu"}

# Each is hard on some arrangement: a large state that a long chunk overwrites, gradients that decay to
# nothing, rows that are nearly zero beside large ones, and channels of very different sizes.
HARD = [
    "T=250 dtype=fp16 keys=basis state=large",
    "T=150 gate=fast without=do",
    "T=150 gate=spiky values=fading cotangent=fading",
    "lengths=70,1,9 values=outliers",
    "T=70 dtype=fp16 values=opposed use_k_l2norm=true",
]


def failing(report):
    return {t["name"] for case in report.cases for t in case["tensors"] if t["status"] == "fail"}


@pytest.mark.parametrize("op", ["gated_delta_rule", "kda", "simple_gla"])
@pytest.mark.parametrize(
    "how",
    [
        {"chunk": 1},
        {"chunk": 24, "residual_first": True},
        {"chunk": 64, "total_less_prefix": True},
        {"chunk": 256},
    ],
    ids=lambda how: str(how["chunk"]),
)
def test_honest_kernels_pass(op, how):
    cases = [f"K=16 V=16 {keys}" for keys in (HARD[3:] if how["chunk"] == 1 else HARD)]
    report = fla_verify.check(op, kernel(op, **how), cases=cases, **QUICK)
    assert {case["status"] for case in report.cases} == {"pass"}


def test_a_cotangent_that_a_small_beta_takes_below_fp16s_range_is_honest():
    case = "B=3 T=10 H=3 K=192 V=192 dtype=fp16 beta_dtype=fp32 without=dfinal_state gate=half_zero keys=runs"
    case += " beta=small values=tiny seed=5391"
    op = "gated_delta_rule"
    fla_verify.check(op, kernel(op, residual_first=True), cases=[case], **QUICK).assert_ok()


@pytest.mark.parametrize("chunk", [100, 128])
def test_the_error_at_a_chunks_edge_is_honest_wherever_the_edge_lies(chunk):
    case = "lengths=2,31,198,1 H=2 HV=4 K=32 V=32 scale=0.3 use_k_l2norm=true without=do beta=wide"
    case += " values=constant state=small cotangent=sparse seed=412"
    fla_verify.check("delta_rule", kernel("delta_rule", chunk=chunk), cases=[case], **QUICK).assert_ok()


@pytest.mark.parametrize(
    ("op", "bits", "verdict"), [("gdn", 21, "pass"), ("kda", 21, "pass"), ("gdn", 14, "fail")]
)
def test_a_softplus_may_have_the_absolute_error_of_the_hardwares_logarithm(op, bits, verdict):
    def decode(q, k, v, g, beta, A_log, dt_bias, initial_state):
        x = g + dt_bias.view(g.shape[2:])
        softplus = torch.round(torch.log2(1 + x.exp()) * 2**bits) / 2**bits * math.log(2)
        g = -A_log.exp().view(-1, *[1] * (g.ndim - 3)) * softplus
        o, state = fla_verify.oracle(op, q, k, v, g=g, beta=beta, initial_state=initial_state)
        return o.to(v.dtype), state.float()

    # Such keys write few rows of the state, so the others show the decay's error alone.
    cases = [f"B=4 T={tokens} H=6 K=16 V=16 with=A_log,dt_bias keys=basis" for tokens in (1, 4)]
    assert fla_verify.check(op, decode, cases=cases, grads=False, **QUICK).verdict == verdict


def test_a_chunks_total_decay_may_come_from_the_end_of_a_parallel_scan():
    def one_chunk(q, k, v, g):
        G = torch.nn.functional.pad(g, (0, 0, 0, 128 - g.shape[1]))
        for step in 1, 2, 4, 8, 16, 32, 64:
            G = torch.cat([G[:, :step], G[:, step:] + G[:, :-step]], 1)
        to_end = (G[:, -1:] - G[:, : g.shape[1]]).exp()
        o, _ = fla_verify.oracle("simple_gla", q, k, v, g=g)
        return o.float(), torch.einsum("bthk,bth,bthv->bhkv", k, to_end, v)

    cases = [f"T={tokens} H=4 K=16 V=16 dtype=fp32 gate=steep without=initial_state" for tokens in (77, 127)]
    fla_verify.check("simple_gla", one_chunk, cases=cases, grads=False, **QUICK).assert_ok()


def test_a_gate_gradient_from_two_roundings_of_one_matrix_fails():
    case = "T=256 H=4 K=32 V=32 with=A_log"
    assert not failing(fla_verify.check("gdn", kernel("gdn"), cases=case, **QUICK))
    assert failing(fla_verify.check("gdn", kernel("gdn", fault=True), cases=case, **QUICK)) == {
        "dg",
        "dA_log",
    }


# It shows only in fp32, under fading cotangents.
def test_gradcheck_catches_a_fault_that_needs_a_particular_case(program, built):
    built("lib/libfla_verify_mutants.so")
    done = program("gradcheck", "gdn", "--impl", "mutant:sum-cancellation")
    assert done.returncode == 1
    assert "Gradients of gated_delta_rule" in done.stdout


# Under these gates dg errs as much in fp32 as the noise allows in bf16.
def test_fp32_arithmetic_on_bf16_inputs_meets_fp32(program, built, tmp_path):
    case, report = "gdn T=140 H=4 K=32 V=32 gate=edge", tmp_path / "report.json"
    program("check", "--impl", built("lib/libfla_verify_unmutated.so"), "--case", case, "--json", report)
    (judged,) = json.loads(report.read_text())["cases"]
    assert {tensor["precision_met"] for tensor in judged["tensors"]} == {"fp32"}
