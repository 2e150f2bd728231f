"""Binding never guesses: unknown names, the means to map them, and declarations without a decorator."""

import collections
import dataclasses
import json
import shlex

import fla_verify
import numpy as np
import pytest
from test_numpy import SMALL, check, simple_gla, statuses


def renamed(q, k, v, decay=None, s0=None):
    return simple_gla(q, k, v, np.zeros(v.shape[:3]) if decay is None else decay, h0=s0)


def wrong_sign(q, k, v, decay=None, s0=None):
    return renamed(q, k, v, -decay, s0)


def ungated(q, k, v, initial_state=None):
    return renamed(q, k, v, None, initial_state)


def with_an_extra(q, k, v, g, h0):
    o, state = simple_gla(q, k, v, g, h0=h0)
    return {"y": o, "last": state, "steps": [state * np.nan], "count": np.arange(3)}


NAMES = {"decay": "g", "s0": "initial_state"}


def test_an_unknown_gate_is_an_error_until_it_is_mapped():
    with pytest.raises(
        fla_verify.InputError, match=r"(?s)for g and initial_state.*--names decay=g,s0=initial_state"
    ):
        check(wrong_sign)
    report = check(wrong_sign, names=NAMES)
    assert statuses(report)["o"] == "fail"
    assert eval(report.cases[0]["replay"]).verdict == "fail"
    assert set(statuses(check(renamed, names=NAMES)).values()) == {"pass"}


def test_a_missing_gate_is_an_error_unless_the_user_says_so():
    with pytest.raises(fla_verify.InputError, match="--declare unsupported=g"):
        check(ungated)
    with pytest.raises(fla_verify.InputError, match="no parameter for g"):
        check(renamed, names={"decay": None, "s0": "h0"})
    assert check(ungated, "without=g").ok
    assert fla_verify.check("simple_gla", ungated, grads=False, unsupported="g", laws="none", K=4, V=4).ok


def test_a_limit_also_says_that_there_is_no_gate():
    assert fla_verify.check("simple_gla", ungated, grads=False, limits=["without=g", "K=4 V=4 T<=70"]).ok


def test_a_missing_beta_is_an_error():
    with pytest.raises(fla_verify.InputError, match="no parameter for beta"):
        fla_verify.check("gdn", simple_gla, cases=SMALL, grads=False)


@pytest.mark.parametrize(
    ("keys", "tensor"), [("lengths=2,3", "cu_seqlens"), ("with=state_indices", "state_indices")]
)
def test_any_unknown_parameter_that_could_be_a_lacking_tensor_is_an_error(keys, tensor):
    def kernel(q, k, v, g, h0=None, table=None):
        return simple_gla(q, k, v, g, h0=h0)

    with pytest.raises(fla_verify.InputError, match=f"--names table={tensor}"):
        check(kernel, keys)
    assert f"no parameter for {tensor}" in check(kernel, keys, names={"table": None}).to_json()
    assert f"{tensor} is declared unsupported" in check(kernel, keys, unsupported=tensor).to_json()


def test_a_scale_under_another_name_is_an_error_until_it_is_mapped():
    def ignores_it(q, k, v, g, h0=None, softmax_scale: float | None = None):
        return simple_gla(q, k, v, g, h0=h0)

    with pytest.raises(fla_verify.InputError, match="--names softmax_scale=scale"):
        check(ignores_it)
    assert check(ignores_it, "scale=0.05", names={"softmax_scale": "scale"}).verdict == "fail"
    assert check(ignores_it, names={"softmax_scale": None}).ok


def test_the_suggested_names_are_the_likely_ones():
    with pytest.raises(fla_verify.InputError, match="--names log_a=g,lr=beta,s0=initial_state "):
        fla_verify.check(
            "gdn", lambda q, k, v, log_a=None, lr=None, s0=None: None, cases="with=A_log", framework="numpy"
        )
    with pytest.raises(fla_verify.InputError, match="--names last_state=initial_state,decay=g "):
        check(lambda q, k, v, last_state=None, decay=None: renamed(q, k, v))


