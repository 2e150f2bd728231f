"""Serving calls and scenarios, on small NumPy kernels and on the mutants."""

import json
import re
import shlex

import fla_verify
import numpy as np
import pytest
from fla_verify._errors import Crashed
from program import run

SMALL = {"K": 8, "V": 8, "dtype": "fp32"}


def to_bf16(x):
    bits = x.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def to_fp16(x):
    return x.astype(np.float16).astype(np.float32)


def scan(q, k, v, g, state, each_token=lambda state: state):
    """simple_gla; returns o and the state after each token."""
    q, k = (np.repeat(x, v.shape[2] // x.shape[2], 2) for x in (q, k))
    o, states = np.zeros_like(v), []
    for t in range(v.shape[1]):
        state = state * np.exp(g[:, t, :, None, None]) + k[:, t, :, :, None] * v[:, t, :, None, :]
        o[:, t] = np.einsum("bhk,bhkv->bhv", q[:, t], state) * q.shape[-1] ** -0.5
        state = each_token(state)
        states.append(state)
    return o, np.stack(states, 1)


def prefill(q, k, v, g, initial_state):
    o, states = scan(q, k, v, g, initial_state.astype(np.float32))
    return o, states[:, -1]


def decode(q, k, v, g, initial_state, state_indices):
    live = state_indices >= 0
    o, states = scan(q, k, v, g, initial_state[state_indices])
    initial_state[state_indices[live]] = states[live, -1]
    return o, initial_state


@pytest.mark.filterwarnings("ignore:overflow")  # of a call that looks for another convention
@pytest.mark.parametrize("each_token", [False, True])
def test_a_narrow_state_is_named_and_passes_once_declared(each_token):
    def kernel(q, k, v, g, initial_state):
        o, states = scan(q, k, v, g, to_fp16(initial_state), to_fp16 if each_token else lambda state: state)
        return o, states[:, -1].astype(initial_state.dtype) if declared else to_fp16(states[:, -1])

    settings = {"cases": "T=20 gate=weak", "grads": False, "no_shrink": True, "laws": [], **SMALL}
    declared = False
    cause = fla_verify.check("simple_gla", kernel, **settings).cases[0]["cause"]
    assert "keeps its state in fp16" in cause
    assert ("round_each_token=True" in cause) == each_token
    declared = True
    once = fla_verify.check("simple_gla", kernel, state_dtype="fp16", **settings)
    assert once.ok != each_token
    fla_verify.check("simple_gla", kernel, state_dtype="fp16", round_each_token=True, **settings).assert_ok()


def test_a_truncated_state_is_not_taken_for_one_that_is_rounded_after_each_token():
    def kernel(q, k, v, g, initial_state):
        o, state = prefill(q, k, v, g, initial_state)
        return o, (state.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)

    settings = {"grads": False, "no_shrink": True, "laws": [], **SMALL}
    report = fla_verify.check("simple_gla", kernel, cases="T=2 K=8 state_dtype=bf16", **settings)
    assert "truncates its state to bf16" in report.cases[0]["cause"]


@pytest.mark.parametrize("keys", ["", "with=A_log lower_bound=-5"])
def test_an_output_may_be_read_from_a_state_that_is_rounded_after_each_token(keys):
    def kernel(q, k, v, g, initial_state, A_log=None, lower_bound=None):
        g = g if A_log is None else lower_bound / (1 + np.exp(-np.exp(A_log) * g))
        _, states = scan(q, k, v, g, initial_state.astype(np.float32), to_bf16)
        return np.einsum("bthk,bthkv->bthv", q, states) * 8**-0.5, states[:, -1]

    # Each head has one q and one k, and some are nearly orthogonal. Their outputs are small beside the state.
    case = f"T=6 H=6 values=constant state=small state_dtype=bf16 round_each_token=true {keys}"
    fla_verify.check("simple_gla", kernel, cases=case, grads=False, laws=[], **SMALL).assert_ok()


def test_a_narrow_state_does_not_excuse_a_fault():
    def kernel(q, k, v, g, initial_state):
        o, states = scan(q, k, 1.1 * v, g, initial_state)
        return o, to_bf16(states[:, -1])

    report = fla_verify.check("simple_gla", kernel, cases="T=4", grads=False, no_shrink=True, **SMALL)
    assert report.verdict == "fail"
    assert "keeps its state" not in report.cases[0].get("cause", "")


def test_a_gpu_fault_in_this_process_is_not_blamed_on_later_cases():
    def kernel(q, k, v, g, initial_state):
        if faults or q.shape[1] == 3:
            faults.append(q.shape)
            raise Crashed("the GPU faulted (CUDA_ERROR_ILLEGAL_ADDRESS)")
        return prefill(q, k, v, g, initial_state)

    faults = []
    report = fla_verify.check("simple_gla", kernel, cases=["T=2", "T=3", "T=4"], grads=False, **SMALL)
    assert [case["status"] for case in report.cases] == ["pass", "crash", "skipped"]
    assert len(faults) == 1
    assert "to run it in workers" in str(report)


def test_the_laws_keep_the_pool_of_a_kernel_that_needs_one():
    report = fla_verify.check("simple_gla", decode, cases="B=2 T=5 with=state_indices", grads=False, **SMALL)
    report.assert_ok()
    assert "split_and_resume" in report.cases[0]["checks"]


def test_scenarios_pass_on_honest_kernels_and_say_what_they_left_out():
    report = fla_verify.scenarios(
        "simple_gla", prefill, fla_verify.declare(limits=["T<=1"])(decode), count=3, **SMALL
    )
    report.assert_ok()
    assert "Never judged: draft steps and tree steps" in str(report)
    assert "state_indices" in str(report)


def test_a_kernel_that_remembers_a_reused_slot_shrinks_to_steps_that_replay():
    def cached(q, k, v, g, initial_state, state_indices):
        """Keeps each slot's state to itself, and never learns that another kernel has changed the slot."""
        for slot in state_indices[state_indices >= 0]:
            initial_state[slot] = kept.get((slot, float(initial_state[0].sum())), initial_state[slot])
        o, pool = decode(q, k, v, g, initial_state, state_indices)
        kept.clear()
        kept.update({(slot, float(pool[0].sum())): pool[slot].copy() for slot in state_indices})
        return o, pool

    kept = {}
    failure = fla_verify.scenarios("simple_gla", prefill, cached, **SMALL).cases[-1]
    assert failure["status"] == "fail"
    assert failure["shrunk"].count(";") <= 4
    kept.clear()
    assert "fla_verify.scenarios('simple_gla', prefill=prefill, decode=cached" in failure["replay"]


def test_a_mutant_shrinks_to_the_steps_that_show_it(built, tmp_path):
    built("lib/libfla_verify_serving_mutants.so")
    finished = run("scenarios", "gdn", "--impl", "mutant:stale-slot", "--json", tmp_path / "r.json")
    assert finished.returncode == 1
    failure = json.loads((tmp_path / "r.json").read_text())["cases"][-1]
    assert re.fullmatch(r"admit (\d); prefill \1:1 \(seed 0\)", failure["shrunk"])
    assert "has_initial_state ignored" in failure["cause"]
    assert run(*shlex.split(failure["replay"])[1:]).returncode == 1


@pytest.mark.parametrize(
    "keys",
    ["T=70 return_intermediate_states=true gate=edge", "T=8 output_token_states=true gate=weak beta=edges"],
)
def test_a_state_that_is_rounded_after_each_token_is_also_stored_so(keys, built):
    case = f"gdn K=16 V=16 dtype=fp32 state_dtype=bf16 round_each_token=true {keys}"
    assert run("check", "--impl", built("lib/libfla_verify_controls.so"), "--case", case).returncode == 0


def test_the_control_passes_every_kind_of_step(built):
    finished = run("scenarios", "gdn", "--impl", built("lib/libfla_verify_controls.so"), "--count", "6")
    assert finished.returncode == 0
    assert "Never judged" not in finished.stdout


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("admit 0; decode 0", "the step 'decode 0'"),
        ("admit 0; prefil 0:1", "prefill"),
        ("admit 9", "seats go from 0 to 3"),
        ("admit 0; prefill 0:1; draft 0:2/3", "draft 0:3/2"),
        ("admit 0", "call no kernel"),
    ],
)
def test_bad_steps_are_explained(steps, message):
    with pytest.raises(fla_verify.InputError, match=message):
        fla_verify.scenarios("gdn", "cpu", steps=steps)


def test_a_plugin_sees_no_feature_that_it_does_not_list(built):
    plugin = built("lib/libfla_verify_unmutated.so")
    report = fla_verify.check("gdn", plugin, cases="T=1 state_dtype=bf16", grads=False)
    assert report.verdict == "inconclusive"
    assert "does not list state_dtype" in str(report)
