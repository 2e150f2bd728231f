"""fla_verify.ops: on a GPU where there is one, and on the CPU emulation of the same kernels."""

import math
from unittest import mock

import fla_verify
import pytest

torch = pytest.importorskip("torch")

from fla_verify import _library, _operators, ops  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=needs_gpu)])
def device(request, built, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setattr(_operators, "host_library", str(built("lib/libfla_verify_emulated.so")))
    return "cuda" if request.param == "cuda" else "cpu"


def tensors(device, dtype=torch.bfloat16):
    torch.manual_seed(0)
    q, k, v, w = (
        torch.nn.functional.normalize(torch.randn(1, 70, 2, 16, device=device), dim=-1) for _ in range(4)
    )
    beta, g = torch.rand(1, 70, 2, device=device), -torch.rand(1, 70, 2, device=device) / 16
    gv, state = -torch.rand_like(v) / 16, torch.randn(1, 2, 16, 16, device=device)
    named = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), "w": w, "beta": beta, "g": g, "gv": gv}
    named |= {
        "initial_state": state,
        "gk": gv.clone(),
        "A": torch.randn_like(w) / 8,
        "o": torch.randn_like(w),
        "L": beta + 1,
        "M": g * 1,
    }
    return named | {"w1": w.to(dtype), "w2": w.to(dtype) / 8}


def kkt(k, beta, chunk_size, output_dtype, g=None):
    if g is not None:
        g = torch.cat([chunk.float().cumsum(1) for chunk in g.split(chunk_size, 1)], 1) / math.log(2)
    return ops.chunk_scaled_dot_kkt_fwd(k, g, beta, chunk_size=chunk_size, output_dtype=output_dtype)


def path_stage(q, k, v, o, g_cumsum, w1, w2, L, M, block_size, scale=None, cu_seqlens=None):
    return ops.parallel_path_fwd_fn(q, k, v, o, g_cumsum, w1, w2, scale, L, M, cu_seqlens, 128, block_size)


def path(q, k, v, w, beta, g=None, cu_seqlens=None):
    return dict(
        zip(
            ("o", "k_cache"), ops.parallel_path_attn(q, k, v, w, beta, g, None, cu_seqlens, True), strict=True
        )
    )


@pytest.mark.parametrize(
    ("line", "function"),
    [
        ("based lengths=70,3 HQ=2 V=24 layout=head_first", ops.fused_chunk_based),
        ("scaled_dot_kkt T=70 HV=2 K=16 chunk_size=32", kkt),
        ("solve_tril lengths=20,30 C=16 layout=padded", ops.solve_tril),
        ("path_fwd_stage T=130 K=16 V=16", path_stage),
        ("path_attn T=70 HQ=2 K=16 V=16", path),
        ("gated_oja_rule lengths=9,0,3 K=16 V=16 use_k_l2norm=true", ops.fused_recurrent_gated_oja_rule),
        ("gated_oja_rule T=70 HV=2 K=16 V=16 layout=broadcast cotangent=ones", ops.chunk_gated_oja_rule),
    ],
)
def test_each_function_passes_verification(device, line, function):
    op = line.split()[0]
    omit = {"based": ["z"], "path_attn": ["lse"]}.get(op, [])
    fla_verify.check(
        op, function, cases=line, laws="none", no_shrink=True, device=device, omit=omit
    ).assert_ok()


@pytest.mark.parametrize(
    ("op", "names"),
    [
        ("based", "q k v"),
        ("scaled_dot_kkt", "k beta g"),
        ("solve_tril", "A"),
        ("path_fwd_stage", "q k v o w1 w2 L M"),
        ("path_attn", "q k v w beta g"),
        ("gated_oja_rule", "q k v gv beta initial_state"),
        ("delta_rule", "q k v beta"),
        ("gated_delta_rule", "q k v g beta initial_state"),
        ("kda", "q k v gk beta"),
        ("simple_gla", "q k v g"),
        ("gla", "q k v gk initial_state"),
    ],
)
def test_opcheck(device, op, names):
    given = {
        "g" if name == "gk" else name: x.requires_grad_(op != "path_fwd_stage")
        for name, x in tensors(device).items()
        if name in names.split()
    }
    operator, parameters = _operators._SIGNATURES[op]
    torch.library.opcheck(operator, (*[given.get(name) for name in parameters], op == "kda", "chunk", False))


def step(q, k, v, gv, beta):
    o, state = ops.chunk_gated_oja_rule(q, k, v, gv, beta, output_final_state=True)
    return ops.parallel_based(o, k, v).float().sum() + state.sum()


def leaves(device):
    return [x.requires_grad_() for name, x in tensors(device).items() if name in ("q", "k", "v", "gv")] + [
        None
    ]


def value_and_gradients(function, inputs):
    value = function(*inputs)
    return value.detach(), *torch.autograd.grad(value, inputs[:-1])


def test_compiled_code_matches_eager(device):
    compiled = torch.compile(
        step, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    inputs = leaves(device)
    torch.testing.assert_close(
        value_and_gradients(compiled, inputs), value_and_gradients(step, inputs), rtol=0.02, atol=0.02
    )


@needs_gpu
def test_a_cuda_graph_follows_its_inputs():
    inputs, graph, stream = leaves("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        value_and_gradients(step, inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = value_and_gradients(step, inputs)
    inputs[0].detach().mul_(2)
    graph.replay()
    torch.testing.assert_close(captured, value_and_gradients(step, inputs), rtol=0, atol=0)


def test_a_plan_is_reused_only_for_the_same_layouts_and_options(device, monkeypatch):
    choose = mock.Mock(wraps=_library._choose)
    monkeypatch.setattr(_library, "_choose", choose)
    monkeypatch.setattr(_library, "_choices", {})
    q, k, v = (tensors(device)[name] for name in "qkv")
    shifted = torch.cat([v.flatten()[:1], v.flatten()])[1:].view_as(v)
    expected = ops.parallel_based(q, k, v)
    for values in (v, shifted, v.mT.contiguous().mT, v):
        torch.testing.assert_close(ops.parallel_based(q, k, values), expected)
    ops.parallel_based(q, k, v, use_norm=False)
    ops.parallel_based(q[:, :9], k[:, :9], v[:, :9])
    assert choose.call_count == 5


def test_the_older_options_mean_what_they_did():
    q, k, v = (tensors("cpu", torch.float32)[name] for name in "qkv")
    old = ops.parallel_based(
        *(x.transpose(1, 2) for x in (q, k, v)), use_scale=False, use_normalize=False, head_first=True
    )
    torch.testing.assert_close(old.transpose(1, 2), ops.parallel_based(q, k, v, scale=1, use_norm=False))
    with pytest.raises(fla_verify.InputError, match="head_first=True"):
        ops.parallel_based(q, k, v, True, True)


def test_a_refusal_is_the_kernels_own(device):
    wide = torch.ones(1, 4, 1, 32, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match="32"):
        ops.fused_chunk_based(wide, wide, wide)


def test_a_mode_sees_the_operators_and_changes_no_result(device):
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    inputs = leaves(device)
    with Watcher():
        watched = value_and_gradients(step, inputs)
    assert {"fla_verify::based", "fla_verify::gated_oja_rule_backward"} <= set(seen)
    torch.testing.assert_close(watched, value_and_gradients(step, inputs), rtol=0, atol=0)