def test_kwargs_do_not_hide_an_unknown_parameter():
    with pytest.raises(fla_verify.InputError, match="decay=g"):
        check(lambda q, k, v, decay=None, **rest: renamed(q, k, v))


def test_a_parameter_that_is_plainly_no_tensor_needs_no_name():
    def kernel(q, k, v, g, h0=None, tile: int | None = None, warps=4, cu_seqlens_cpu=None, beta=None):
        return simple_gla(q, k, v, g, h0=h0)

    assert "no parameter for cu_seqlens" in check(kernel, "lengths=2,3").to_json()


def test_two_aliases_of_one_tensor_are_not_chosen_between():
    def kernel(q, k, v, h0, a=None, gate=None):
        return simple_gla(q, k, v, a, h0=h0)

    with pytest.raises(fla_verify.InputError, match="gate and a could each be g"):
        check(kernel)
    assert check(kernel, names={"a": "g"}).ok


def test_a_declared_name_outranks_the_operators_own():
    assert check(lambda q, v, k, g, h0: simple_gla(q, v, k, g, h0=h0), names={"k": "v", "v": "k"}).ok


def test_results_are_mapped_or_dismissed():
    def judged(**names):
        report = check(with_an_extra, names={"y": "o"} | names)
        return {name for name, status in statuses(report).items() if status == "pass"}, report

    assert judged()[0] == {"o"}
    assert judged()[1].verdict == "inconclusive"
    assert "key 'steps' went unused" in str(judged(last="final_state")[1])
    passed, report = judged(last="final_state", steps=None)
    assert passed == {"o", "final_state"}
    report.assert_ok()


def test_a_tuple_is_read_by_its_fields_or_by_declared_positions():
    def reversed_as(pack):
        return lambda q, k, v, g, h0: pack(*simple_gla(q, k, v, g, h0=h0)[::-1])

    assert check(reversed_as(collections.namedtuple("Result", "ht out"))).ok
    assert check(reversed_as(lambda *members: members), names={0: "final_state"}).ok


def test_a_state_that_was_not_asked_for_is_no_unknown_result():
    assert check(simple_gla, "output_final_state=false").ok


def test_an_output_that_is_not_returned_is_no_pass_unless_declared():
    def kernel(q, k, v, g, h0):
        return simple_gla(q, k, v, g, h0=h0)[0]

    assert check(kernel).verdict == "inconclusive"
    assert check(kernel, omit="final_state").ok


def test_a_state_that_only_a_law_asks_for_is_not_missed():
    def kernel(q, k, v, g):
        return simple_gla(q, k, v, g, h0=None)[0]

    case = f"{SMALL} without=initial_state output_final_state=false"
    fla_verify.check("simple_gla", kernel, cases=[case], grads=False).assert_ok()


def test_the_verdict_names_the_calls_for_which_a_state_is_not_returned():
    def kernel(q, k, v, g, h0=None):
        o, state = simple_gla(q, k, v, g, h0=h0)
        return o if h0 is None else (o, state)

    report = fla_verify.check(
        "simple_gla", kernel, cases=[SMALL, f"{SMALL} without=initial_state"], grads=False
    )
    report.assert_ok()
    assert "final_state for calls without initial_state (the kernel did not return it)" in str(report)


def test_floats_inside_a_dataclass_are_an_unknown_result():
    cache = dataclasses.make_dataclass("Cache", ["steps"])

    def with_cache(steps):
        return lambda q, k, v, g, h0: (*simple_gla(q, k, v, g, h0=h0), cache(steps))

    assert check(with_cache(np.full(3, np.nan))).verdict == "inconclusive"
    assert check(with_cache(3)).ok


def test_gradcheck_does_not_pass_a_kernel_without_a_backward(program):
    words = ["--impl", f"{__file__}:simple_gla", "--declare=backward=false", "--declare=limits=K=4 V=4 T<=2"]
    done = program("gradcheck", "simple_gla", *words)
    assert done.returncode == 3
    assert "gave no gradient of simple_gla" in done.stdout


