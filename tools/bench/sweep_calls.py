"""A point's random tensors, and the calls on them: ours and flash-linear-attention's."""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import peer_compile
import torch
from fla_verify import ops
from sweep_points import Point
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

Function = Callable[..., Any]
Call = Callable[[], dict[str, Tensor]]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FUSED_OPTIONS = "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"

# Paths under fla.ops. We have one kernel for them all, under the first name.
_FUNCTIONS = {
    "based": ("based.fused_chunk_based", "based.parallel_based"),
    "scaled_dot_kkt": ("common.chunk_scaled_dot_kkt.chunk_scaled_dot_kkt_fwd",),
    "solve_tril": ("utils.solve_tril.solve_tril",),
    "path_attn": ("path_attn.parallel.parallel_path_attn",),
}


def _paths(op: str) -> list[tuple[str, str, str]]:
    return [path.rpartition(".") for path in _FUNCTIONS.get(op, (f"{op}.chunk_{op}",))]


def our_function(op: str) -> Function:
    function: Function = getattr(ops, _paths(op)[0][2])
    return function


def peer_functions(op: str) -> dict[str, Function]:
    return {name: getattr(importlib.import_module(f"fla.ops.{where}"), name) for where, _, name in _paths(op)}


def new_layer_gate(uniform: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """A_log and dt_bias: a rate from 1 to 16 for each head's `uniform` value, and a typical step."""
    return (1 + 15 * uniform).log(), torch.full(g.shape[2:], -4.0, device=DEVICE)


class Problem:
    """Values as in a case line's default regimes."""

    def __init__(self, point: Point, seed: int = 0) -> None:
        torch.manual_seed(seed)
        self._point, self._dtype = point, _DTYPES[point.dtype]
        self._tokens = (1, point.batch * point.tokens) if point.packing else (point.batch, point.tokens)
        self.options: dict[str, Any] = {}
        if point.packing:
            offsets = list(itertools.accumulate(point.lengths(), initial=0))
            self.options["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32, device=DEVICE)
        self.inputs = self._inputs()
        self._cotangent: Tensor | None = None

    def _normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(*self._tokens, *shape, device=DEVICE, dtype=dtype or self._dtype)

    def _unit(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return normalize(self._normal(*shape, dtype=torch.float32), dim=-1).to(dtype or self._dtype)

    def _gate(self, *shape: int) -> Tensor:
        return logsigmoid(self._normal(*shape, dtype=torch.float32)).div_(16)

    def _inputs(self) -> dict[str, Tensor]:
        op, H, wide, D = self._point.op, self._point.heads, self._point.wide_heads, self._point.size
        if op == "based":
            return {"q": self._normal(H, 16), "k": self._normal(H, 16), "v": self._normal(H, D)}
        if op == "scaled_dot_kkt":
            return {"k": self._unit(H, D), "beta": self._normal(H).sigmoid()}
        if op == "solve_tril":
            k, beta = self._unit(H, 32, dtype=torch.bfloat16), self._normal(H, dtype=torch.bfloat16).sigmoid()
            A = ops.chunk_scaled_dot_kkt_fwd(k, beta=beta, chunk_size=D, **self.options)
            return {"A": A.to(self._dtype)}
        if op == "path_attn":
            return {
                "q": self._normal(wide, D),
                "k": self._normal(H, D),
                "v": self._normal(H, D),
                "w": self._unit(H, D, dtype=torch.float32),
                "beta": self._normal(H, dtype=torch.float32).sigmoid(),
                "g": self._gate(wide),
            }
        self.options["output_final_state"] = True
        if self._point.layer:
            return self._layer_inputs()
        inputs = {
            "q": self._normal(H, D),
            "k": self._unit(H, D) if op in ("delta_rule", "gated_delta_rule", "kda") else self._normal(H, D),
            "v": self._unit(wide, D) if op == "gated_oja_rule" else self._normal(wide, D),
            "initial_state": torch.randn(len(self._point.lengths()), wide, D, D, device=DEVICE),
        }
        if op != "delta_rule":
            channels = () if op in ("gated_delta_rule", "simple_gla") else (D,)
            inputs["gv" if op == "gated_oja_rule" else "g"] = self._gate(wide, *channels)
        if op not in ("gla", "simple_gla"):
            inputs["beta"] = self._normal(wide).sigmoid()
        return inputs

    def _layer_inputs(self) -> dict[str, Tensor]:
        """Slices of one projection, a raw gate with a new layer's rates, and a logit."""
        H, wide, D = self._point.heads, self._point.wide_heads, self._point.size
        self.options |= dict.fromkeys((*FUSED_OPTIONS, "state_v_first"), True)
        q, k, v = torch.split(self._normal(2 * H + wide, D), [H, H, wide], 2)
        g = self._normal(wide, D) if self._point.op == "kda" else self._normal(wide)
        beta = self._normal(wide)
        A_log, dt_bias = new_layer_gate(torch.rand(wide, device=DEVICE), g)
        return {"q": q, "k": k, "v": v, "g": g, "beta": beta, "A_log": A_log, "dt_bias": dt_bias.flatten()}

    def call(self, function: Function, backward: bool) -> Call:
        """As in training, the gradient flows in through the first output alone."""
        leaves = {name: x.detach().requires_grad_(backward) for name, x in self.inputs.items()}

        def run() -> dict[str, Tensor]:
            returned = function(**leaves, **self.options)
            o, *others = returned if isinstance(returned, tuple) else (returned,)
            results = {"o": o.detach()}
            if "output_final_state" in self.options:
                results["final_state"] = others[0].detach()
            if backward:
                if self._cotangent is None:
                    self._cotangent = torch.randn(o.shape, device=DEVICE, dtype=o.dtype)
                gradients = torch.autograd.grad(o, list(leaves.values()), self._cotangent)
                results |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
            return results

        return run


@functools.cache
def peer_tuning(row: Point, backward: bool) -> peer_compile.Tuning:
    problem = Problem(row)
    calls = [problem.call(function, backward) for function in peer_functions(row.op).values()]
    return peer_compile.tuning_of(lambda: [call() for call in calls])
