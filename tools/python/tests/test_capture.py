import gc
import weakref

import fla_verify
import pytest
from program import report_of, run

torch = pytest.importorskip("torch")

from safetensors.torch import load_file  # noqa: E402


class Spoil(torch.autograd.Function):
    """The identity, with a backward that puts a NaN at token 5."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.index_fill(1, torch.tensor(5), torch.nan)


def delta_rule(q, k, v, beta, scale=0.5, initial_state=None, fault=False):
    k = Spoil.apply(k) if fault else k
    state = q.new_zeros(1, 2, 4, 4) if initial_state is None else initial_state.clone()
    rows = []
    for t in range(q.shape[1]):
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        rows.append(scale * torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    if initial_state is not None:
        initial_state.copy_(state.detach())  # as serving kernels do
    return torch.stack(rows, dim=1), state


@pytest.fixture
def inputs():
    q, k, v = torch.randn(3, 1, 8, 2, 4, generator=torch.Generator().manual_seed(0))
    tensors = (q, torch.nn.functional.normalize(k, dim=-1), v, torch.full((1, 8, 2), 0.5))
    return [tensor.clone().requires_grad_() for tensor in tensors]


def test_a_healthy_run_is_unchanged_and_keeps_nothing(tmp_path, inputs):
    kernel = fla_verify.capture(delta_rule, op="delta_rule", out=tmp_path)
    got, expected = (torch.autograd.grad(f(*inputs)[0].square().sum(), inputs) for f in (kernel, delta_rule))
    assert all(torch.equal(a, b) for a, b in zip(got, expected, strict=True))
    assert not list(tmp_path.iterdir())

    def tensors_alive():
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    before = tensors_alive()
    gc.disable()
    try:
        kernel(*inputs)[0].sum().backward()
        unused = weakref.ref(kernel(*inputs)[0])
        for tensor in inputs:
            tensor.grad = None
        assert unused() is None
        assert tensors_alive() == before
    finally:
        gc.enable()


def test_the_first_bad_forward_is_saved_with_its_inputs_as_they_were(tmp_path, inputs, capsys):
    kernel = fla_verify.capture(delta_rule, op="delta_rule", out=tmp_path / "bad")
    with torch.no_grad():
        kernel(*inputs)
        inputs[2][0, 3, 1, 0] = torch.inf
        for _ in range(2):
            kernel(*inputs, initial_state=torch.ones(1, 2, 4, 4))

    (path,) = (tmp_path / "bad").iterdir()
    assert f"fla-verify diagnose {path}" in capsys.readouterr().err
    assert torch.equal(load_file(path)["initial_state"], torch.ones(1, 2, 4, 4))
    report = report_of(tmp_path, "diagnose", path)
    assert (report["diagnosis"], report["cases"][0]["where"]) == (
        "bad_inputs",
        "v: sequence 0, head 1, token 3",
    )


def test_a_bad_backward_is_saved_with_the_kernels_own_gradients(tmp_path, inputs):
    kernel = fla_verify.capture(delta_rule, op="delta_rule", out=tmp_path / "bad")
    o, _ = kernel(*inputs, fault=True, scale=0.25)
    o *= 2  # in place
    (o.square().sum() + inputs[0].sum()).backward()  # q has a second user

    (case,) = report_of(tmp_path, "diagnose", tmp_path / "bad")["cases"]
    assert {t["name"] for t in case["tensors"] if t["status"] != "pass"} == {"dk"}
    assert next(t for t in case["tensors"] if t["name"] == "dk")["first"]["token"] == 5


class Layer(torch.nn.Module):
    def forward(self, q, k, v, beta, scale=0.5, fault=False):
        o, state = delta_rule(q, k, v, beta, scale, fault=fault)
        return {"out": o, "state": state, "steps": q.shape[1]}


def test_a_module_that_returns_a_dictionary_is_saved_by_name(tmp_path, inputs):
    state = ["--map", "final_state=returned_state"]
    result = fla_verify.capture(Layer(), op="delta_rule", out=tmp_path / "backward")(*inputs, fault=True)
    assert (list(result), result["steps"]) == (["out", "state", "steps"], 8)
    result["out"].sum().backward()
    (case,) = report_of(tmp_path, "diagnose", tmp_path / "backward", *state)["cases"]
    assert {t["name"] for t in case["tensors"] if t["status"] != "pass"} == {"dk"}

    with torch.no_grad():
        inputs[2][0, 3, 1, 0] = torch.inf
        fla_verify.capture(Layer(), op="delta_rule", out=tmp_path / "forward")(*inputs)
    assert report_of(tmp_path, "diagnose", tmp_path / "forward", *state)["diagnosis"] == "bad_inputs"


def test_unnamed_arguments_come_with_the_flag_that_names_them(tmp_path, inputs, capsys):
    fla_verify.capture(lambda *args: args[2] * torch.nan, op="delta_rule", out=tmp_path)(*inputs)
    assert "--map q=args.0" in capsys.readouterr().err


def test_an_object_that_is_no_module_names_its_arguments_by_its_call(tmp_path, inputs, capsys):
    class Wrapper:
        def __call__(self, q, k, v, beta):
            return v * torch.nan

        def forward(self, x):
            return x

    fla_verify.capture(Wrapper(), op="delta_rule", out=tmp_path)(*inputs)
    assert "--map" not in capsys.readouterr().err
    (case,) = report_of(tmp_path, "diagnose", tmp_path)["cases"]
    assert case["tensors"][0]["status"] == "fail"


@pytest.mark.parametrize("in_kernel", [False, True])
@pytest.mark.parametrize("has_rate", [False, True])
def test_a_call_of_kda_with_its_flat_bias_is_diagnosed(tmp_path, inputs, in_kernel, has_rate):
    def kda(q, k, v, g, beta, use_gate_in_kernel=False, **kwargs):
        if use_gate_in_kernel:
            rate = kwargs.get("A_log", torch.zeros(2)).exp()[:, None]
            g = -rate * torch.nn.functional.softplus(g + kwargs["dt_bias"].view(2, 4))
        o, _ = fla_verify.oracle("kda", q, k, v, g=g, beta=beta)
        return o.float().index_fill(1, torch.tensor(5), torch.nan)

    q, k, v, beta = inputs
    weights = {"dt_bias": torch.linspace(-1, 1, 8)} | ({"A_log": torch.tensor([0.5, -1])} if has_rate else {})
    fla_verify.capture(kda, op="kda", out=tmp_path)(q, k, v, -v.abs(), beta, in_kernel, **weights)
    (case,) = report_of(tmp_path, "diagnose", tmp_path)["cases"]
    assert case["tensors"][0]["first"]["token"] == 5

    (path,) = tmp_path.glob("*.safetensors")
    run("run", path, "--impl", "oracle", "-o", tmp_path / "exact")
    stored, exact = load_file(path)["output.0"], load_file(tmp_path / "exact")["o"]
    torch.testing.assert_close(stored[:, :5], exact[:, :5])


def test_a_misspelt_operator_is_refused_at_once(tmp_path):
    with pytest.raises(fla_verify.InputError, match="did you mean 'delta_rule'"):
        fla_verify.capture(delta_rule, op="delta_rul", out=tmp_path)
