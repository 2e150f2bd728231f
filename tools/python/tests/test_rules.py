"""The delta rules and GLA of fla_verify.ops, against the oracle, and the two examples that use them."""

import runpy
from pathlib import Path

import fla_verify
import pytest

torch = pytest.importorskip("torch")

from fla_verify import _operators, ops  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def kernels(built, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(_operators, "host_library", str(built("lib/libfla_verify_emulated.so")))


def inputs(op):
    torch.manual_seed(0)
    shapes = {"q": (1, 9, 1, 8), "k": (1, 9, 1, 8), "v": (1, 9, 2, 12), "initial_state": (1, 2, 8, 12)}
    named = {name: torch.randn(shape) / 3 for name, shape in shapes.items()}
    if op != "delta_rule":
        named["g"] = -torch.rand((1, 9, 2, 8) if op in ("kda", "gla") else (1, 9, 2))
    if "gla" not in op:
        named["beta"] = torch.rand(1, 9, 2)
    return {name: x.to(DEVICE).requires_grad_() for name, x in named.items()}


def assert_same(got, expected, leaves):
    def with_gradients(results):
        return [*results, *torch.autograd.grad(sum(x.square().sum() for x in results), leaves)]

    torch.testing.assert_close(
        with_gradients(got), with_gradients(expected), rtol=1e-4, atol=1e-5, check_dtype=False
    )


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize("op", ["delta_rule", "gated_delta_rule", "kda", "simple_gla", "gla"])
def test_each_function_is_its_operator(form, op):
    given = inputs(op)
    renamed = {
        "gk" if (form, op, name) == ("fused_recurrent", "gla", "g") else name: x for name, x in given.items()
    }
    got = getattr(ops, f"{form}_{op}")(**renamed, scale=0.7, output_final_state=True)
    assert_same(got, fla_verify.oracle(op, **given, scale=0.7, output_final_state=True), list(given.values()))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("function", [ops.chunk_kda, ops.fused_recurrent_kda])
def test_fused_options_and_the_other_state_layout(function, tokens):
    given = {name: x if name == "initial_state" else x[:, :tokens] for name, x in inputs("kda").items()}
    given |= {
        "A_log": torch.randn(2, device=DEVICE).requires_grad_(),
        "dt_bias": torch.randn(2, 8, device=DEVICE).requires_grad_(),
    }
    shared = {"lower_bound": -5.0, "allow_neg_eigval": True, "output_final_state": True}
    stored = given | {
        "initial_state": given["initial_state"].mT.contiguous(),
        "dt_bias": given["dt_bias"].flatten(),
    }
    o, state = function(
        **stored,
        **shared,
        state_v_first=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        use_qk_l2norm_in_kernel=True,
    )
    expected = fla_verify.oracle(
        "kda", **given, **shared, beta_is_logit=True, use_q_l2norm=True, use_k_l2norm=True
    )
    assert_same((o, state.mT), expected, list(given.values()))


def test_other_ways_to_give_a_gate():
    given = inputs("kda")
    gk, gamma = given.pop("g"), torch.tensor([-0.1, -0.5], device=DEVICE)
    torch.testing.assert_close(
        ops.fused_recurrent_gated_delta_rule(**given, gk=gk)[0], ops.fused_recurrent_kda(**given, g=gk)[0]
    )
    del given["beta"]
    torch.testing.assert_close(
        ops.chunk_simple_gla(**given, g_gamma=gamma)[0],
        ops.chunk_simple_gla(**given, g=gamma.expand(1, 9, 2))[0],
    )


def test_no_option_is_swallowed():
    given = inputs("simple_gla")
    with pytest.raises(fla_verify.InputError, match="reverse"):
        ops.fused_recurrent_simple_gla(**given, reverse=True)
    with pytest.raises(fla_verify.InputError, match="A_log"):
        ops.chunk_gdn(**inputs("gated_delta_rule"), use_gate_in_kernel=True)
    with pytest.raises(TypeError, match="use_l2norm"):
        ops.chunk_simple_gla(**given, use_l2norm=True)


def test_training_follows_the_oracle():
    assert runpy.run_path(str(EXAMPLES / "train_oja.py"))["main"](["--steps", "30"]) == 0


def test_qwen3_next_keeps_its_logits_and_gradients():
    pytest.importorskip("transformers")
    assert runpy.run_path(str(EXAMPLES / "qwen3_next.py"))["main"]() == 0
