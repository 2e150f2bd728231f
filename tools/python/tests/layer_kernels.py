"""PyTorch kernels for GDN-2, RWKV-7, Mamba-2, the convolution and the gated norm. They round as GPU kernels
or PyTorch layers do, and share no code with the noise models. All are correct."""

import torch
import torch.nn.functional as F
from arrangements import Arrangement, Product, to_tf32


def _products(dtype):
    def product(a, b, in_tf32=False):
        if dtype == torch.float32:
            return a @ b
        return Product.apply(a, b, to_tf32 if in_tf32 else lambda x: x.to(dtype).float())

    return product


def _run(step, chunk, tokens, states, cu_seqlens, shape):
    """`tokens` are [B, T, heads, width]. step(S, *chunk's tokens) has them as [heads, tokens, width]."""
    B, T, heads = tokens[0].shape[:3]
    tokens = [x.float().flatten(0, 1).transpose(0, 1) for x in tokens]
    offsets = [b * T for b in range(B + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    states = list(torch.zeros(len(offsets) - 1, heads, *shape) if states is None else states)
    outputs = [torch.zeros(heads, 0, shape[1])]
    for n in range(len(states)):
        for first in range(offsets[n], offsets[n + 1], chunk):
            last = min(first + chunk, offsets[n + 1])
            o, states[n] = step(states[n], *(x[:, first:last] for x in tokens))
            outputs.append(o)
    o = F.pad(torch.cat(outputs, 1), (0, 0, 0, B * T - offsets[-1]))
    return o.transpose(0, 1).reshape(B, T, heads, shape[1]), torch.stack(states)


def _inverse(overlaps):
    identity = torch.eye(overlaps.shape[1]).expand_as(overlaps)
    return torch.linalg.solve_triangular(overlaps.tril(-1), identity, upper=False, unitriangular=True)


def _corrections(product, inverse, y, x, S, residual_first):
    if residual_first:
        return product(inverse, y - product(x, S))
    return product(inverse, y) - product(product(inverse, x), S)


def gdn2(chunk=64, residual_first=False):
    scores = Arrangement(delta=True).scores

    def kernel(
        q, k, v, g, b, w, scale=None, initial_state=None, cu_seqlens=None, use_qk_l2norm_in_kernel=False
    ):
        product, (heads, V), K = _products(v.dtype), v.shape[2:], k.shape[-1]

        def step(S, q, k, v, g, b, w):
            G = g.cumsum(1)
            inverse = _inverse(scores(b * k, k, G, product))
            u = _corrections(product, inverse, w * v, b * k * G.exp(), S, residual_first)
            o = product(q * G.exp(), S) + product(scores(q, k, G, product), u)
            return o, S * G[:, -1:].exp().mT + product((k * (G[:, -1:] - G).exp()).mT, u)

        q, k = q.float(), k.float()
        if use_qk_l2norm_in_kernel:
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q * (scale or K**-0.5), k))
        o, states = _run(step, chunk, (q, k, v, g, b, w), initial_state, cu_seqlens, (K, V))
        return o.to(v.dtype), states

    return kernel


def rwkv7(chunk=16, residual_first=False):
    scores = Arrangement(delta=True).scores

    def kernel(r, w, k, v, a, b, scale=1.0, initial_state=None, cu_seqlens=None):
        product = _products(v.dtype)

        def step(S, r, w, k, v, a, b):
            G = w.cumsum(1)
            following = F.pad(a[:, 1:], (0, 0, 0, 1))
            of_b, of_k = (F.pad(scores(following, x, G, product)[:, :-1], (0, 0, 1, 0)) for x in (b, k))
            recall = -a * F.pad(G[:, :-1], (0, 0, 1, 0)).exp()
            u = _corrections(product, _inverse(-of_b), product(of_k, v), recall, S, residual_first)
            o, to_end = product(r * G.exp(), S), (G[:, -1:] - G).exp()
            o = o + product(scores(r, k, G, product), v) + product(scores(r, b, G, product), u)
            return o, S * G[:, -1:].exp().mT + product((k * to_end).mT, v) + product((b * to_end).mT, u)

        shape = k.shape[-1], v.shape[-1]
        o, states = _run(step, chunk, (r.float() * scale, w, k, v, a, b), initial_state, cu_seqlens, shape)
        return o.to(v.dtype), states

    return kernel


