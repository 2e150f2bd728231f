"""A layer's calls of fla_verify.ops: any state, in place or not, repeated, and with no pass of PyTorch's."""

import fla_verify
import pytest

torch = pytest.importorskip("torch")

from fla_verify import _operators, ops  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FUSED = dict.fromkeys(["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True)


@pytest.fixture(autouse=True)
def kernels(built, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(_operators, "host_library", str(built("lib/libfla_verify_emulated.so")))


def layer(op, tokens=1):
    """Slices of one projection, and weights in bf16 too. K is 16 and V 24."""
    torch.manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, device=DEVICE).bfloat16()

    q, k, v = normal(2, tokens, 80).split([16, 16, 48], -1)
    channels = (16,) if op == "kda" else ()
    named = {
        "q": q[:, :, None],
        "k": k[:, :, None],
        "v": v.unflatten(-1, (2, 24)),
        "beta": normal(2, tokens, 2),
    }
    named |= {
        "g": normal(2, tokens, 2, *channels),
        "A_log": normal(2),
        "dt_bias": normal(2, *channels).flatten(),
    }
    return named | {"initial_state": normal(2, 2, 24, 16).float()}


def step(op="kda", **arguments):
    return getattr(ops, f"fused_recurrent_{op}")(
        **arguments, **FUSED, state_v_first=True, output_final_state=True
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_state_is_overwritten_with_the_new_one_rounded(dtype, compiled):
    given = layer("kda")
    given["initial_state"] = state = given["initial_state"].to(dtype)
    expected = step(**given | {"initial_state": state.float()})
    torch.testing.assert_close(step(**given), expected, rtol=1e-6, atol=1e-6)
    o, new = step(**given)
    version = state._version
    torch._dynamo.reset()
    function = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    got = function(**given, inplace_final_state=True)
    assert got[1] is state
    assert state._version > version
    torch.testing.assert_close(got, (o, new.to(dtype)), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_16_bit_state_gets_its_gradient(tokens):
    given = layer("kda", tokens)
    state, q = given["initial_state"].bfloat16().requires_grad_(), given["q"].requires_grad_()

    def gradients(initial_state):
        o, final = step(**given | {"initial_state": initial_state})
        return torch.autograd.grad(o.sum() + final.square().sum(), (state, q))

    torch.testing.assert_close(gradients(state), gradients(state.float()))


def test_in_place_needs_a_state_and_no_gradient():
    given = layer("kda")
    before = given["initial_state"].clone()
    for change in ({"initial_state": None}, {"q": given["q"].clone().requires_grad_()}):
        with pytest.raises(fla_verify.InputError, match="inplace_final_state"):
            step(**given | change, inplace_final_state=True)
    assert torch.equal(given["initial_state"], before)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x,
        lambda x: x | {"k": x["q"]},
        lambda x: x | {"A_log": x["A_log"].double()},  # is cast, so that its launch cannot be repeated
        lambda x: x | {n: x[n].transpose(1, 2) for n in ("q", "k", "v", "g", "beta")} | {"head_first": True},
    ],
)
def test_a_repeated_call_reads_its_own_tensors(spoil, in_place):
    first = spoil(layer("kda")) | {"inplace_final_state": in_place}
    step(**first)
    for _ in range(2):
        fresh = {
            name: x.new_empty_strided(x.shape, x.stride()).normal_() if torch.is_tensor(x) else x
            for name, x in first.items()
        }
        with FlopCounterMode(display=False):  # a watched call takes the long way
            expected = step(**fresh | {"inplace_final_state": False})
        got = step(**fresh)
        assert (got[1] is fresh["initial_state"]) == in_place == (fresh["initial_state"]._version > 1)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_repeated_call_is_still_checked_and_differentiated():
    given = layer("kda")
    step(**given), step(**given)
    with pytest.raises(ValueError, match="k has shape"):
        step(**given | {"k": given["k"][..., :8]})
    given["initial_state"].requires_grad_()
    for trained in (False, False, True, True):
        with torch.set_grad_enabled(trained):
            assert step(**given)[0].requires_grad == trained


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize("op", ["gated_delta_rule", "kda"])
def test_pytorch_only_allocates_and_makes_views(op, form):
    given = {name: x.detach().requires_grad_() for name, x in layer(op, 5).items()}
    cotangents = torch.ones_like(given["v"]), torch.ones_like(given["initial_state"])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = getattr(ops, f"{form}_{op}")(**given, **FUSED, state_v_first=True, output_final_state=True)
        gradients = torch.autograd.grad(results, list(given.values()), cotangents)
    names = {event.key.removeprefix("aten::") for event in profile.key_averages() if "aten::" in event.key}
    assert "empty_strided" in names
    assert not names & {"copy_", "_to_copy", "clone", "zero_", "fill_", "add", "add_", "sum"}
    assert gradients[-1].is_contiguous()

    plain = {name: (x.mT if name == "initial_state" else x).contiguous() for name, x in given.items()}
    plain |= {name: given[name].float() for name in ("A_log", "dt_bias")}
    o, state = getattr(ops, f"{form}_{op}")(**plain, **FUSED, output_final_state=True)
    wanted = torch.autograd.grad((o, state.mT), list(given.values()), cotangents)
    torch.testing.assert_close((*results, *gradients), (o, state.mT, *wanted))


@pytest.mark.parametrize(
    ("name", "taken", "refused"),
    [("chunk_gated_delta_rule", 16, 128), ("chunk_kda", 32, 16), ("chunk_simple_gla", 128, 48)],
)
def test_a_chunk_size_that_the_original_refuses_is_refused(name, taken, refused):
    given = {n: x for n, x in layer(name.removeprefix("chunk_")).items() if n in ("q", "k", "v", "g", "beta")}
    if "gla" in name:
        del given["beta"]
    given["g"] = -given["g"].abs()
    function = getattr(ops, name)
    assert torch.equal(function(**given, chunk_size=taken)[0], function(**given)[0])
    for size in (refused, 0, "64"):
        with pytest.raises(fla_verify.InputError, match=f"{name}: chunk_size is"):
            function(**given, chunk_size=size)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_in_the_invariant_mode_packing_and_splitting_change_no_bit(dtype):
    tokens = {n: x[:1].to(dtype) for n, x in layer("kda", 65).items() if n in ("q", "k", "v", "g", "beta")}
    weights = {n: x for n, x in layer("kda").items() if n in ("A_log", "dt_bias")}

    def part(begin, end, **more):
        return step(**{n: x[:, begin:end] for n, x in tokens.items()}, **weights, **more)

    def agrees():
        o, state = part(0, 65)
        rest = part(64, 65, initial_state=part(0, 64)[1])
        packed = part(0, 65, cu_seqlens=torch.tensor([0, 1, 65], device=DEVICE))
        return all(map(torch.equal, (o[:, 64:], state, packed[1][:1]), (*rest, part(0, 1)[1])))

    with ops.batch_invariant():
        assert agrees()
        in_mode = part(0, 65)[1]
    in_chunks = ops.chunk_kda(**tokens, **weights, **FUSED, state_v_first=True, output_final_state=True)[1]
    assert dtype is torch.float32 or (
        torch.equal(in_mode, in_chunks) and not torch.equal(in_mode, part(0, 65)[1])
    )


@pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")
def test_in_the_invariant_mode_a_batch_that_fills_the_gpu_has_the_same_gradients():
    """Such a batch takes the fused reverse scan, and one sequence does not."""
    torch.manual_seed(0)
    batch = 128
    q, k, v, do = (torch.randn(batch, 70, heads, 72, device=DEVICE).bfloat16() for heads in (1, 1, 2, 2))
    g, beta = torch.rand(2, batch, 70, 2, device=DEVICE)

    def gradients(sequences):
        leaves = [x[:sequences].requires_grad_() for x in (q, k, v, -g, beta)]
        o, _ = ops.chunk_gated_delta_rule(*leaves, use_qk_l2norm_in_kernel=True)
        return [x[0] for x in torch.autograd.grad(o, leaves, do[:sequences])]

    with ops.batch_invariant():
        assert all(map(torch.equal, gradients(batch), gradients(1)))
    assert not torch.equal(gradients(batch)[0], gradients(1)[0])
