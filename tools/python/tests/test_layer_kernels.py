"""GDN-2, RWKV-7, Mamba-2, the convolution and the gated norm, with kernels in their libraries' forms."""

import json

import fla_verify
import numpy as np
import pytest

torch = pytest.importorskip("torch")
import layer_kernels as honest  # noqa: E402
import torch.nn.functional as F  # noqa: E402

QUICK = {"laws": "none", "no_shrink": True, "device": "cpu"}
RECURRENT = [
    "K=16 V=8 lengths=70,1,9 values=outliers",
    "K=8 V=16 T=100 gate=fast dtype=fp16 without=initial_state",
]
CONVOLUTION = ["D=9 lengths=70,0,2 activation=swish with=residual", "D=9 W=2 T=70 dtype=fp16 values=fading"]
NORM = [
    "D=32 T=70 values=outliers group_size=16 norm_before_gate=false",
    "D=9 T=9 with=bias,residual activation=sigmoid",
]


def statuses(op, kernel, cases, **how):
    return {case["status"] for case in fla_verify.check(op, kernel, cases=cases, **QUICK | how).cases}


@pytest.mark.parametrize(
    ("op", "kernel", "cases"),
    [
        ("gdn2", honest.gdn2(24, residual_first=True), RECURRENT),
        ("rwkv7", honest.rwkv7(16), RECURRENT),
        (
            "mamba2",
            honest.mamba2(),
            [*RECURRENT, "K=8 V=8 T=40 with=z,dt_bias dt_softplus=true dt_min=0.01 dt_max=0.05"],
        ),
        ("causal_conv1d", honest.causal_conv1d(fused=False), CONVOLUTION),
        ("gated_rms_norm", honest.gated_rms_norm(fused=False), NORM),
    ],
)
def test_honest_kernels_pass(op, kernel, cases):
    assert statuses(op, kernel, cases) == {"pass"}


@pytest.mark.parametrize("kind", ["offsets-in-a-batch", "short-window", "no-removal", "ungated-gradient"])
def test_the_default_check_catches_a_reported_fault(program, built, kind):
    built("lib/libfla_verify_mutants.so")
    assert program("check", "--impl", f"mutant:{kind}", "--fail-fast", "--no-shrink").returncode == 1


def channels_first(newest):
    """In the causal-conv1d package's form. A right one keeps the inputs up to the `newest`, None."""

    def kernel(x, weight, bias=None, initial_states=None, return_final_states=False):
        width = weight.shape[1]
        window = F.pad(x, (width - 1, 0)) if initial_states is None else torch.cat([initial_states, x], -1)
        y = F.conv1d(window, weight[:, None], bias, groups=len(weight))
        return (y, window[..., :newest][..., 1 - width :]) if return_final_states else y

    return kernel


def test_a_convolution_with_a_short_state_needs_only_its_convention():
    cases, how = ["B=2 T=2 D=5", "T=9 D=5 W=2 without=initial_state"], {"convention": "causal-conv1d"}
    assert statuses("conv1d", channels_first(None), cases, laws="split_and_resume", **how) == {"pass"}
    assert statuses("conv1d", channels_first(-1), cases, **how) == {"fail"}
    (case,) = fla_verify.check(
        "conv1d", channels_first(None), cases=cases[0], device="cpu", no_shrink=True
    ).cases
    assert "channels=first,conv_state=short" in case["cause"]


def test_a_convolution_need_not_take_offsets_in_a_batch():
    def first_entry_only(x, weight, bias=None, initial_state=None, cu_seqlens=None):
        if len(x) > 1:
            return torch.zeros_like(x), initial_state.clone()
        return honest.causal_conv1d()(x, weight, bias, None, initial_state, None, cu_seqlens)

    assert statuses("conv1d", first_entry_only, ["lengths=5,3 D=4"], laws="batched_equals_packed") == {"pass"}


@pytest.mark.parametrize(
    ("saved", "code"), [([0.5, float("inf")], 0), ([0.0, float("inf")], 1), ("(0.5, inf)", 0), ([1], 2)]
)
def test_a_dump_has_the_step_limits_as_a_pair(program, tmp_path, saved, code):
    generator = torch.Generator().manual_seed(0)
    x, dt, B, C = (torch.rand(1, 9, 2, *width, generator=generator) for width in ([3], [], [4], [4]))
    call = {"x": x, "dt": dt, "A": -torch.ones(2), "B": B, "C": C}
    out = honest.mamba2()(**call, chunk_size=4, dt_limit=(0.5, float("inf")))
    torch.save(call | {"out": out, "dt_limit": saved}, tmp_path / "step.pt")
    assert program("compare", tmp_path / "step.pt", "--op", "mamba2").returncode == code


def test_groups_always_divide_the_channels(program, tmp_path):
    refused = program("check", "--case", "gated_rms_norm D=24 group_size=16")
    assert refused.returncode == 2
    assert "group_size must divide D" in refused.stderr
    report = tmp_path / "report.json"
    program(
        "fuzz",
        "gated_rms_norm",
        "--impl",
        "cpu",
        "--cases",
        "6",
        "--set",
        "T=2 group_size=48",
        "--json",
        report,
    )
    lines = [case["case"] for case in json.loads(report.read_text())["cases"]]
    assert len(lines) == 6
    assert all("group_size=48" in line for line in lines)


def test_a_convolution_may_be_as_wide_as_a_models(program):
    assert program("check", "--impl", "cpu", "--case", "conv1d T=2 D=10240", "--laws", "none").returncode == 0


def test_the_oracle_takes_an_operator_without_heads():
    x, weight = torch.arange(3.0).view(1, 3, 1), torch.tensor([[10.0, 1.0]], requires_grad=True)
    y, state = fla_verify.oracle("causal_conv1d", x, weight)
    y.sum().backward()
    np.testing.assert_allclose(
        [*y.detach().flatten(), *state.detach().flatten(), *weight.grad[0]], [0, 1, 12, 1, 2, 1, 3]
    )
