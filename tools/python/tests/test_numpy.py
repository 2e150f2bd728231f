"""Binding, declarations and errors, which need no framework."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import fla_verify
import numpy as np
import pytest

SMALL = "T=5 H=2 K=4 V=3"


def simple_gla(query, key, value, g, scale=None, h0=None):
    batch, tokens, heads, width = value.shape
    query, key = (np.repeat(x, heads // x.shape[2], axis=2).astype(float) for x in (query, key))
    state = np.zeros((batch, heads, key.shape[3], width)) if h0 is None else h0.astype(float)
    o = np.zeros(value.shape)
    for t in range(tokens):
        decay = np.exp(g[:, t, :, None, None].astype(float))
        state = decay * state + key[:, t, :, :, None] * value[:, t, :, None, :]
        o[:, t] = np.einsum("bhk,bhkv->bhv", query[:, t], state) * (scale or key.shape[3] ** -0.5)
    return o, state


def check(kernel, keys="", **settings):
    return fla_verify.check(
        "simple_gla", kernel, cases=f"{SMALL} {keys}", **{"grads": False, "no_shrink": True} | settings
    )


def statuses(report):
    return {tensor["name"]: tensor["status"] for tensor in report.cases[0]["tensors"]}


def test_a_right_function_passes_the_suite():
    report = fla_verify.check("simple_gla", simple_gla, grads=False, K=8, V=8)
    report.assert_ok()
    assert {case["status"] for case in report.cases} == {"pass", "skipped"}


def test_fuzzing_shrinks_a_fault_to_a_call_that_replays_it():
    def forgetful(q, k, v, g, initial_state=None):
        return simple_gla(q, k, v, g, h0=initial_state if q.shape[1] < 7 else None)

    report = fla_verify.fuzz("simple_gla", forgetful, cases=30, grads=False, fail_fast=True, K=4, V=4)
    failure = next(case for case in report.cases if case["status"] == "fail")
    assert "T=7" in failure["shrunk"]
    assert eval(failure["replay"]).verdict == "fail"
    with pytest.raises(AssertionError, match="final_state"):
        report.assert_ok()


def test_a_flag_swallowed_by_kwargs_fails_until_it_is_declared():
    def swallowing(q, k, v, g, h0=None, **kwargs):
        return simple_gla(q, k, v, g, h0=h0)

    assert check(swallowing, laws="none").ok
    report = check(swallowing, "use_q_l2norm=true")
    assert report.verdict == "fail"
    assert "use_q_l2norm" in report.cases[0]["printed"]
    assert check(swallowing, "use_q_l2norm=true", unsupported="use_q_l2norm").verdict == "inconclusive"


def test_a_line_may_have_spaces_and_the_laws_may_be_an_empty_list():
    (case,) = fla_verify.check("simple_gla", simple_gla, cases="T = 3 K=4", grads=False, laws=[]).cases
    assert (case["status"], case.get("checks")) == ("pass", None)
    assert "T=3" in case["case"]


def test_what_has_no_parameter_is_skipped():
    report = check(simple_gla, "use_k_l2norm=true")
    assert report.verdict == "inconclusive"
    assert "no parameter for use_k_l2norm" in str(report)


def test_gradients_are_required_unless_declared():
    assert "gives no gradients" in str(check(simple_gla, grads=True))
    assert statuses(check(simple_gla, grads=True, backward=False))["dq"] == "skipped"


def test_a_declared_backward_is_judged():
    def backward(query, key, value, g, h0, do):
        basis = np.eye(query.shape[3])
        columns = [simple_gla(np.broadcast_to(e, query.shape), key, value, g, h0=h0)[0] for e in basis]
        return {"dq": np.stack([(column * do).sum(-1) for column in columns], -1)}

    settings = {"grads": True, "backward": backward, "laws": "none"}
    report = check(simple_gla, "without=dfinal_state", **settings)
    assert (statuses(report)["dq"], statuses(report)["dk"]) == ("pass", "fail")
    assert check(simple_gla, "without=dfinal_state", omit=["dk", "dv", "dg", "dinitial_state"], **settings).ok


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, state: (o[:, :, :1], state), "o has shape [1, 5, 1, 3]"),
        (lambda o, state: (o, state.astype(np.float16)), "final_state has type fp16"),
        (lambda o, state: o, "did not return final_state"),
        (lambda o, state: ("o", state), "o is a str"),
        (lambda o, state: 1 / 0, "ZeroDivisionError"),
        (lambda o, state: sys.exit(3), "SystemExit"),
    ],
)
def test_a_bad_answer_is_named(change, message):
    report = check(lambda q, k, v, g, h0, output_final_state: change(*simple_gla(q, k, v, g, h0=h0)))
    assert report.verdict == "fail"
    assert message in report.to_json()


def test_results_may_come_by_name():
    assert check(
        lambda q, k, v, g, h0: dict(zip(("out", "ht"), simple_gla(q, k, v, g, h0=h0), strict=True))
    ).ok


@pytest.mark.parametrize(
    "pack", [lambda o, state: {"o": o, "state": state}, lambda o, state: (o, None, state)]
)
def test_a_result_that_is_not_recognised_is_no_pass(pack):
    report = check(lambda q, k, v, g, h0: pack(*simple_gla(q, k, v, g, h0=h0)))
    assert report.verdict == "inconclusive"
    assert "went unused" in str(report)


def test_a_result_may_follow_the_arguments_but_not_the_sizes():
    def sometimes(q, k, v, g, h0=None):
        o, state = simple_gla(q, k, v, g, h0=h0)
        return o, (None if h0 is None or q.shape[1] % 2 else state)

    def run(*lines, **settings):
        return fla_verify.check("simple_gla", sometimes, cases=lines, grads=False, laws=[], K=4, **settings)

    assert "it returned final_state for" not in str(run("T=2", "T=2 without=initial_state"))
    for lines in [("T=2", "T=3"), ("T=3", "T=2")]:
        report = run(*lines, no_shrink=True)
        assert report.verdict == "fail"
        assert "it returned final_state for an output of shape [1, 2," in str(report)
    assert run("T=2", "T=3", omit="final_state").ok


def test_changing_an_input_fails():
    def in_place(q, k, v, g, h0):
        o, h0[:] = simple_gla(q, k, v, g, h0=h0)
        return o, h0

    assert "although it is an input" in check(in_place).to_json()


def test_inputs_stay_readable_after_the_run():
    kept = []
    check(lambda q, k, v, g, h0: kept.append(q) or simple_gla(q, k, v, g, h0=h0), "dtype=fp32")
    assert kept[0].tobytes()


def test_ctrl_c_ends_the_run(request):
    # A process started in the background inherits an ignored SIGINT, and Python then installs no handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        check(lambda q, k, v, g, h0: os.kill(os.getpid(), signal.SIGINT))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fla_verify.check("simple_gl", simple_gla), "did you mean 'simple_gla'"),
        (lambda: check(lambda x, y, z: x), "no parameter for q"),
        (lambda: check(lambda q, k, v, window: q), "'window' has no default"),
        (lambda: check(simple_gla, omit="dbeta"), "omit has the value 'dbeta'"),
        (lambda: check(simple_gla, dtyp="bf16"), "did you mean 'dtype'"),
        (lambda: check(simple_gla, jobs=2), "runs in this process"),
        (lambda: check(""), "--impl is followed by an empty value"),
        (lambda: check(simple_gla, known=""), "--known is followed by an empty value"),
        (lambda: check("cpu", omit="dq"), "are for Python functions"),
        (lambda: fla_verify.fuzz("simple_gla", simple_gla, cases=0), "cases"),
    ],
)
def test_a_mistake_gets_its_cause(call, message):
    with pytest.raises(fla_verify.InputError, match=message):
        call()


def test_a_file_gets_a_worker_that_survives_it(program, tmp_path):
    (tmp_path / "my kernel.py").write_text(
        "import ctypes, numpy\n"
        "def f(q, k, v, g, h0):\n"
        "    print('called')\n"
        "    return ctypes.string_at(0) if q.shape[1] > 2 else numpy.zeros(v.shape)\n"
    )
    words = ["--impl", "my kernel.py:f", "--forward-only", "--no-shrink", "--json", "r.json"]
    done = program("check", *words, "--case", "simple_gla T=3", "--case", "simple_gla T=2", cwd=tmp_path)
    cases = json.loads((tmp_path / "r.json").read_text())["cases"]
    assert done.returncode == 1
    assert [case["status"] for case in cases] == ["crash", "fail"]
    assert cases[0]["printed"] == "called\n"


HANGING = """
import os, signal, time, numpy

