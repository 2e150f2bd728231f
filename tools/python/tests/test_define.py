import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import fla_verify
import pytest
from fla_verify import InputError, check, define
from fla_verify.pytest_plugin import Case

torch = pytest.importorskip("torch")
import defined  # noqa: E402

HERE = Path(__file__).parent
RECORDED = HERE.parents[2] / "golden/recorded"
SMALL = {
    "attention": "T=20 H=2 HQ=4 K=16 V=16",
    "rms_norm": "T=9 B=2 D=20",
    "rope": "T=600 H=1 D=6",
    "product": "M=9 K=13 P=7",
}
each_device = pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])


def pair(name, fault=""):
    kernel = functools.partial(getattr(defined, f"{name}_kernel"), fault=fault)
    return getattr(defined, f"{name}_op"), kernel


def wrong_results(report):
    return {t["name"] for case in report.cases for t in case["tensors"] if t["status"] == "fail"}


@each_device
@pytest.mark.parametrize("name", SMALL)
def test_pytorchs_kernels_pass_in_three_types(name, device):
    lines = [f"{SMALL[name]} dtype={dtype}" for dtype in ("bf16", "fp16", "fp32")]
    check(*pair(name), cases=lines, device=device).assert_ok()


def test_a_fused_backward_may_recompute_its_weights_from_large_logits():
    line = "T=84 H=1 K=256 V=256 dtype=fp32 scale=0.3 causal=false values=large seed=4911"
    check(*pair("attention"), cases=line, device="cpu").assert_ok()


@each_device
@pytest.mark.parametrize(
    ("name", "fault", "line", "wrong"),
    [
        ("attention", "heads", "T=9 H=2 HQ=4 K=8 V=8", "out"),
        ("attention", "scale", "T=9 H=1 K=8 V=16", "out"),
        ("attention", "window", "T=70 H=1 K=8 V=8", "dv"),
        ("rms_norm", "padded", "T=9 D=13", "out"),
        ("rms_norm", "last_row", "T=9", "dweight"),
        ("rms_norm", "eps", "T=9 values=tiny", "out"),
        ("rope", "wraps", "T=600 H=1 D=6", "out"),
        ("rope", "bf16", "T=600 H=1 D=6", "out"),
        ("rope", "base", "T=70 H=1 base=5e5", "out"),
        ("product", "tail", "K=13", "out"),
        ("product", "strides", "M=130", "out"),
        ("product", "bf16", "dtype=fp32", "out"),
    ],
)
def test_a_planted_fault_is_caught(name, fault, line, wrong, device):
    assert wrong in wrong_results(check(*pair(name, fault), cases=line, no_shrink=True, device=device))


def test_the_suite_passes_a_product_and_fuzzing_shrinks_its_fault():
    check(*pair("product"), device="cpu").assert_ok()
    report = fla_verify.fuzz(*pair("product", "tail"), cases=20, fail_fast=True, device="cpu")
    failure = next(case for case in report.cases if case["status"] == "fail")
    assert {"M=1", "P=1"} <= set(failure["shrunk"].split())
    assert not eval(
        failure["replay"],
        {"fla_verify": fla_verify},
        dict(zip(["op", "kernel"], pair("product", "tail"), strict=True)),
    ).ok


def test_a_plain_reference_judges_packing_and_grouped_heads_as_the_built_in_operator_does():
    def built_in(q, k, v, g, beta, scale, initial_state, cu_seqlens=None):
        tensors = {"g": g, "beta": beta, "initial_state": initial_state, "cu_seqlens": cu_seqlens}
        return fla_verify.oracle("gdn", q, k, v, scale=scale, **tensors)

    op = define(
        defined.delta, q="B T H K", k="B T H K: unit", v="B T HV V", g="B T HV: log_decay",
        beta="B T HV: step", initial_state="B HV K V: state", scale=[None, 0.3],
        returns={"o": "B T HV V", "final_state": "B HV K V"},
    )  # fmt: skip
    report = check(op, built_in, cases="lengths=3,0,6 T=11 H=2 HV=4 K=5 V=6 dtype=fp32", device="cpu")
    report.assert_ok()
    assert {"causality", "split_and_resume", "grouped_equals_repeated", "linearity"} <= set(
        report.cases[0]["checks"]
    )


def test_only_the_laws_that_the_reference_keeps_are_assumed():
    delta, attention = (json.loads(op.spec) for op in (defined.delta_op, defined.attention_op))
    assert [i["neutral"] for i in delta["inputs"]] == [None, None, None, 0, 1, 0]
    assert [(o["causal"], o["resumes"]) for o in delta["outputs"]] == [(True, ""), (False, "initial_state")]
    assert (delta["quadratic"], attention["quadratic"], attention["outputs"][0]["causal"]) == (
        False,
        True,
        False,
    )


def test_a_loop_over_tokens_is_recognised():
    assert [json.loads(op.spec)["loops"] for op in (defined.delta_op, defined.attention_op)] == [True, False]


