"""Gate gradients of flash-linear-attention's chunked kernels under steep gates, against float64.

It needs a GPU. Beside each stands the recurrence with a product's operands and their cotangents in bf16.
"""

import functools
import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

T, H, K, V = 70, 2, 64, 32


def product(formula: str, a: Tensor, b: Tensor, narrow: torch.dtype) -> Tensor:
    return torch.einsum(formula, a.to(narrow).double(), b.to(narrow).double())


def oja_rule2(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, c: Tensor, narrow: torch.dtype
) -> Tensor:
    state, rows = q.new_zeros(H, K, V), []
    for t in range(T):
        state = state * g[t, :, None].exp()
        write = c[t] * k[t] - product("hkv,hv->hk", state, b[t] * v[t], narrow)
        state = state + product("hk,hv->hkv", write, v[t], narrow)
        rows.append(product("hk,hkv->hv", q[t], state, narrow) * K**-0.5)
    return torch.stack(rows)


def gsa(q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor, narrow: torch.dtype) -> Tensor:
    """With as many slots as V."""
    keys, values, rows = q.new_zeros(H, V, K), q.new_zeros(H, V, V), []
    for t in range(T):
        keys = keys * g[t, :, :, None].exp() + product("hm,hk->hmk", s[t], k[t], narrow)
        values = values * g[t, :, :, None].exp() + product("hm,hv->hmv", s[t], v[t], narrow)
        weights = (product("hk,hmk->hm", q[t], keys, narrow) * K**-0.5).softmax(-1)
        rows.append(product("hm,hmv->hv", weights, values, narrow))
    return torch.stack(rows)


def compare(
    name: str, recurrence: Callable[..., Tensor], tensors: list[Tensor], g: Tensor, do: Tensor
) -> None:
    def gradient(function: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
        o = function(*inputs)
        return torch.autograd.grad(o, g, do.to(o.dtype))[0]

    kernel = getattr(importlib.import_module("fla.ops"), name)
    theirs = gradient(lambda *inputs: kernel(*(x[None] for x in inputs))[0][0], tensors)
    exact, in_bf16 = (
        gradient(functools.partial(recurrence, narrow=narrow), [x.double() for x in tensors])
        for narrow in (torch.float64, torch.bfloat16)
    )
    errors = [float((x - exact).norm() / exact.norm()) for x in (theirs, in_bf16)]
    print(f"{name:22}  {float(g.detach().min()):13.0f}  {errors[0]:7.4f}  {errors[1]:7.4f}", flush=True)


def main() -> None:
    torch.manual_seed(0)
    q, k, c, v, b, do = (torch.randn(T, H, size, device="cuda").bfloat16() for size in (K, K, K, V, V, V))
    b, c = b.sigmoid(), c.sigmoid()
    print("RMS error over RMS value of the gate's gradient")
    print("kernel                  gates down to  library  recurrence in bf16")
    for name in ("chunk_gated_oja_rule2", "chunk_gsa"):
        for steepest in (1, 10, 40):
            g = (-steepest * torch.rand(T, H, V, device="cuda")).requires_grad_()
            if name == "chunk_gsa":
                compare(name, gsa, [q, k, v, b, g], g, do)
            else:
                compare(name, oja_rule2, [q, k, F.normalize(v, dim=-1), g, b, c], g, do)


if __name__ == "__main__":
    main()
