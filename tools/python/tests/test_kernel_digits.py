"""Our kernels' relative error where digits are easily lost: gate gradients, and the ends of fp16's range.

The limits here do not come from the noise model, so a mistake that it shared with a kernel would still show.
"""

import fla_verify
import pytest

torch = pytest.importorskip("torch")

from fla_verify import _operators, ops  # noqa: E402
from torch.nn.functional import logsigmoid, normalize  # noqa: E402

RECURRENCES = ["gated_oja_rule", "delta_rule", "gated_delta_rule", "kda", "simple_gla", "gla"]
GATED = [op for op in RECURRENCES if op != "delta_rule"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=needs_gpu)])
def device(request, built, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setattr(_operators, "host_library", str(built("lib/libfla_verify_emulated.so")))
    return "cuda" if request.param == "cuda" else "cpu"


def gate_of(op):
    return "gv" if op == "gated_oja_rule" else "g"


def recurrence(op, T=140, H=1, K=32, V=80):
    """Inputs and cotangents near 1. The addresses, which are v for Oja and else k, have unit length."""
    torch.manual_seed(0)
    sizes = {"q": K, "k": K, "v": V, "do": V}
    x = {name: torch.randn(1, T, H, size) for name, size in sizes.items()}
    x |= {name: torch.randn(1, H, K, V) for name in ("initial_state", "dfinal_state")}
    address = "v" if op == "gated_oja_rule" else "k"
    x[address] = normalize(x[address], dim=-1) * 0.99
    if op in GATED:
        channels = {"gated_oja_rule": (V,), "kda": (K,), "gla": (K,)}.get(op, ())
        x[gate_of(op)] = logsigmoid(torch.randn(1, T, H, *channels)) / 16
    if "gla" not in op:
        x["beta"] = torch.rand(1, T, H)
    return x


def results(function, x, dtype, device, wide=False, **options):
    def prepared(name):
        stored = x[name].to(dtype if name in ("q", "k", "v", "do") else torch.float32)
        return stored.double() if wide else stored.to(device)

    inputs = {name: prepared(name).requires_grad_() for name in x if name not in ("do", "dfinal_state")}
    names = ["o", "final_state"] if "dfinal_state" in x else ["o"]
    outputs = function(**inputs, **options)[: len(names)]
    gradients = torch.autograd.grad(outputs, list(inputs.values()), [prepared(f"d{name}") for name in names])
    found = zip([*names, *(f"d{name}" for name in inputs)], [*outputs, *gradients], strict=True)
    return {name: tensor.detach().double().cpu() for name, tensor in found}


def ours_and_exact(op, x, dtype, device):
    def oracle(**arguments):
        if op == "kda" and "dt_bias" in arguments:
            arguments["dt_bias"] = arguments["dt_bias"].view(x["g"].shape[2:])
        return fla_verify.oracle(op, **arguments)

    if op == "path_attn":
        ours = results(ops.parallel_path_attn, x, dtype, device)
    else:
        raw = {"use_gate_in_kernel": True} if "A_log" in x else {}
        ours = results(getattr(ops, f"chunk_{op}"), x, dtype, device, output_final_state=True, **raw)
    return ours, results(oracle, x, dtype, device, wide=True)


def error(got, exact):
    return float((got - exact).norm() / exact.norm())


def path(T=200, K=32):
    torch.manual_seed(0)
    x = {name: torch.randn(1, T, 2 if name in ("q", "do") else 1, K) for name in ("q", "k", "v", "w", "do")}
    return x | {"w": normalize(x["w"], dim=-1), "beta": torch.rand(1, T, 1), "g": -torch.rand(1, T, 2) / 16}


@pytest.mark.parametrize("op", [*GATED, "path_attn"])
@pytest.mark.parametrize("gates", ["weak", "steep", "all near -12"])
def test_gate_gradients_keep_their_digits(device, op, gates):
    x, g = path() if op == "path_attn" else recurrence(op), gate_of(op)
    x[g] = {"weak": x[g], "steep": 160 * x[g], "all near -12": x[g] - 12}[gates]
    ours, exact = ours_and_exact(op, x, torch.bfloat16, device)
    assert error(ours[f"d{g}"], exact[f"d{g}"]) < 0.006


@pytest.mark.parametrize("op", ["gated_oja_rule", "kda", "gla"])
def test_each_tokens_channel_gates_have_a_gradient_of_their_own_size(device, op):
    x, g = recurrence(op), gate_of(op)
    x[g][:, 3::7] -= 40
    ours, exact = ours_and_exact(op, x, torch.bfloat16, device)
    assert error(ours[f"d{g}"][:, 3::7], exact[f"d{g}"][:, 3::7]) < 0.006


@pytest.mark.parametrize("op", ["gated_oja_rule", "kda", "gla"])
@pytest.mark.parametrize("size", [2.0**-80, 2.0**24])
def test_the_steepest_anchored_gates_leave_cotangents_a_wide_range(device, op, size):
    x = scaled(op, recurrence(op), do=size, dfinal_state=size)
    x[gate_of(op)] = torch.full_like(x[gate_of(op)], -5)
    ours, exact = ours_and_exact(op, x, torch.bfloat16, device)
    assert {n: e for n in exact if not (e := error(ours[n], exact[n])) < 0.008} == {}


@pytest.mark.parametrize("op", ["gated_delta_rule", "kda"])
def test_raw_gates_parameters(device, op):
    x = recurrence(op, H=4)
    x["g"] = torch.randn_like(x["g"])
    x |= {"A_log": torch.tensor([2.0, 4, 8, 16]).log(), "dt_bias": torch.randn(x["g"][0, 0].numel())}
    ours, exact = ours_and_exact(op, x, torch.bfloat16, device)
    for name, limit in (("dg", 0.006), ("ddt_bias", 0.01), ("dA_log", 0.03)):  # the sums' terms cancel
        assert error(ours[name], exact[name]) < limit, name


def scaled(op, x, **factors):
    """`contents` is v, or k for Oja. A factor may be a tensor over the contents' channels."""
    oja = op == "gated_oja_rule"
    for name, factor in factors.items():
        is_rows = oja and "state" in name and torch.is_tensor(factor)
        name = {"contents": "k" if oja else "v"}.get(name, name)
        x[name] = x[name] * (factor[:, None] if is_rows else factor)
    return x


def assert_fp16_keeps_its_digits(op, x, device, least_judged):
    ours, exact = ours_and_exact(op, x, torch.float16, device)
    narrow = {"o", "dq", "dk", "dv"}
    judged = [n for n in exact if n not in narrow or 2**-10 < exact[n].abs().max() < 6e4]
    assert len(narrow.intersection(judged)) >= least_judged
    assert {n: e for n in judged if not (e := error(ours[n], exact[n])) < 0.002} == {}


ENDS = {
    "large state": {"initial_state": 1e6, "q": 1e-3, "do": 1e-3, "dfinal_state": 1e-4},
    "large cotangent of the state": {"dfinal_state": 1e6, "initial_state": 1e-3, "contents": 1e-3},
    "tiny state": {"initial_state": 1e-7, "contents": 2e-4, "q": 1e3, "do": 1e2},
    "tiny cotangent of the state": {
        "dfinal_state": 1e-7,
        "q": 3e-4,
        "do": 3e-4,
        "contents": 3e3,
        "initial_state": 3e3,
    },
}


@pytest.mark.parametrize("op", RECURRENCES)
@pytest.mark.parametrize("end", ENDS)
def test_fp16_states_may_lie_outside_its_range(device, op, end):
    assert_fp16_keeps_its_digits(op, scaled(op, recurrence(op), **ENDS[end]), device, 2)


@pytest.mark.parametrize("op", RECURRENCES)
@pytest.mark.parametrize("size", [80, 128])
def test_fp16_with_one_large_row_of_the_state(device, op, size):
    """Warps then choose different units. With enough heads, Oja takes its fused scan."""
    heads = 64 if op == "gated_oja_rule" and size == 128 and device == "cuda" else 1
    rows = torch.ones(size).index_fill(0, torch.tensor([70]), 1e6)
    x = scaled(
        op, recurrence(op, H=heads, K=size, V=size), initial_state=rows, q=1e-2, do=1e-2, dfinal_state=1e-3
    )
    assert_fp16_keeps_its_digits(op, x, device, 4)


@pytest.mark.parametrize("op", ["simple_gla", "gla"])
def test_fp16_writes_may_add_up_past_its_range(device, op):
    x = scaled(op, recurrence(op), q=1e-3, do=1e-3, g=0, dfinal_state=1e-2)
    x["k"], x["v"] = torch.randn_like(x["k"]) + 40, x["v"] + 40
    assert_fp16_keeps_its_digits(op, x, device, 4)


@pytest.mark.parametrize("op", ["simple_gla", "gla"])
@pytest.mark.parametrize(("size", "others", "fitting"), [(300, 1e-2, 4), (1e-4, 1e4, 2)])
def test_fp16_scores_may_lie_outside_its_range(device, op, size, others, fitting):
    x = scaled(op, recurrence(op), q=size, k=6 * size, v=others, do=others, initial_state=0, dfinal_state=0)
    assert_fp16_keeps_its_digits(op, x, device, fitting)


def test_fp16_gradients_of_paths_scores_may_lie_outside_its_range(device):
    x = scaled("path_attn", path(), q=1e-3, k=1e-3, v=1e3, do=1e3)
    assert_fp16_keeps_its_digits("path_attn", x, device, 4)
