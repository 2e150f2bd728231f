"""Reproduces the faults that docs/engines.md lists, without fla-verify. It needs a GPU and the engines.

    python engine_faults.py [WORDS ...]     # only the faults whose names hold one of them, such as vllm

Each line gives the relative error against a float64 loop, for a call that is right and for the faulty one.
"""

import importlib
import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

VLLM = "vllm.third_party.flash_linear_attention.ops"
SGLANG = "sglang.kernels.ops.attention"
H, HV, D = 2, 4, 128


def find(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def integers(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def error(got: Tensor, exact: Tensor) -> float:
    return float((got.double() - exact).norm() / exact.norm())


class Layer:
    """Random inputs [batch, tokens, ...], raw and activated, and a pool of states [HV, V, K]."""

    def __init__(self, batch: int, tokens: int, *channels: int, dtype: torch.dtype = torch.bfloat16) -> None:
        torch.manual_seed(0)
        q, k = (torch.nn.functional.normalize(normal(batch, tokens, H, D, dtype=dtype), dim=-1) for _ in "qk")
        self.qkv = {"q": q, "k": k, "v": normal(batch, tokens, HV, D, dtype=dtype)}
        a, b = normal(batch, tokens, HV, *channels, dtype=dtype), normal(batch, tokens, HV, dtype=dtype)
        zeros = partial(torch.zeros, device="cuda")
        self.raw = self.qkv | {"a": a, "b": b, "A_log": zeros(HV), "dt_bias": zeros(HV, *channels) - 2}
        self.g, self.beta = -torch.nn.functional.softplus(a.float() - 2), b.float().sigmoid()
        self.pool = normal(8, HV, D, D, dtype=torch.float32)

    def exact(self, starts: Tensor, offsets: list[int]) -> tuple[Tensor, Tensor]:
        """The outputs of all tokens, and each sequence's final state."""
        q, k, v, g, beta = (x.flatten(0, 1).double() for x in (*self.qkv.values(), self.g, self.beta))
        q, k = (x.repeat_interleave(HV // H, 1)[:, :, None] for x in (q, k))
        o, final = torch.zeros_like(v), starts.double()
        for state, (begin, end) in zip(final, itertools.pairwise(offsets), strict=True):
            for t in range(begin, end):
                state *= g[t].exp().view(HV, 1, -1)
                state += (beta[t, :, None] * (v[t] - (state * k[t]).sum(-1)))[..., None] * k[t]
                o[t] = (state * q[t]).sum(-1) * D**-0.5
        return o.view(self.qkv["v"].shape), final


def vllm_drafts(accepted: int, tokens: int, *channels: int) -> float:
    x, table = Layer(2, tokens, *channels), integers([1, 2, 3], [4, 5, 6])
    exact, _ = x.exact(x.pool[[1, 4]], [0, tokens, 2 * tokens])
    o, _ = find(f"{VLLM}.fused_sigmoid_gating.fused_sigmoid_gating_delta_rule_update")(
        **x.raw,
        initial_state=x.pool,
        ssm_state_indices=table,
        num_accepted_tokens=integers(1, accepted),
        is_kda=bool(channels),
    )
    return error(o, exact)


def vllm_default_beta(given: bool) -> float:
    x = Layer(4, 1)
    x.beta = torch.ones_like(x.beta)
    exact, _ = x.exact(x.pool[1:5], [0, 1, 2, 3, 4])
    o, _ = find(f"{VLLM}.fused_recurrent.fused_recurrent_gated_delta_rule")(
        **x.qkv,
        g=x.g,
        beta=x.beta if given else None,
        initial_state=x.pool,
        ssm_state_indices=integers(1, 2, 3, 4),
    )
    return error(o, exact)


def packed_decode(path: str, stride: int) -> float:
    """The rows of `a` lie in the upper half of a buffer, so an offset that wraps around stays inside it."""
    x = Layer(3, 1)
    exact, _ = x.exact(x.pool[1:4], [0, 1, 2, 3])
    buffer = torch.zeros(2**31 + 2 * stride + HV, dtype=torch.bfloat16, device="cuda")
    a = buffer.as_strided((3, HV), (stride, 1), 2**31).copy_(x.raw["a"][:, 0])
    rows = torch.cat([y.flatten(1) for y in x.qkv.values()], 1)
    out = torch.zeros_like(x.qkv["v"])
    find(f"{path}.fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode")(
        rows, a, x.raw["b"][:, 0], x.raw["A_log"], x.raw["dt_bias"], D**-0.5, x.pool, out, integers(1, 2, 3)
    )
    return error(out, exact)


def prefill(path: str, offsets: list[int], **pooled: Tensor) -> float:
    x = Layer(1, offsets[-1])
    starts = x.pool[: len(offsets) - 1]
    exact, _ = x.exact(starts, offsets)
    if "sglang" in path:
        pooled["initial_state_indices"] = integers(*range(len(starts)))
    o = find(path)(
        **x.qkv, g=x.g, beta=x.beta, initial_state=starts, cu_seqlens=integers(*offsets), **pooled
    )[0]
    return error(o, exact)


def sglang_prefill_with_gates(half_of_them: float) -> float:
    """Where a running sum of the gates rises by a rounding error, the kernel takes the decay for 0."""
    x = Layer(1, 192)
    x.g[torch.rand_like(x.g) < 0.5] = half_of_them
    exact, _ = x.exact(x.pool[:1], [0, 192])
    o, _, _ = find(f"{SGLANG}.fla.chunk.chunk_gated_delta_rule")(
        **x.qkv, g=x.g, beta=x.beta, initial_state=x.pool, initial_state_indices=integers(0)
    )
    return error(o, exact)


def flashinfer_far_slot(slot: int) -> float:
    """The pool lies in the upper half of a buffer, so an offset that wraps around stays inside it."""
    x = Layer(1, 4)
    _, exact = x.exact(x.pool[slot : slot + 1], [0, 4])
    buffer = torch.zeros(2**32 + 2**20, device="cuda")
    pool = buffer.as_strided((3, HV, D, D), (2**30 + 2**17, D * D, D, 1), 2**31).copy_(x.pool[:3])
    find("flashinfer.gdn_decode.gated_delta_rule_mtp")(
        **x.raw,
        initial_state=pool,
        initial_state_indices=integers(slot),
        disable_state_update=False,
        use_qk_l2norm=False,
    )
    return error(pool[slot], exact[0])


def flashinfer_drafts_with_raw_gate(last: float) -> float:
    """The kernel blends its softplus with x by a factor of 0 or 1, and 0 times infinity is NaN."""
    x = Layer(1, 4)
    x.raw["a"][:, -1] = last
    x.g, pool = -torch.nn.functional.softplus(x.raw["a"].float() - 2), x.pool.bfloat16()
    exact, _ = x.exact(pool[1:2], [0, 4])
    o, _ = find("flashinfer.gdn_decode.gated_delta_rule_decode_pretranspose")(
        **x.raw, state=None, initial_state=pool, initial_state_indices=integers(1), use_qk_l2norm=False
    )
    return error(o, exact)


def flashinfer_decayed_output(gate: float) -> float:
    """The first token writes nothing, so its output is that of the decayed state. The kernel adds 1e-10."""
    x = Layer(1, 8)
    x.g[:, 0], x.beta[:, 0] = gate, 0
    exact, _ = x.exact(x.pool[:1], [0, 8])
    o = find("flashinfer.gdn_prefill.chunk_gated_delta_rule")(
        *(y[0] for y in (*x.qkv.values(), x.g.exp(), x.beta)),
        initial_state=x.pool[:1],
        cu_seqlens=integers(0, 8),
        use_cp=False,
    )
    return error(o[0], exact[0, 0])


def flashinfer_final_states(offsets: list[int]) -> float:
    x = Layer(1, offsets[-1])
    starts = x.pool[: len(offsets) - 1]
    _, exact = x.exact(starts, offsets)
    _, final = find("flashinfer.gdn_prefill.chunk_gated_delta_rule")(
        *(y[0] for y in (*x.qkv.values(), x.g.exp(), x.beta)),
        initial_state=starts,
        output_final_state=True,
        cu_seqlens=integers(*offsets),
        output_state=torch.zeros_like(starts),
    )
    return error(final, exact)


def flashinfer_state_after_a_step(dtype: torch.dtype) -> float:
    x = Layer(2, 1, dtype=dtype)
    _, exact = x.exact(x.pool[1:3], [0, 1, 2])
    find("flashinfer.gdn_decode.gated_delta_rule_decode_pretranspose")(
        **x.raw, state=None, initial_state=x.pool, initial_state_indices=integers(1, 2), use_qk_l2norm=False
    )
    return error(x.pool[1:3], exact)


def fresh_window(path: str, tokens: int, **more: Any) -> float:
    """A fresh sequence's window is zeros and its tokens. The error is that of both sequences' windows."""
    x, pool = normal(tokens + 5, 80).T, normal(3, 80, 3)
    if "sglang" in path:
        more["seq_lens_cpu"] = [tokens, 5]
    find(f"{path}.causal_conv1d_fn")(
        x,
        normal(80, 4),
        None,
        pool,
        integers(0, tokens, tokens + 5),
        cache_indices=integers(1, 2),
        has_initial_state=integers(0, 0).bool(),
        **more,
    )
    exact = torch.stack([torch.nn.functional.pad(x[:, :tokens], (3 - tokens, 0)), x[:, -3:]])
    return error(pool[1:], exact.double())


Faults = dict[str, tuple[Callable[[Any], float], Any, Any]]  # an error, and its right and faulty arguments


def report(faults: Faults) -> None:
    def outcome(function: Callable[[Any], float], argument: Any) -> str:
        try:
            return f"{function(argument):.1e}"
        except Exception as failure:
            return f"raises {type(failure).__name__}"

    for name in [name for words in sys.argv[1:] or [""] for name in faults if words in name]:
        function, right, faulty = faults[name]
        print(f"{name}: right {outcome(function, right)}, faulty {outcome(function, faulty)}", flush=True)


FULL, WITH_EMPTY = [0, 40, 110, 130], [0, 40, 40, 130]
FAULTS: Faults = {
    "vllm: a count of 0 accepted tokens": (lambda count: vllm_drafts(count, 2), 1, 0),
    "vllm: is_kda with several tokens": (lambda tokens: vllm_drafts(1, tokens, D), 1, 3),
    "vllm: the default beta with grouped heads": (vllm_default_beta, True, False),
    "vllm: prefill after an empty sequence": (
        partial(prefill, f"{VLLM}.chunk.chunk_gated_delta_rule"),
        FULL,
        WITH_EMPTY,
    ),
    "sglang: prefill after an empty sequence": (
        partial(prefill, f"{SGLANG}.fla.chunk.chunk_gated_delta_rule"),
        FULL,
        WITH_EMPTY,
    ),
    "vllm: packed decoding past element 2^31": (partial(packed_decode, VLLM), 128, 2**30 + 128),
    "sglang: packed decoding past element 2^31": (partial(packed_decode, f"{SGLANG}.fla"), 128, 2**30 + 128),
    "vllm: packed decoding with a stride of 2^31": (partial(packed_decode, VLLM), 128, 2**31),
    "sglang: packed decoding with a stride of 2^31": (partial(packed_decode, f"{SGLANG}.fla"), 128, 2**31),
    "sglang: prefill with gates of 0": (sglang_prefill_with_gates, -1e-3, 0.0),
    "vllm: an empty fresh sequence's window": (
        partial(fresh_window, "vllm.model_executor.layers.mamba.ops.causal_conv1d"),
        1,
        0,
    ),
    "sglang: an empty fresh sequence's window": (
        partial(fresh_window, "sglang.kernels.ops.mamba.causal_conv1d_triton"),
        1,
        0,
    ),
    "flashinfer: an empty sequence's final state": (flashinfer_final_states, FULL, WITH_EMPTY),
    "flashinfer: decoding in fp16": (flashinfer_state_after_a_step, torch.bfloat16, torch.float16),
    "flashinfer: a raw gate of 100 with bf16 states": (flashinfer_drafts_with_raw_gate, 50, 100),
    "flashinfer: a decay below 1e-10": (flashinfer_decayed_output, -10, -30),
    # Last, since an illegal access ends the process's use of the GPU.
    "flashinfer: drafts in a strided pool past element 2^31": (flashinfer_far_slot, 1, 2),
}

if __name__ == "__main__":
    report(FAULTS)