def mamba2(chunk=None, step_on_values=False):
    """It has mamba_ssm's parameters. Without `chunk` it takes the call's."""

    def kernel(
        x,
        dt,
        A,
        B,
        C,
        chunk_size,
        D=None,
        z=None,
        dt_bias=None,
        initial_states=None,
        cu_seqlens=None,
        dt_softplus=False,
        dt_limit=(0.0, float("inf")),
        return_final_states=False,
    ):
        product, (heads, V), K = _products(x.dtype), x.shape[2:], B.shape[-1]

        def step(S, x, dt, B, C):
            G = (dt * A[:, None, None]).cumsum(1)
            x, dt = (x * dt, torch.ones_like(dt)) if step_on_values else (x, dt)
            hidden = torch.ones(G.shape[1], G.shape[1], dtype=torch.bool).triu(1)
            weights = product(C, B.mT) * (G - G.mT).masked_fill(hidden, -torch.inf).exp() * dt.mT
            y = product(C, S) * G.exp() + product(weights, x)
            return y, S * G[:, -1:].exp() + product((B * (dt * (G[:, -1:] - G).exp())).mT, x)

        dt = dt.float() if dt_bias is None else dt.float() + dt_bias
        dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)[..., None]
        B, C = (y.float().repeat_interleave(heads // y.shape[2], 2) for y in (B, C))
        start = None if initial_states is None else initial_states.mT
        y, states = _run(step, chunk or chunk_size, (x, dt, B, C), start, cu_seqlens, (K, V))
        if D is not None:
            y = y + x.float() * D.view(heads, -1)
        if z is not None:
            y = y.to(x.dtype) * F.silu(z.float())
        if cu_seqlens is not None:  # later tokens belong to no sequence
            y = F.pad(y[:, : cu_seqlens[-1]], (0, 0, 0, 0, 0, x.shape[1] - int(cu_seqlens[-1])))
        return (y.to(x.dtype), states.mT) if return_final_states else y.to(x.dtype)

    return kernel


def causal_conv1d(fused=True):
    """A fused kernel works in fp32. The other is PyTorch's layers, in the weight's type."""

    def kernel(x, weight, bias=None, residual=None, initial_state=None, activation=None, cu_seqlens=None):
        (B, T, D), W = x.shape, weight.shape[1]
        dtype = torch.float32 if fused else weight.dtype
        offsets = [b * T for b in range(B + 1)] if cu_seqlens is None else cu_seqlens.tolist()
        states = x.new_zeros(len(offsets) - 1, D, W) if initial_state is None else initial_state
        taps, bias = weight.to(dtype)[:, None], None if bias is None else bias.to(dtype)
        tokens, outputs, finals = x.flatten(0, 1).to(dtype), [], []
        for begin, end, state in zip(offsets, offsets[1:], states, strict=False):
            window = torch.cat([state.to(dtype), tokens[begin:end].T], 1)
            y = F.conv1d(window, taps, bias, groups=D)[:, 1:].T
            outputs.append(y if activation is None else F.silu(y))
            finals.append(window[:, -W:].to(x.dtype))
        y = torch.cat(outputs)
        if residual is not None:
            y = y + residual.flatten(0, 1)[: offsets[-1]]
        return F.pad(y, (0, 0, 0, B * T - offsets[-1])).reshape(x.shape).to(x.dtype), torch.stack(finals)

    return kernel


def gated_rms_norm(fused=True):
    """A fused kernel works in fp32. The other casts the normalised rows back first, as transformers does."""

    def kernel(
        x,
        g,
        weight=None,
        bias=None,
        residual=None,
        eps=1e-6,
        activation="swish",
        norm_before_gate=True,
        group_size=None,
    ):
        gate = g.float().sigmoid() if activation == "sigmoid" else F.silu(g.float())
        u = x.float() if residual is None else (x.float() + residual if fused else (x + residual).float())
        u = (u if norm_before_gate else u * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
        y = (u * (u.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2)
        y = y if fused else y.to(x.dtype)
        y = y if weight is None else y * weight
        y = y if bias is None else y + bias
        return (y * gate if norm_before_gate else y).to(x.dtype)

    return kernel
