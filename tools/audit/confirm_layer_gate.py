"""The gate's gradient of flash-linear-attention's gated delta layer call, against float64. It needs a GPU."""

import importlib

import torch
import torch.nn.functional as F
from torch import Tensor

T, H, HV, D = 1024, 4, 8, 128


def recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, narrow: torch.dtype) -> Tensor:
    """In float64. Every operand of a product passes through `narrow`, and so does its cotangent."""

    def operand(x: Tensor) -> Tensor:
        return x.to(narrow).double()

    q, k = (
        operand(x / (x.square().sum(-1, True) + 1e-6).sqrt()).repeat_interleave(HV // H, 1) for x in (q, k)
    )
    state, rows = q.new_zeros(HV, D, D), []
    for t in range(T):
        state = state * g[t, :, None, None].exp()
        u = beta[t, :, None].sigmoid() * (v[t] - torch.einsum("hk,hkv->hv", k[t], operand(state)))
        state = state + torch.einsum("hk,hv->hkv", k[t], operand(u))
        rows.append(torch.einsum("hk,hkv->hv", q[t], operand(state)) * D**-0.5)
    return torch.stack(rows)


def main() -> None:
    library = importlib.import_module("fla.ops.gated_delta_rule")
    torch.manual_seed(0)
    shapes = (H, D), (H, D), (HV, D), (HV,), (HV,), (HV, D)
    q, k, v, raw, beta, do = (torch.randn(T, *shape, device="cuda").bfloat16() for shape in shapes)
    rate, bias = torch.linspace(1, 16, HV, device="cuda"), torch.full((HV,), -4.0, device="cuda")

    def by_recurrence(narrow: torch.dtype) -> Tensor:
        leaf = raw.double().requires_grad_()
        g = -rate * F.softplus(leaf + bias)
        o = recurrence(q.double(), k.double(), v.double(), g, beta.double(), narrow)
        return torch.autograd.grad(o, leaf, do.double())[0]

    exact, in_bf16, leaf = by_recurrence(torch.float64), by_recurrence(torch.bfloat16), raw.requires_grad_()
    fused = dict.fromkeys(
        ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True
    )
    o, _ = library.chunk_gated_delta_rule(
        *(x[None] for x in (q, k, v, leaf, beta)), A_log=rate.log(), dt_bias=bias, state_v_first=True, **fused
    )
    theirs = torch.autograd.grad(o, leaf, do[None])[0]

    g = -rate * F.softplus(raw.detach() + bias)
    print("RMS error over RMS value of dg\ngates           tokens  library  recurrence in bf16")
    for low, high in (-0.5, 0), (-2, -0.5), (-4, -2), (-99, -4):
        some = (low < g) & (g <= high)
        errors = [float((x - exact)[some].norm() / exact[some].norm()) for x in (theirs, in_bf16)]
        print(f"{low:5} to {high:<5}  {int(some.sum()):6}  {errors[0]:7.4f}  {errors[1]:7.4f}")


if __name__ == "__main__":
    main()
