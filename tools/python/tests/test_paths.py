"""Faults that only some calls show: in one of a kernel's paths, with one option, or at extreme values."""

import fla_verify
import numpy as np
import pytest
import torch

SMALL = {"K": 4, "V": 4, "dtype": "fp32"}
QUICK = {"fail_fast": True, "no_shrink": True, "grads": False, "laws": [], "large": 0}
PATHS = {
    "one token": lambda call: call["tokens"] == 1,
    "a pool": lambda call: call["state_indices"] is not None,
    "drafts": lambda call: call["num_accepted_tokens"] is not None,
}


def serving_kernel(path=None, fault=None):
    """simple_gla, with the fault in that path."""

    def kernel(q, k, v, g, scale, initial_state, state_indices=None, num_accepted_tokens=None):
        (batch, tokens, narrow, width), wide = q.shape, v.shape[2]
        wrong = fault if path and PATHS[path](locals()) else None
        heads = np.arange(wide) % narrow if wrong == "head order" else np.arange(wide) // (wide // narrow)
        q, k = q[:, :, heads] * (width**-0.5 if wrong == "scale" else scale), k[:, :, heads]
        slots = np.arange(batch) if state_indices is None else state_indices
        if wrong == "stride of the table":
            state_indices = state_indices.flatten()[: batch * tokens].reshape(batch, tokens)
            num_accepted_tokens = np.minimum(num_accepted_tokens, tokens)
        if num_accepted_tokens is not None:
            slots = state_indices[np.arange(batch), np.maximum(num_accepted_tokens - 1, 0)]
        pool = initial_state.copy() if state_indices is None else initial_state
        o, state = np.zeros_like(v), pool[slots]
        for t in range(tokens):
            state = state * np.exp(g[:, t, :, None, None]) + k[:, t, :, :, None] * v[:, t, :, None, :]
            o[:, t] = np.einsum("bhk,bhkv->bhv", q[:, t], state)
            slots = slots if num_accepted_tokens is None else state_indices[:, t]
            if wrong != "fifth draft" or t < 4:
                pool[slots[slots >= 0]] = state[slots >= 0]
        return o, pool

    return kernel


def check_serving(kernel):
    return fla_verify.check("simple_gla", kernel, limits=["T<=9 copies=1 layout=dense"], **SMALL, **QUICK)


def test_the_kernel_passes_without_a_fault():
    check_serving(serving_kernel()).assert_ok()


@pytest.mark.parametrize(
    ("path", "fault"),
    [
        ("one token", "scale"),
        ("a pool", "head order"),
        ("drafts", "scale"),
        ("drafts", "fifth draft"),
        ("drafts", "stride of the table"),
    ],
)
def test_a_fault_in_one_path_fails(path, fault):
    assert check_serving(serving_kernel(path, fault)).verdict == "fail"


def test_scenarios_show_the_order_of_heads():
    kernel = serving_kernel("drafts", "head order")
    assert fla_verify.scenarios("simple_gla", kernel, no_shrink=True, **SMALL).verdict == "fail"


def test_scenarios_do_not_pass_a_draft_kernel_that_they_never_call():
    def no_token_states(q, k, v, g, scale, initial_state):
        return kernel(q, k, v, g, scale, initial_state)

    kernel = serving_kernel()
    report = fla_verify.scenarios("simple_gla", kernel, draft=no_token_states, count=1, **SMALL)
    assert report.verdict == "inconclusive"
    assert "the draft kernel was never called" in str(report)


def test_scenarios_do_not_pass_over_ranks():
    with pytest.raises(fla_verify.InputError, match="declared with ranks"):
        fla_verify.scenarios("simple_gla", serving_kernel(), ranks=2)


def test_scenarios_take_a_definition_and_state_their_scope():
    def accumulate(x, start):
        sums = start[:, None] + x.cumsum(1)
        return sums, sums[:, -1]

    op = fla_verify.define(accumulate, x="B T D", start="B D: state", returns={"y": "B T D", "end": "B D"})
    report = fla_verify.scenarios(op, accumulate, framework="torch", steps="admit 0; prefill 0:5; decode 0")
    report.assert_ok()
    assert "Judged accumulate: bf16; D = 16; T up to 5" in str(report)


def a_norm(x, eps=1e-6):
    return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


@pytest.mark.parametrize(
    ("kernel", "verdict"),
    [
        (a_norm, "pass"),
        (lambda x, eps: a_norm(x), "fail"),
        (lambda x, eps: a_norm(x, min(eps, 1e-4)), "fail"),
        (lambda x, eps: a_norm(x, eps) * (torch.arange(x.shape[-1]) < 1024), "fail"),
    ],
    ids=["right", "no epsilon", "the last epsilon", "one block"],
)
def test_a_definitions_options_and_sizes_are_judged_where_they_matter(kernel, verdict):
    op = fla_verify.define(a_norm, x="B T D", eps=[1e-6, 1e-4, 1e-3], D=range(1, 4097), returns="B T D")
    report = fla_verify.check(op, kernel, framework="torch", dtypes=["bf16"], limits=["T<=20"], **QUICK)
    assert report.verdict == verdict
    assert "Judged a_norm" in str(report)  # which sorts before the scope of all operators


@pytest.mark.parametrize(
    ("op", "together"),
    [
        ("causal_conv1d", ["activation=silu", "residual"]),
        ("gated_rms_norm", ["norm_before_gate=false", "group_size=16", "bias", "residual"]),
        ("kda", ["lower_bound=-5", "dt_bias", "allow_neg_eigval=true"]),
    ],
)
def test_the_suite_has_all_optional_steps_in_one_call(op, together):
    assert any(all(word in line for word in together) for line in fla_verify._core.suite(op, [], []))


def norm_with(square=torch.square, silu=torch.nn.functional.silu):
    def kernel(x, g, eps):
        return x * torch.rsqrt(square(x.float()).mean(-1, keepdim=True) + eps) * silu(g.float())

    return kernel


@pytest.mark.parametrize(
    ("kernel", "verdict"),
    [
        (norm_with(), "pass"),
        (norm_with(square=lambda x: x.half().square().float()), "fail"),
        (norm_with(silu=lambda g: g * g.exp() / (1 + g.exp())), "fail"),
    ],
    ids=["right", "a square in fp16", "a sigmoid from exp"],
)
def test_an_intermediate_that_overflows_fails(kernel, verdict):
    settings = {"framework": "torch", "dtype": "fp16", "eps": 0.1, "limits": ["T<=20 copies=1"], **QUICK}
    assert fla_verify.check("gated_rms_norm", kernel, **settings).verdict == verdict