def test_the_truth_is_in_float64_whatever_the_reference_casts_to():
    def reference(x):
        y = torch.zeros(x.shape)
        y += x.bfloat16().float() * (torch.arange(1, x.shape[-1] + 1) / 3)
        return y

    def kernel(x):
        return x * (torch.arange(1, x.shape[-1] + 1, dtype=torch.float64) / 3)

    op = define(reference, x="B D", returns="B D")
    check(op, kernel, cases="dtype=fp64", device="cpu").assert_ok()
    assert (
        check(op, lambda x: reference(x).double(), cases="dtype=fp64", device="cpu", no_shrink=True).verdict
        == "fail"
    )


@pytest.mark.parametrize("grads", [True, False])
def test_a_product_of_positions_and_frequencies_is_not_rounded(grads):
    def reference(x):
        return (
            x * (torch.arange(x.shape[1]).float()[:, None] @ torch.linspace(0.1, 1, x.shape[2])[None]).cos()
        )

    op = define(reference, x="B T D", returns="B T D")
    check(op, reference, cases="T=600 D=4", grads=grads, device="cpu").assert_ok()


def test_noisy_runs_share_a_call_although_the_batch_shares_a_weight():
    heads = []

    def reference(x, weight):
        heads.append(x.shape[2])
        return (x * weight).cumsum(1)

    op = define(reference, x="B T H D", weight="H D", returns="B T H D")
    heads.clear()
    check(op, lambda x, weight: (x * weight).cumsum(1), cases="T=9", laws=[], device="cpu").assert_ok()
    assert heads[:3] == [1, 3, 1]  # the exact run, those with keyed noise, and the independent one


def test_a_tensor_that_the_operator_normalises_gets_rows_of_any_length():
    def reference(k, normalise=False):
        return k * (k.square().sum(-1, keepdim=True) + 1e-6).rsqrt() if normalise else k

    op = define(reference, k="B T K: unit unless normalise", normalise=[False, True], returns="B T K")
    report = check(
        op, lambda k, normalise: k * 1, cases=["T=9", "T=9 normalise=true"], device="cpu", no_shrink=True
    )
    assert [case["status"] for case in report.cases] == ["pass", "fail"]


def test_a_name_can_be_defined_again_and_the_built_in_operator_comes_back():
    for axes in ("B D", "M K"):
        op = define(lambda x: x.tanh(), name="gla", x=axes, returns=axes)
        assert check(op, lambda x: x.sin(), cases="seed=1", device="cpu", no_shrink=True).verdict == "fail"
    check("gla", "cpu", cases="T=3 K=4 V=4").assert_ok()


def test_a_worker_reaches_a_reference_that_has_no_file():
    check(define(lambda x: x.tanh(), x="B D", returns="B D"), "oracle", cases="B=3").assert_ok()


def test_starting_a_reference_is_no_hang_of_the_oracle(program):
    words = ["--impl", "oracle", "--timeout", "1s", "--case", "product M=2 K=2 P=2"]
    finished = program("check", f"{HERE / 'defined.py'}:product_op", *words)
    assert finished.returncode == 0, finished


@pytest.mark.parametrize(
    ("reference", "described", "cause"),
    [
        (lambda x: x, {"x": "B T D: gate"}, "'gate' has no meaning"),
        (lambda x: x, {"x": "B H T D"}, "T cannot stand there"),
        (lambda x, w: x, {}, "parameter w is not described"),
        (lambda x: x, {"y": "D"}, "neither a parameter"),
        (lambda x, distinct: x, {"distinct": [1, 2]}, "already have a key"),
        (lambda x: x, {"T": [64]}, "limits=["),
        (lambda x, y: x, {"y": "B T: int64"}, "index below V"),
        (lambda x, y: x, {"y": "B T: index below V"}, "neither a whole number"),
        (lambda x, y: x, {"y": "D: index below D"}, "every index starts with B T"),
        (lambda x: {"out": x, "more": x}, {}, "returns 2 results"),
        (lambda x, causal: x, {"causal": [True]}, "tried both ways"),
        (lambda x: x.mT, {}, "has shape [2, 3, 7], but B T D is [2, 7, 3]"),
        (lambda x: (x, x), {}, "returns 2 results"),
        (lambda x: x - x.mean(0), {}, "one entry of B"),
        (lambda x: x.log(), {}, "not finite"),
        (lambda x: x + torch.rand_like(x), {}, "differs between equal calls"),
        (lambda x: x.detach(), {}, "no gradient"),
        (lambda x: x.exp().add_(1), {}, "autograd says"),
        (lambda x: x @ x, {}, "test_define.py:"),
    ],
)
def test_a_mistake_in_a_definition_is_named(reference, described, cause):
    with pytest.raises(InputError) as raised:
        define(reference, **{"x": "B T D", "returns": "B T D", **described})
    assert cause in str(raised.value)


def test_a_reference_that_fails_on_a_case_gives_no_verdict():
    op = define(lambda x: x if x.shape[1] < 20 else 1 / 0, x="B T D", returns="B T D")
    with pytest.raises(InputError, match="ZeroDivisionError"):
        check(op, lambda x: x.clone(), cases="T=30", device="cpu")


