"""A Triton kernel that is wrong in one configuration. Without a GPU, Triton's interpreter runs it."""

import json
import shlex

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

KERNEL = """
import fla_verify, torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": n}) for n in (1024, 2048, 4096)], key=["V"])
@triton.jit
def scale_kernel(x, y, count, scale, V: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < count) * scale
    tl.store(y + at, values * 2 if BLOCK == WRONG else values, mask=at < count)

@fla_verify.declare(op="simple_gla", dtypes=["fp32"], omit=["final_state"], limits=["HV=H"])
def kernel(q, k, v, g=None, scale=None):
    sums = torch.zeros_like(q[..., 0]).double() if g is None else g.double().cumsum(1)
    sums = sums.transpose(1, 2)
    decay = (sums[..., None] - sums[..., None, :]).exp().tril()
    scores = torch.einsum("bthk,bshk->bhts", q.double(), k.double()) * decay
    x = torch.einsum("bhts,bshv->bthv", scores, v.double()).float().contiguous()
    y, count = torch.empty_like(x), x.numel()
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scale_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, y, count, scale, v.shape[-1])
    return y
"""
CASE = "--case", "simple_gla T=20 H=1 K=16 V=16 dtype=fp32 without=initial_state"


@pytest.fixture
def check(program, tmp_path, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")

    def run(wrong, *words):
        (tmp_path / "scaled.py").write_text(KERNEL.replace("WRONG", str(wrong)))
        flags = "--impl", "scaled.py:kernel", "--forward-only", "--jobs", "1", "--json", "report.json"
        finished = program("check", *flags, *words, cwd=tmp_path)
        assert finished.returncode != 2, finished.stderr
        return json.loads((tmp_path / "report.json").read_text())

    return run


def test_each_configuration_is_judged_and_the_wrong_one_named(check):
    report = check(4096, *CASE, "--autotune", "each", "--no-shrink")
    [failure] = [case for case in report["cases"] if case["status"] == "fail"]
    assert failure["configuration"].startswith("scale_kernel: BLOCK=4096,")
    replay = shlex.split(failure["replay"])
    assert check(4096, "--no-shrink", *replay[replay.index("--autotune") :])["verdict"] == "fail"


def test_the_suite_spreads_over_the_configurations(check):
    report = check(2048, "simple_gla", "--fail-fast", "--no-shrink", "--laws", "none")
    assert report["cases"][-1]["configuration"].startswith("scale_kernel: BLOCK=2048,")


def test_a_right_kernel_passes_under_all(check):
    report = check(0, *CASE, "--autotune", "each")
    assert report["verdict"] == "pass"
    assert "Judged 3 of the 3 configurations of 1 autotuned kernel." in report["notes"]
