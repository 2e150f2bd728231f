"""Chunked PyTorch kernels for the recurrences on keys, which round as GPU kernels do and share no code with
the noise model. All are correct unless `fault` is set."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F


def to_tf32(x):
    return (x.contiguous().view(torch.int32) >> 13 << 13).view(torch.float32)


class Product(torch.autograd.Function):
    """a @ b on tensor cores: `narrow` rounds every operand, the backward's too."""

    @staticmethod
    def forward(ctx, a, b, narrow):
        ctx.narrow, ctx.operands = narrow, (narrow(a), narrow(b))
        return torch.matmul(*ctx.operands)

    @staticmethod
    def backward(ctx, d):
        (a, b), d = ctx.operands, ctx.narrow(d)
        return d @ b.mT, a.mT @ d, None


class OnCotangent(torch.autograd.Function):
    """x itself, with `change` applied to its cotangent."""

    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, d):
        return ctx.change(d), None


class TotalLessPrefix(torch.autograd.Function):
    """A running sum over tokens whose backward takes each suffix as the total less a prefix."""

    @staticmethod
    def forward(ctx, g):
        return g.cumsum(-2)

    @staticmethod
    def backward(ctx, d):
        return d - d.cumsum(-2) + d.sum(-2, keepdim=True)


@dataclass
class Arrangement:
    """Tensors are [heads, tokens, width]. A gate for each head has width 1."""

    delta: bool  # whether a write corrects what the state already holds
    chunk: int = 64
    residual_first: bool = False  # v - k S is formed before the inverse is applied
    block: int = 16  # pairs from different blocks meet in a tf32 product, if the gate is per channel
    total_less_prefix: bool = False  # for 16-bit inputs only
    fault: bool = False  # the column sums of the gate's gradient are taken from a bf16 copy

    def scores(self, a, k, G, product):
        size = G.shape[1]
        if G.shape[-1] == 1:
            columns = G.mT.expand(-1, size, size)
            if self.fault:
                columns = OnCotangent.apply(columns, lambda d: d.bfloat16().float())
            hidden = torch.ones(size, size, dtype=torch.bool).triu(1)
            return product(a, k.mT) * (G - columns).masked_fill(hidden, -torch.inf).exp()
        rows = []
        for first in range(0, size, self.block):
            own, edge = slice(first, first + self.block), G[:, first : first + 1].detach()
            count = G[:, own].shape[1]
            hidden = torch.ones(count, count, dtype=torch.bool).triu(1)[..., None]
            decay = (G[:, own, None] - G[:, None, own]).masked_fill(hidden, -torch.inf).exp()
            near = (a[:, own, None] * k[:, None, own] * decay).sum(-1)
            reads, writes = a[:, own] * (G[:, own] - edge).exp(), k[:, :first] * (edge - G[:, :first]).exp()
            far = product(reads, writes.mT, in_tf32=True)
            rows.append(F.pad(torch.cat([far, near], -1), (0, size - first - count)))
        return torch.cat(rows, 1)

    def step(self, q, k, v, g, beta, S, dtype):
        def product(a, b, in_tf32=False):
            if dtype == torch.float32:
                return a @ b
            return Product.apply(a, b, to_tf32 if in_tf32 else lambda x: x.to(dtype).float())

        narrow_sums = self.total_less_prefix and dtype != torch.float32
        G = TotalLessPrefix.apply(g) if narrow_sums else g.cumsum(1)
        last = G[:, -1:]
        if self.delta:
            overlaps = (beta * self.scores(k, k, G, product)).tril(-1)
            identity = torch.eye(G.shape[1]).expand_as(overlaps)
            inverse = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
            if self.residual_first:
                v = product(inverse, beta * (v - product(k * G.exp(), S)))
            else:
                v = product(inverse, beta * v) - product(product(inverse, beta * k * G.exp()), S)
        o = product(q * G.exp(), S) + product(self.scores(q, k, G, product), v)
        return o, S * last.exp().mT + product((k * (last - G).exp()).mT, v)

    def sequence(self, tokens, S, dtype):
        outputs = [tokens[2][:, :0]]
        for first in range(0, tokens[0].shape[1], self.chunk):
            o, S = self.step(*(x[:, first : first + self.chunk] for x in tokens), S, dtype)
            outputs.append(o)
        return torch.cat(outputs, 1), S


def kernel(op, **how):
    """A kernel for delta_rule, gated_delta_rule, kda, simple_gla or gla. `how` sets Arrangement's fields."""
    arrangement = Arrangement(delta=not op.endswith("gla"), **how)

    def chunked(
        q,
        k,
        v,
        g=None,
        beta=None,
        A_log=None,
        dt_bias=None,
        scale=None,
        initial_state=None,
        cu_seqlens=None,
        use_q_l2norm=False,
        use_k_l2norm=False,
    ):
        dtype, (B, T, heads, V), K = v.dtype, v.shape, k.shape[-1]
        q, k = (
            (x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() if norm else x.float())
            for x, norm in ((q, use_q_l2norm), (k, use_k_l2norm))
        )
        q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q * (scale or K**-0.5), k))
        g = torch.zeros(B, T, heads) if g is None else g.float()
        g = g if g.dim() == 4 else g[..., None]
        if A_log is not None:
            g = -A_log.exp()[:, None] * F.softplus(g if dt_bias is None else g + dt_bias.view(heads, -1))
        beta = torch.ones(B, T, heads) if beta is None else beta.float()
        tokens = [x.flatten(0, 1).transpose(0, 1) for x in (q, k, v.float(), g, beta[..., None])]

        offsets = [b * T for b in range(B + 1)] if cu_seqlens is None else cu_seqlens.tolist()
        states = torch.zeros(len(offsets) - 1, heads, K, V) if initial_state is None else initial_state
        parts = [
            arrangement.sequence([x[:, begin:end] for x in tokens], S, dtype)
            for begin, end, S in zip(offsets, offsets[1:], states, strict=False)
        ]
        o = F.pad(torch.cat([o for o, _ in parts], 1), (0, 0, 0, B * T - offsets[-1]))
        return o.transpose(0, 1).reshape(B, T, heads, V).to(dtype), torch.stack([S for _, S in parts])

    return chunked
