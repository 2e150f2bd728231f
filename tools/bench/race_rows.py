"""The race's rows, their tensors, and each side's own way to call its kernel. Heads have 128 channels."""

import functools
import importlib
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from fla_verify import ops
from sweep_calls import DEVICE, FUSED_OPTIONS, new_layer_gate
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize, softplus

SIZE = 128
Tensors = dict[str, Tensor]
Kernel = Callable[[], Any]  # gives o, and the final state as [N, HV, V, K], each draft's, or None


@dataclass(frozen=True)
class Row:
    op: str
    batch: int
    tokens: int
    heads: int
    peers: str
    gate: str = ""  # a raw one, with the other fused options: "layer", or bounded and "slow" or "steep"
    backward: bool = False
    sequences: int = 0  # of random lengths, packed into the one batch row
    in_place: torch.dtype | None = None  # the type of a state that a decode step overwrites
    wide_heads: int = 32
    invariant: bool = False  # whether we run in the batch-invariant mode
    drafts: bool = False  # whether the state after each token is stored

    @property
    def is_step(self) -> bool:
        return self.tokens == 1 or self.drafts

    @property
    def shape(self) -> str:
        count = f"{self.sequences} ragged in" if self.sequences else f"B{self.batch}"
        return f"{count} T{self.tokens} H{self.heads} HV{self.wide_heads}"

    def offsets(self) -> list[int]:
        if not self.sequences:
            return list(range(0, self.batch * self.tokens + 1, self.tokens))
        return [0, *sorted(random.Random(0).sample(range(1, self.tokens), self.sequences - 1)), self.tokens]

    def cu_seqlens(self, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(self.offsets(), dtype=dtype, device=DEVICE)

    def shrunk(self) -> "Row":
        sizes = {"batch": min(self.batch, 2), "tokens": min(self.tokens, 40), "heads": 2}
        return replace(self, **sizes, wide_heads=2 * self.wide_heads // self.heads)  # type: ignore[arg-type]


_GDN, _KDA = Row("gated_delta_rule", 8, 2048, 16, "flashinfer"), Row("kda", 8, 2048, 32, "cudnn")
ROWS = {
    "gdn-layer": replace(_GDN, gate="layer", peers="fla flashinfer flashqla"),
    "gdn-layer-backward": replace(_GDN, gate="layer", peers="fla flashqla", backward=True),
    "kda-layer": replace(_KDA, gate="layer", peers="fla cudnn"),
    "kda-layer-backward": replace(_KDA, gate="layer", peers="fla cudnn", backward=True),
    "gdn": replace(_GDN, peers="flashinfer flashqla"),
    "gdn-ragged": replace(_GDN, batch=1, tokens=16384, sequences=32),
    "gdn-long": replace(_GDN, batch=1, tokens=16384),
    "gdn-narrow": replace(_GDN, batch=1, tokens=32768, heads=2, wide_heads=8),
    "gdn-backward": replace(_GDN, peers="flashqla", backward=True),
    "kda": _KDA,
    "kda-bounded": replace(_KDA, gate="slow", peers="cudnn flashkda"),
    "kda-bounded-long": replace(_KDA, batch=1, tokens=8192, gate="steep", peers="cudnn flashkda"),
    "kda-backward": replace(_KDA, backward=True),
    "kda-long": replace(_KDA, batch=1, tokens=16384),
}
for _name in ("gdn", "gdn-long", "kda", "kda-long"):
    ROWS[f"{_name}-invariant"] = replace(ROWS[_name], invariant=True, peers=ROWS[_name].peers.split()[0])
_STEPS = {
    "gdn-decode": replace(_GDN, peers="fla"),
    "kda-decode": replace(_KDA, peers="fla"),
    "gdn-in-place": replace(_GDN, in_place=torch.float32, peers="flashinfer fla"),
    "gdn-in-place-bf16": replace(_GDN, in_place=torch.bfloat16),
}
for (_name, _row), _batch in itertools.product(_STEPS.items(), (1, 16, 256)):
    ROWS[f"{_name}-{_batch}"] = replace(_row, batch=_batch, tokens=1, gate="layer")
for (_name, _type), _batch in itertools.product(
    [("gdn-drafts", torch.float32), ("gdn-drafts-bf16", torch.bfloat16)], (16, 128)
):
    ROWS[f"{_name}-{_batch}"] = Row(
        "gated_delta_rule", _batch, 4, 16, "flashinfer vllm", "layer", in_place=_type, drafts=True
    )

LOWER_BOUND = -5.0


def tensors_of(row: Row, raw: bool) -> Tensors:
    """Every side gets the same values. Unless it takes them `raw`, they are activated for it, and dense."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(row.batch, row.tokens, *shape, device=DEVICE, dtype=torch.bfloat16)

    torch.manual_seed(0)
    heads = [row.heads, row.heads, row.wide_heads]
    q, k, v = torch.split(normal(sum(heads), SIZE), heads, 2)
    g, beta = normal(row.wide_heads, *[SIZE] * (row.op == "kda")), normal(row.wide_heads)
    A_log, dt_bias = torch.rand(row.wide_heads, device=DEVICE), torch.rand(g.shape[2:], device=DEVICE)
    if row.gate != "steep":
        A_log, dt_bias = new_layer_gate(A_log, g)
    x = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "A_log": A_log, "dt_bias": dt_bias}
    if row.is_step:
        x["initial_state"] = torch.randn(row.batch, row.wide_heads, SIZE, SIZE, device=DEVICE).to(
            row.in_place
        )
    if raw:
        return x if row.gate == "layer" and not row.in_place else {n: t.contiguous() for n, t in x.items()}
    rate = A_log.exp().view(-1, *[1] * (row.op == "kda"))
    g = -rate * softplus(g + dt_bias) if row.gate else logsigmoid(g.float()) / 16
    q, k = (normalize(t.float(), dim=-1).bfloat16().contiguous() for t in (q, k))
    return {"q": q, "k": k, "v": v.contiguous(), "g": g, "beta": beta.sigmoid()}


def options_of(row: Row, raw: bool) -> dict[str, Any]:
    """Under flash-linear-attention's names."""
    bound = {"lower_bound": LOWER_BOUND} if row.gate in ("slow", "steep") else {}
    return dict.fromkeys(FUSED_OPTIONS, raw) | bound


def _like_fla(module: Any, row: Row, x: Tensors) -> Kernel:
    function = getattr(module, f"{'fused_recurrent' if row.tokens == 1 else 'chunk'}_{row.op}")
    options = options_of(row, bool(row.gate)) | {
        "output_final_state": not row.backward,
        "state_v_first": True,
    }
    options |= {"inplace_final_state": True} if row.in_place and module is ops else {}
    options |= {"cu_seqlens": row.cu_seqlens()} if row.sequences else {}
    x |= {"dt_bias": x["dt_bias"].flatten()} if row.gate else {}
    return lambda: function(**x, **options)


def _draft_pool(row: Row, x: Tensors) -> tuple[Tensor, Tensor]:
    """As vLLM holds drafts: packed, with a slot for each. The last accepted one's slot has the state."""
    count, state = row.batch * row.tokens, x["initial_state"]
    table = torch.arange(1, count + 1, dtype=torch.int32, device=DEVICE).view(row.batch, row.tokens)
    sequences = torch.arange(row.batch, dtype=torch.int32, device=DEVICE)
    pool, columns = state.new_zeros(count + 1, *state.shape[1:]), sequences % row.tokens
    pool[table[sequences, columns]] = state
    x |= {name: x[name].flatten(0, 1)[None] for name in ("q", "k", "v", "g", "beta")}
    x |= {"initial_state": pool, "cu_seqlens": row.cu_seqlens(), "num_accepted_tokens": columns + 1}
    return table, torch.unflatten(pool[1:], 0, table.shape)


def _ours(row: Row, x: Tensors) -> Kernel:
    ops.batch_invariant(row.invariant)
    if not row.drafts:
        return _like_fla(ops, row, x)
    table, states = _draft_pool(row, x)
    flags = dict.fromkeys(("use_q_l2norm", "use_k_l2norm", "beta_is_logit", "state_v_first"), True)
    step: Any = functools.partial(ops.serve, row.op, **x, **flags, state_indices=table)  # type: ignore[arg-type]
    return lambda: (step()[0][0], states)


def _vllm(row: Row, x: Tensors) -> Kernel:
    module = importlib.import_module("vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating")
    table, states = _draft_pool(row, x)
    x |= {"a": x.pop("g"), "b": x.pop("beta"), "ssm_state_indices": table}
    return lambda: (
        module.fused_sigmoid_gating_delta_rule_update(**x, use_qk_l2norm_in_kernel=True)[0][0],
        states,
    )


def _fla(row: Row, x: Tensors) -> Kernel:
    return _like_fla(importlib.import_module(f"fla.ops.{row.op}"), row, x)


def _packed(x: Tensors) -> list[Tensor]:
    return [x[name].flatten(0, 1) for name in ("q", "k", "v", "g", "beta")]


def _flashinfer(row: Row, x: Tensors) -> Kernel:
    if not row.is_step:
        prefill = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
        x |= {"g": x["g"].exp(), "beta": x["beta"].float()}
        longest = max(end - begin for begin, end in itertools.pairwise(row.offsets()))
        options = {
            "output_final_state": True,
            "cu_seqlens": row.cu_seqlens(torch.int64),
            "max_seqlen": longest,
        }
        return lambda: prefill(*_packed(x), **options)
    module = importlib.import_module("flashinfer.gdn_decode")
    step = functools.partial(module.gated_delta_rule_decode_pretranspose, state=None, backend="flashinfer")
    x |= {"a": x.pop("g"), "b": x.pop("beta"), "output": torch.empty_like(x["v"])}
    if row.in_place == torch.float32 and not row.drafts:
        return functools.partial(step, state=x.pop("initial_state"), **x)
    x["initial_state_indices"] = torch.arange(
        row.batch, dtype=torch.int32, device=DEVICE
    )  # else it makes them
    if not row.drafts:
        return functools.partial(step, **x)
    states = x["initial_state"].new_empty(row.batch, row.tokens, row.wide_heads, SIZE, SIZE)
    verify = module.gated_delta_rule_mtp if row.in_place == torch.float32 else step
    return lambda: (verify(**x, intermediate_states_buffer=states, disable_state_update=True)[0], states)


def _flashqla(row: Row, x: Tensors) -> Kernel:
    function = importlib.import_module("flash_qla").chunk_gated_delta_rule

    def call() -> Any:
        o, state = function(**x, output_final_state=not row.backward)
        return o, None if row.backward else state.mT

    return call


def _flashkda(row: Row, x: Tensors) -> Kernel:
    def call() -> Any:
        forward(**x, scale=SIZE**-0.5, out=o, lower_bound=LOWER_BOUND, final_state=state)
        return o, state

    forward, o = importlib.import_module("flash_kda").fwd, torch.empty_like(x["v"])
    state = torch.empty(row.batch, row.wide_heads, SIZE, SIZE, device=DEVICE)
    return call


def _cudnn(row: Row, x: Tensors) -> Kernel:
    function = importlib.import_module("cudnn.linear_attention").kimi_delta_attention
    x |= {"g": x["g"].float(), "beta": x["beta"].float()}  # else it would convert them in each call
    options: dict[str, Any] = {"output_final_state": not row.backward, "plan_name": "kda_hopper_cuda"}
    if "A_log" in x:
        options |= {"a_log": x["A_log"], "dt_bias": x["dt_bias"], "gate_lower_bound": LOWER_BOUND}
        options |= dict.fromkeys(("safe_gate", "use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel"), True)
    offsets = row.cu_seqlens()
    return lambda: function(*_packed(x), offsets, **options)


@dataclass(frozen=True)
class Side:
    title: str
    module: str
    distribution: str
    bind: Callable[[Row, Tensors], Kernel]  # may convert the tensors, in the dictionary; that is not timed
    fuses: Callable[[Row], bool] = lambda row: True  # whether it can take this row's raw inputs


SIDES = {
    "ours": Side("fla-verify", "fla_verify", "fla-verify", _ours),
    "fla": Side("FLA", "fla", "fla-core", _fla),
    "flashinfer": Side("FlashInfer", "flashinfer", "flashinfer-python", _flashinfer, lambda r: r.is_step),
    "vllm": Side("vLLM", "vllm", "vllm", _vllm),
    "flashqla": Side("FlashQLA", "flash_qla", "flash-qla", _flashqla, lambda row: False),
    "flashkda": Side("FlashKDA", "flash_kda", "flash-kda", _flashkda),
    "cudnn": Side("cuDNN", "cudnn", "nvidia-cudnn-frontend", _cudnn, lambda row: row.gate != "layer"),
}