def test_a_required_tensor_that_the_case_lacks_follows_the_convention():
    seen = {}

    def kernel(q, k, v, g, initial_state):
        seen.update(g=g, shape=initial_state.shape)
        o, state = simple_gla(q, k, v, np.log(g), h0=initial_state.swapaxes(2, 3))
        return o, state.swapaxes(2, 3)

    report = check(kernel, "without=g,initial_state", convention="state=vk,gate=linear")
    assert seen["shape"] == (1, 2, 3, 4)
    assert (seen["g"] == 1).all()
    report.assert_ok()


@pytest.mark.parametrize(
    ("declared", "dtype", "judged"),
    [
        ("tf32", "fp32", "tf32"),
        ("tf32", "fp16", "tf32"),
        ("tf32", "bf16", "bf16"),
        ("fp16", "bf16", "bf16"),
        ("fp32", "bf16", "fp32"),
        ("fp32", "fp16", "fp32"),
    ],
)
def test_the_declared_precision_holds(declared, dtype, judged):
    assert check(simple_gla, f"dtype={dtype}", precision=declared).cases[0]["precision"] == judged


def test_a_claim_of_fp32_catches_a_rounded_intermediate():
    def kernel(q, k, v, g, h0):
        return simple_gla(q, k, v, g.astype(np.float16), h0=h0)

    assert check(kernel).ok
    assert check(kernel, precision="fp32").verdict == "fail"


def test_flags_declare_for_a_function_that_is_not_decorated_and_the_replay_keeps_them(program, tmp_path):
    words = ["check", "--case", f"simple_gla {SMALL}", "--no-shrink", "--names", "decay=g", "--names=s0=h0"]
    words += ["--declare", "backward=false", "--declare", "framework=numpy"]
    assert program(*words, "--impl", f"{__file__}:renamed").returncode == 0
    assert program(*words, "--impl", f"{__file__}:wrong_sign", "--json", tmp_path / "r.json").returncode == 1
    replay = json.loads((tmp_path / "r.json").read_text())["cases"][0]["replay"]
    assert "--declare backward=false" in replay
    assert program(*shlex.split(replay)[1:], "--no-shrink").returncode == 1


def test_a_worker_reports_an_unknown_gate_as_a_usage_error(program):
    done = program("check", "simple_gla", "--impl", f"{__file__}:wrong_sign", "--forward-only", "-j2")
    assert done.returncode == 2
    assert "decay=g" in done.stderr


def test_keywords_declare_for_a_name():
    assert check(f"{__name__}:renamed", names=NAMES, backward=False, grads=True, dtypes=["bf16", "fp32"]).ok


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--declare=omits=o", "did you mean 'omit'"),
        ("--declare=omit", "has no value"),
        ("--declare=backward=no", "backward has the value 'no'"),
        ("--names=decay", "pairs each"),
        ("--names=g=decay", "--names decay=g"),
        ("--names=decay=gg", "the name for decay"),
        ("--names=decays=g", "did you mean 'decay'"),
    ],
)
def test_a_bad_declaration_gets_its_cause(program, flag, message):
    done = program("check", "simple_gla", "--impl", f"{__file__}:renamed", flag)
    assert done.returncode == 2
    assert message in done.stderr


def test_gradcheck_does_not_pass_a_given_case_that_was_skipped(program, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "step.py").write_text(
        "import torch\n"
        "def kernel(q, k, v, g, scale):\n"
        "    state = k[:, 0, :, :, None].double() * v[:, 0, :, None, :]\n"
        "    return (scale * q.double()[..., None] * state[:, None]).sum(-2)\n"
    )
    words = ["gradcheck", "--impl", f"{tmp_path}/step.py:kernel", "--declare=limits=T<=1"]
    words += ["--declare=omit=final_state", "--case", "simple_gla T=1 K=4 V=4"]
    assert program(*words).returncode == 0
    done = program(*words, "--case", "simple_gla T=9 K=4 V=4")
    assert done.returncode == 3
    assert "T=9" in done.stdout.splitlines()[-1]
