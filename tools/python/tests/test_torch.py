import json

import fla_verify
import pytest

torch = pytest.importorskip("torch")

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
SMALL = "B=2 T=9 H=2 K=8 V=6"


def loop(q, k, v, g, beta, initial_state):
    q, k, v, beta, state, outputs = (
        q.float() * q.shape[-1] ** -0.5,
        k.float(),
        v.float(),
        beta.float(),
        initial_state,
        [],
    )
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        error = v[:, t] - (k[:, t, :, :, None] * state).sum(-2)
        state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * error)[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(-2))
    return torch.stack(outputs, 1), state


def check(kernel, keys="", **settings):
    return fla_verify.check(
        "gdn", kernel, cases=f"{SMALL} {keys}", **{"laws": "none", "no_shrink": True} | settings
    )


def failing(report):
    return {tensor["name"] for tensor in report.cases[0]["tensors"] if tensor["status"] == "fail"}


@pytest.mark.parametrize("device", DEVICES)
def test_a_loop_passes_in_every_layout(device):
    layouts = ["dense", "head_first", "fused", "padded", "offset", "broadcast cotangent=ones", "far"]
    report = fla_verify.check(
        "gdn", loop, cases=[f"{SMALL} layout={name}" for name in layouts], device=device
    )
    report.assert_ok()
    assert {tensor["status"] for case in report.cases for tensor in case["tensors"]} == {"pass"}
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("device", DEVICES)
def test_assumed_strides_fail(device):
    def dense_v(q, k, v, g, beta, initial_state):
        return loop(q, k, v.as_strided(v.shape, torch.empty(v.shape).stride()), g, beta, initial_state)

    assert check(dense_v, device=device, grads=False).ok
    assert "o" in failing(check(dense_v, "layout=padded", device=device, grads=False))


@pytest.mark.parametrize("device", DEVICES)
def test_memory_from_torch_empty_is_poisoned(device):
    def accumulating(q, k, v, g, beta, initial_state):
        o, state = loop(q, k, v, g, beta, initial_state)
        return torch.empty_like(o) * 0 + o, state

    assert failing(check(accumulating, device=device, grads=False)) == {"o"}


def test_a_missing_gradient_fails_unless_declared():
    def detached(q, k, v, g, beta, initial_state):
        return loop(q, k, v, g.detach(), beta, initial_state)

    assert failing(check(detached)) == {"dg"}
    assert check(detached, omit="dg").ok
    assert "cannot differentiate" in str(check(torch.no_grad()(loop)))


def test_a_kernel_without_states_still_has_its_gradients_checked():
    def stateless(q, k, v, g, beta):
        return loop(q, k, v, g, beta.detach(), 0)[0]

    report = check(stateless, omit="final_state")
    assert "initial_state" in report.cases[0]["case"].partition("without=")[2]
    assert failing(report) == {"dbeta"}


def test_a_backward_that_is_not_implemented_is_not_judged():
    class Forward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            return loop(*inputs)

    def kernel(q, k, v, g, beta, initial_state):
        return Forward.apply(q, k, v, g, beta, initial_state)

    report = check(kernel)
    assert report.verdict == "inconclusive"
    assert "NotImplementedError" in str(report)
    assert check(kernel, backward=False).ok


@pytest.mark.parametrize("keys", ["lengths=0", "lengths=0,0 T=3"])
def test_outputs_may_be_constants_where_there_are_no_tokens(keys):
    def kernel(q, k, v, g, beta, cu_seqlens, initial_state=None):
        return torch.zeros_like(v), torch.zeros(len(cu_seqlens) - 1, v.shape[2], k.shape[3], v.shape[3])

    def verdict(more):
        return fla_verify.check("gdn", kernel, cases=f"{keys} {more}", laws="none", no_shrink=True).verdict

    assert verdict("K=4 V=4 without=initial_state") == "pass"
    assert verdict("K=4 V=4") == "fail"


@fla_verify.declare(omit="final_state")
def slightly_wrong_dbeta(q, k, v, g, beta):
    beta = beta.double() + 0.002 * (beta - beta.detach()).double()
    return fla_verify.oracle("gdn", q, k, v, g=g, beta=beta)[0]


def always_in_float32(q, k, v, g, beta, initial_state):
    o, state = loop(q, k, v, g.float(), beta, initial_state.float())
    return o.to(v.dtype), state.to(initial_state.dtype)


@pytest.mark.parametrize(
    ("kernel", "wrong"), [("slightly_wrong_dbeta", {"dbeta"}), ("always_in_float32", set())]
)
def test_gradcheck_takes_differences_of_a_function(program, tmp_path, kernel, wrong):
    words = ["--impl", f"{__file__}:{kernel}", "--case", f"gdn {SMALL}", "--json", tmp_path / "r.json"]
    done = program("gradcheck", *words)
    assert done.returncode == len(wrong), done.stdout + done.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert {finding["tensor"] for case in report["cases"] for finding in case.get("findings", [])} == wrong
    rows = report["tables"][0]["rows"]
    assert all(row[0].endswith(kernel) and row[4] != "fail" for row in rows)


def test_the_oracle_passes_gradcheck():
    torch.manual_seed(0)
    q, k, v, g = (torch.randn(1, 5, 2, 3, dtype=torch.float64, requires_grad=True) for _ in range(4))
    offsets = torch.tensor([0, 2, 5])

    def kda(q, k, v, g):
        return fla_verify.oracle(
            "kda", q, k, v, gk=-g.exp(), use_qk_l2norm_in_kernel=True, cu_seqlens=offsets
        )

    assert [x.shape for x in kda(q, k, v, g)] == [(1, 5, 2, 3), (2, 2, 3, 3)]
    assert torch.autograd.gradcheck(kda, (q, k, v, g), fast_mode=True)


def test_the_oracle_names_a_mistake():
    q = torch.ones(1, 5, 2, 3)
    with pytest.raises(ValueError, match="pass those by name"):
        fla_verify.oracle("gdn", q, q, q, q[..., 0])
    with pytest.raises(ValueError, match="did you mean 'beta'"):
        fla_verify.oracle("gdn", q, q, q, bta=q[..., 0])
    with pytest.raises(ValueError, match=r"\[1, 4, 2, 3\]"):
        fla_verify.oracle("gdn", q, q, q[:, :4])