def hang():
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(60)

def f(q, k, v, g, h0):
    return hang() if q.shape[1] == 3 else numpy.zeros(v.shape)
"""


@pytest.mark.parametrize(
    ("source", "lengths", "code", "found"),
    [
        (HANGING, [3, 2], 3, ["skipped"]),
        (HANGING, [2, 3], 1, ["fail", "skipped"]),
        (HANGING + "hang()", [2], 3, []),
    ],
    ids=["call", "later call", "import"],
)
def test_ctrl_c_abandons_a_hang_and_writes_the_report(program, tmp_path, source, lengths, code, found):
    (tmp_path / "k.py").write_text(source)
    words = ["--impl", "k.py:f", "--forward-only", "--timeout", "30s", "--json", "r.json"]
    done = program("check", *words, *(f"--case=simple_gla T={n}" for n in lengths), cwd=tmp_path)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (done.returncode, report["incomplete"]) == (code, "interrupted")
    assert [case["status"] for case in report["cases"]] == found


def test_an_importable_name_is_found_as_the_caller_finds_it():
    assert check(f"{__name__}:simple_gla").ok


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.py:f", "there is no file"),
        ("math:sqr", "did you mean 'sqrt'"),
        ("math:sqrt", "which operator"),
    ],
)
def test_a_bad_name_is_a_usage_error(program, name, message):
    done = program("check", "--impl", name)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_python_without_numpy_is_named(program, monkeypatch, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')  # which hides the installed packages
    python.chmod(0o755)
    monkeypatch.setenv("FLA_VERIFY_PYTHON", str(python))
    done = program("check", "--impl", "mine:gated_delta_rule")
    assert done.returncode == 3
    assert "No module named 'numpy'. Name another Python in FLA_VERIFY_PYTHON." in done.stderr + done.stdout


def test_importing_the_package_imports_no_framework():
    code = "import sys, fla_verify; sys.exit(bool({'torch', 'jax'} & set(sys.modules)))"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(fla_verify.__file__).parents[1]).returncode == 0
    )


def test_a_state_in_the_wrong_slot_fails_and_the_slot_is_named():
    written = []

    def kernel(q, k, v, g, h0, state_indices):
        o, state = simple_gla(q, k, v, g, h0=h0[state_indices])
        written.append((state_indices[0] + 1) % len(h0))
        h0[written[-1]] = state[0]
        return o, h0

    report = fla_verify.check(
        "simple_gla", kernel, cases="T=32 H=2 HV=4 K=8 V=8 with=state_indices layout=far", no_shrink=True
    )
    assert report.verdict == "fail"
    assert f"slot {written[0]} of the pool" in str(report)
