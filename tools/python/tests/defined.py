"""Operators that are defined by a reference, with kernels for them. A kernel takes the name of a fault."""

import torch
import torch.nn.functional as F
from fla_verify import define


def attention(q, k, v, scale=None, causal=True):
    logits = torch.einsum("bihk,bjhk->bhij", q.float(), k.float()) * (scale or q.shape[-1] ** -0.5)
    if causal:
        logits = logits + torch.full(logits.shape[-2:], -torch.inf).triu(1)
    return torch.einsum("bhij,bjhv->bihv", logits.softmax(-1), v.float()).to(v.dtype)


attention_op = define(
    attention, q="B T HQ K: query", k="B T H K: key", v="B T H V", returns="B T HQ V",
    scale=[None, 0.3], causal=[True, False],
)  # fmt: skip


def attention_kernel(q, k, v, scale=None, causal=True, *, fault=""):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if fault == "heads":
        k, v = (x.repeat(1, q.shape[1] // k.shape[1], 1, 1) for x in (k, v))
    if fault == "scale":
        scale = scale or v.shape[-1] ** -0.5
    if fault == "window":
        v = torch.cat([v[:, :, :64], v[:, :, 64:].detach()], 2)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True).transpose(
        1, 2
    )


def rms_norm(x, weight, eps=1e-6):
    return x * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight


rms_norm_op = define(rms_norm, x="B T D", weight="D", eps=[1e-6, 1e-3], returns="B T D")


def rms_norm_kernel(x, weight, eps=1e-6, *, fault=""):
    if fault == "padded":
        x, weight, width = F.pad(x, (0, -x.shape[-1] % 8)), F.pad(weight, (0, -x.shape[-1] % 8)), x.shape[-1]
        return F.rms_norm(x, x.shape[-1:], weight, eps)[..., :width]
    if fault == "last_row":
        return torch.cat(
            [rms_norm_kernel(x[:, :-1], weight, eps), rms_norm_kernel(x[:, -1:], weight.detach(), eps)], 1
        )
    return F.rms_norm(x, x.shape[-1:], weight, 1e-5 if fault == "eps" else eps)


def rope(x, base=10000.0):
    half = x.shape[-1] // 2
    angle = torch.arange(x.shape[1])[:, None, None] * base ** (-torch.arange(half) / half)
    a, b = x[..., :half], x[..., half:]
    return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1)


rope_op = define(rope, x="B T H D", D=[64, 6, 128], base=[1e4, 5e5], returns="B T H D")


def rope_kernel(x, base=10000.0, *, fault=""):
    """As a product of complex numbers, in fp32."""
    half, position = x.shape[-1] // 2, torch.arange(x.shape[1], dtype=torch.float32, device=x.device)
    position = {"wraps": position % 512, "bf16": position.bfloat16().float()}.get(fault, position)
    frequency = (1e4 if fault == "base" else base) ** (-torch.arange(half, device=x.device) / half)
    angle = position[:, None, None] * frequency
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


product_op = define(lambda a, b: a @ b, name="product", a="M K", b="K P", returns="M P")


def product_kernel(a, b, *, fault=""):
    if fault == "tail":
        whole = max(a.shape[1] // 8 * 8, 1)
        return a[:, :whole] @ b[:whole]
    if fault == "strides":
        a = a.flatten().view(a.shape[::-1]).T if a.shape[0] > 128 else a
    if fault == "bf16":
        return (a.bfloat16() @ b.bfloat16()).to(a.dtype)
    return a @ b


def delta(q, k, v, g=None, beta=None, scale=None, initial_state=None, output_final_state=True):
    B, T, H, K = q.shape
    state = torch.zeros(B, H, K, v.shape[-1]) if initial_state is None else initial_state.float()
    o = torch.zeros_like(v, dtype=torch.float32)
    for t in range(T):
        state = state if g is None else state * g[:, t, :, None, None].exp()
        error = v[:, t] - (k[:, t, :, :, None] * state).sum(-2)
        error = error if beta is None else error * beta[:, t, :, None]
        state = state + k[:, t, :, :, None] * error[:, :, None]
        o[:, t] = (q[:, t, :, :, None] * state).sum(-2) * (scale or K**-0.5)
    return o.to(v.dtype), state if output_final_state else None


# It has the built-in operator's name, and so judges that operator's recordings and mutants.
delta_op = define(
    delta,
    name="gated_delta_rule",
    q="B T H K: query",
    k="B T H K: unit",
    v="B T HV V",
    g="B T HV: log_decay",
    beta="B T HV: step",
    initial_state="B HV K V: state",
    scale=[None, 0.3],
    output_final_state=[True, False],
    returns={"o": "B T HV V", "final_state": "B HV K V: if output_final_state"},
)