def test_a_proposal_is_a_definition():
    q, k, v = torch.randn(2, 7, 3, 16), torch.randn(2, 7, 3, 16), torch.randn(2, 7, 3, 10)
    tensors = q, k / k.norm(dim=-1, keepdim=True), v, -torch.rand(2, 7, 3), torch.rand(2, 7, 3)
    text = fla_verify.propose(defined.delta, *tensors, initial_state=torch.randn(2, 3, 16, 10))
    spec = json.loads(eval(text, {"fla_verify": fla_verify, "delta": defined.delta}).spec)
    assert [i["role"] for i in spec["inputs"]] == ["query", "unit", "value", "log_decay", "step", "state"]
    assert spec["outputs"][1]["resumes"] == "initial_state"
    assert spec["outputs"][1]["when"] == "output_final_state"
    with pytest.raises(InputError, match="size of its own"):
        fla_verify.propose(defined.rope, torch.randn(2, 4, 4, 8))


def test_the_command_line_takes_a_file_and_repeats_it_in_replays(program, tmp_path):
    op = f"{HERE / 'defined.py'}:delta_op"
    words = [
        "--impl",
        "mutant:head-mapping",
        "--case",
        "gated_delta_rule T=3 H=2 HV=4 K=8 V=8",
        "--no-shrink",
    ]
    assert program("check", op, *words, "--json", tmp_path / "r.json").returncode == 1
    assert f"--define {op}" in json.loads((tmp_path / "r.json").read_text())["cases"][0]["replay"]


def test_bench_times_an_operator_without_heads_and_its_replay_names_the_definition(program, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import fla_verify, torch\n"
        "op = fla_verify.define(lambda x: x.tanh(), name='squash', x='B D', returns='B D')\n"
        "def kernel(x): return x.sin()\n"
    )
    words = ["--impl", "mine.py:kernel", "--declare", "device=cpu", "--against", "oracle", "--json", "r.json"]
    assert program("bench", "mine.py:op", *words, cwd=tmp_path).returncode == 1
    assert "--define mine.py:op" in json.loads((tmp_path / "r.json").read_text())["cases"][0]["replay"]


def test_runs_merge_into_one_page(program, tmp_path):
    for size in (3, 5):
        report = check(*pair("product"), cases=f"M={size}", device="cpu")
        (tmp_path / f"{size}.json").write_text(report.to_json())
    op = f"{HERE / 'defined.py'}:product_op"
    finished = program("merge", "--define", op, "3.json", "5.json", "--html", "all.html", cwd=tmp_path)
    assert finished.returncode == 0, finished
    assert "2 cases passed" in (tmp_path / "all.html").read_text()


def test_a_gates_gradient_need_not_cancel_exactly(built):
    control = built("lib/libfla_verify_unmutated.so")
    check(defined.delta_op, control, cases="T=1 H=1 K=2 V=1 without=initial_state").assert_ok()


def test_a_chunked_kernel_may_keep_the_errors_that_a_loop_erases(built):
    line = "T=40 H=1 K=16 V=16 dtype=fp16 keys=basis beta=one without=do"
    chunked = f"{built('lib/libfla_verify_emulated.so')}:chunk"
    check(defined.delta_op, chunked, cases=line, laws=[]).assert_ok()
    line = "T=64 H=1 K=16 V=16 dtype=fp16 gate=weak keys=runs beta=near_one"
    assert "o" in wrong_results(
        check(defined.delta_op, "mutant:unstable-inverse", cases=line, no_shrink=True)
    )


def test_a_recording_of_a_gpu_kernel_passes(program):
    finished = program(
        "compare",
        "--define",
        f"{HERE / 'defined.py'}:delta_op",
        RECORDED / "pass/gdn-d32-steep-40.safetensors",
    )
    assert finished.returncode == 0, finished


def test_the_plugin_makes_an_item_of_each_case(tmp_path):
    (tmp_path / "test_gla.py").write_text(
        "import pytest\n"
        "@pytest.mark.fla_verify(op='gdn', limits=['K=8'], V=8, no_shrink=True)\n"
        "def test_it(fla_case):\n"
        "    fla_case.check('mutant:head-mapping')\n"
    )
    words = [
        "-m",
        "pytest",
        "-p",
        "fla_verify.pytest_plugin",
        "-q",
        "-n",
        "2",
        "-k",
        "(T:63 or T:33) and not seed",
    ]
    environment = {**os.environ, "PYTHONPATH": str(Path(fla_verify.__file__).parents[1])}
    output = subprocess.run(
        [sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
    ).stdout
    assert "1 failed, 1 passed" in output, output
    assert "fla-verify check" in output


def test_a_kernel_cannot_pass_the_plugins_items_by_declining():
    def kernel(a, b):
        raise fla_verify.Unsupported("never")

    with pytest.raises(pytest.skip.Exception, match="never"):
        Case(defined.product_op, "product M=3", {"device": "cpu"}).check(kernel)
    with pytest.raises(AssertionError, match="inconclusive"):
        Case(defined.product_op, None, {"device": "cpu"}).check(kernel)
