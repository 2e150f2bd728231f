"""The gate's gradient of flash-linear-attention's chunk_gated_oja_rule2 under steep gates, against float64.

It needs a GPU. Beside it stands the recurrence with a product's operands and their cotangents in bf16.
"""

import importlib

import torch
import torch.nn.functional as F
from torch import Tensor

T, H, K, V = 70, 2, 64, 32


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, c: Tensor, narrow: torch.dtype
) -> Tensor:
    def product(formula: str, x: Tensor, y: Tensor) -> Tensor:
        return torch.einsum(formula, x.to(narrow).double(), y.to(narrow).double())

    q, k, v, g, b, c = (x.double() for x in (q, k, v, g, b, c))
    state, rows = q.new_zeros(H, K, V), []
    for t in range(T):
        state = state * g[t, :, None].exp()
        write = c[t] * k[t] - product("hkv,hv->hk", state, b[t] * v[t])
        state = state + product("hk,hv->hkv", write, v[t])
        rows.append(product("hk,hkv->hv", q[t], state) * K**-0.5)
    return torch.stack(rows)


def main() -> None:
    kernel = importlib.import_module("fla.ops.gated_oja_rule2").chunk_gated_oja_rule2
    torch.manual_seed(0)
    q, k, c, v, b, do = (torch.randn(T, H, size, device="cuda").bfloat16() for size in (K, K, K, V, V, V))
    v, b, c = F.normalize(v, dim=-1), b.sigmoid(), c.sigmoid()
    print("RMS error over RMS value of the gate's gradient\ngates down to  library  recurrence in bf16")
    for steepest in (1, 10, 40):
        g = (-steepest * torch.rand(T, H, V, device="cuda")).requires_grad_()
        outputs = [recurrence(q, k, v, g, b, c, narrow) for narrow in (torch.float64, torch.bfloat16)]
        outputs.append(kernel(*(x[None] for x in (q, k, v, g, b, c)))[0][0])
        exact, in_bf16, theirs = (torch.autograd.grad(o, g, do.to(o.dtype))[0] for o in outputs)
        errors = [float((x - exact).norm() / exact.norm()) for x in (theirs, in_bf16)]
        print(f"{-steepest:13}  {errors[0]:7.4f}  {errors[1]:7.4f}", flush=True)


if __name__ == "__main__":
    main()
