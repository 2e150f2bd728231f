"""Functions with the parameter lists of vLLM 0.36.0, SGLang 1.0.1 and FlashInfer 0.7.2, which do on the CPU
what those engines' kernels are meant to. They assert what the engines' wrappers assert, and what their
kernels assume.
"""

import functools
import inspect
import itertools
from types import SimpleNamespace

import torch
import torch.nn.functional as F


def takes(parameters):
    """Gives the function these parameters. It gets their values as the members of its one argument."""
    signature = inspect.signature(eval(f"lambda {parameters}: None"))

    def decorate(body):
        def function(**arguments):
            bound = signature.bind(**arguments)
            bound.apply_defaults()
            return body(SimpleNamespace(**bound.arguments))

        function.__signature__, function.__name__ = signature, body.__name__
        return function

    return decorate


class Tokens:
    """Rows of tokens [B, T, heads, ...], and the recurrence on states [HV, V, K]."""

    def __init__(self, q, k, v, g, beta, scale, normalise, cu_seqlens):
        self.o = torch.empty(v.shape, dtype=v.dtype)
        offsets = (
            range(0, q.shape[0] * q.shape[1] + 1, q.shape[1]) if cu_seqlens is None else cu_seqlens.tolist()
        )
        self.sequences = list(enumerate(itertools.starmap(range, itertools.pairwise(offsets))))
        q, k, self.v, g, self.beta = (x.flatten(0, 1).double() for x in (q, k, v, g, beta))
        if normalise:
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
        self.q, self.k = (x.repeat_interleave(v.shape[2] // x.shape[1], 1) for x in (q, k))
        self.decay = (g if g.ndim == 3 else g[..., None]).exp()
        self.zeros = torch.zeros(*v.shape[2:], k.shape[-1])

    def step(self, state, t):
        state = state.double() * self.decay[t, :, None]
        error = self.beta[t, :, None] * (self.v[t] - (state * self.k[t, :, None]).sum(-1))
        state = state + error[..., None] * self.k[t, :, None]
        self.o.flatten(0, 1)[t] = (state * self.q[t, :, None]).sum(-1)
        return state

    def states(self, start, tokens):
        """Before the first token, and after each."""
        return list(itertools.accumulate(tokens, self.step, initial=start.clone()))


def raw_gate(c, lower_bound=None):
    x, rate = c.a.double() + c.dt_bias.view(c.a.shape[2:]), c.A_log.exp().view(-1, *[1] * (c.a.ndim - 3))
    return -rate * F.softplus(x) if lower_bound is None else lower_bound * (rate * x).sigmoid()


def require_pool(pool, *indices):
    assert pool[0].is_contiguous()
    assert all(x is None or (x.is_contiguous() and x.dtype in (torch.int32, torch.int64)) for x in indices)


@takes(
    "q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None, "
    "chunk_indices=None, chunk_offsets=None, use_qk_l2norm_in_kernel=False, core_attn_out=None, "
    "checkpoint_state=None, checkpoint_offsets=None"
)
def vllm_prefill(c):
    assert c.core_attn_out.is_contiguous()
    assert (c.checkpoint_state is None) == (c.checkpoint_offsets is None)
    x = Tokens(c.q, c.k, c.v, c.g, c.beta, c.scale, c.use_qk_l2norm_in_kernel, c.cu_seqlens)
    final = []
    for n, tokens in x.sequences:
        states = x.states(x.zeros if c.initial_state is None else c.initial_state[n], tokens)
        final.append(states[-1].float())
        if c.checkpoint_state is not None and c.checkpoint_offsets[n] in range(64, len(tokens), 64):
            assert c.checkpoint_state.is_contiguous()
            c.checkpoint_state[n] = states[c.checkpoint_offsets[n]]
    return c.core_attn_out.copy_(x.o), torch.stack(final) if c.output_final_state else None


@takes(
    "A_log, a, b, dt_bias, q, k, v, beta=1.0, threshold=20.0, scale=None, initial_state=None, "
    "inplace_final_state=True, cu_seqlens=None, ssm_state_indices=None, num_accepted_tokens=None, "
    "use_qk_l2norm_in_kernel=False, is_kda=False, beta_scale=1.0"
)
def vllm_update(c):
    assert (c.beta, c.threshold, c.is_kda) == (1, 20, c.a.ndim == 4)
    pool, table = c.initial_state, c.ssm_state_indices
    require_pool(pool, table, c.num_accepted_tokens)
    beta = c.beta_scale * c.b.double().sigmoid()
    x = Tokens(c.q, c.k, c.v, raw_gate(c), beta, c.scale, c.use_qk_l2norm_in_kernel, c.cu_seqlens)
    beside = pool.new_empty(c.q.shape[1], *pool.shape[1:])
    for n, tokens in x.sequences:
        row = table.flatten()[n * table.stride(0) :]
        start = row[0 if c.num_accepted_tokens is None else max(c.num_accepted_tokens[n] - 1, 0)]
        for t, state in enumerate(x.states(pool[start], tokens)[1:] if start > 0 else ()):
            if not c.inplace_final_state:
                beside[tokens[t]] = state
            elif row[t] > 0:
                pool[row[t]] = state
    return x.o, pool if c.inplace_final_state else beside


@takes(
    "mixed_qkv, a, b, A_log, dt_bias, scale, initial_state, out, ssm_state_indices, "
    "use_qk_l2norm_in_kernel=False"
)
def vllm_packed_decode(c):
    require_pool(c.initial_state, c.ssm_state_indices)
    heads, values, keys = c.initial_state.shape[1:]
    assert c.out.is_contiguous()
    assert c.out.shape == (len(c.a), 1, heads, values)
    assert c.mixed_qkv.ndim == c.a.ndim == c.b.ndim == 2
    narrow = (c.mixed_qkv.shape[1] - heads * values) // 2
    q, k, v = c.mixed_qkv[:, None].split([narrow, narrow, heads * values], -1)
    q, k, v, c.a = q.unflatten(-1, (-1, keys)), k.unflatten(-1, (-1, keys)), v.view_as(c.out), c.a[:, None]
    x = Tokens(
        q, k, v, raw_gate(c), c.b[:, None].double().sigmoid(), c.scale, c.use_qk_l2norm_in_kernel, None
    )
    for n, slot in enumerate(c.ssm_state_indices):
        if slot > 0:
            c.initial_state[slot] = x.step(c.initial_state[slot], n)
    return c.out.copy_(x.o), c.initial_state


@takes(
    "q, k, v, g, beta, scale=None, initial_state=None, initial_state_indices=None, cu_seqlens=None, "
    "head_first=False, use_qk_l2norm_in_kernel=False, inplace_update=True, chunk_indices=None, "
    "chunk_offsets=None, out=None, output_indices=None, track_state=None, track_chunk_idx=None"
)
def sglang_prefill(c):
    require_pool(c.initial_state, c.initial_state_indices)
    assert (c.out is None) == (c.output_indices is None)
    assert c.track_state is None or c.track_state.dtype == torch.float32
    x = Tokens(c.q, c.k, c.v, c.g, c.beta, c.scale, c.use_qk_l2norm_in_kernel, c.cu_seqlens)
    h = []
    for (n, tokens), slot in zip(x.sequences, c.initial_state_indices, strict=True):
        states = x.states(c.initial_state[slot] if slot >= 0 else x.zeros, tokens)
        entering = states[:-1:64]
        h += [state.to(c.k.dtype) for state in entering]
        if c.track_state is not None and c.track_chunk_idx[n] in range(len(entering)):
            c.track_state[n] = entering[c.track_chunk_idx[n]]
        if slot >= 0 and c.inplace_update:
            c.initial_state[slot] = states[-1]
    return x.o, None, torch.stack(h).unflatten(0, (len(c.q), -1))


@takes(
    "A_log, a, dt_bias, softplus_beta, softplus_threshold, q, k, v, b, initial_state_source, "
    "initial_state_indices, scale=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None, is_kda=False, "
    "lower_bound=None, disable_state_update=False, intermediate_states_buffer=None, "
    "intermediate_state_indices=None, cache_steps=None, retrieve_parent_token=None, cache_ring=False, "
    "replayssm_rawv=None, replayssm_rawk=None, replayssm_g=None, replayssm_beta=None, ring_indices=None, "
    "match_cutedsl_decode=False, round_beta_to_input_dtype=False, u_states_buffer=None, "
    "k_states_buffer=None, g_states_buffer=None"
)
def sglang_update(c):
    assert (c.softplus_beta, c.softplus_threshold, c.is_kda) == (1, 20, c.a.ndim == 4)
    pool, scratch = c.initial_state_source, c.intermediate_states_buffer
    require_pool(pool, c.initial_state_indices, c.intermediate_state_indices)
    assert all(y[0, 0].is_contiguous() for y in (c.q, c.k, c.v, c.a, c.b))
    assert len(c.q) == 1 or c.q.stride(0) == c.q.shape[1] * c.q.stride(1)
    g, beta = raw_gate(c, c.lower_bound), c.b.double().sigmoid()
    x = Tokens(c.q, c.k, c.v, g, beta, c.scale, c.use_qk_l2norm_in_kernel, c.cu_seqlens)
    for (n, tokens), slot in zip(x.sequences, c.initial_state_indices, strict=True):
        state = pool[slot] if slot >= 0 else x.zeros
        for t, token in enumerate(tokens):
            if t > 0 and c.retrieve_parent_token is not None:
                state = scratch[c.intermediate_state_indices[n], c.retrieve_parent_token[n, t]]
            state = x.step(state, token)
            if scratch is not None:
                scratch[c.intermediate_state_indices[n], t] = state
        if slot >= 0 and not c.disable_state_update:
            pool[slot] = state
    return x.o


@takes(
    "q, k, v, g=None, beta=None, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None, "
    "use_qk_l2norm_in_kernel=False, output=None, output_state=None, state_checkpoints=None, "
    "checkpoint_cu_starts=None, checkpoint_every_n_tokens=0, use_cp='auto', state_indices=None, "
    "_cp_chunk_len=None, backend='auto', max_seqlen=None"
)
def flashinfer_prefill(c):
    g, beta = (torch.ones(c.v.shape[:2]) if y is None else y for y in (c.g, c.beta))
    assert c.cu_seqlens is not None
    assert c.q.ndim == 3
    assert g.dtype == beta.dtype == torch.float32
    assert all(y.is_contiguous() for y in (c.q, c.k, c.v, g, beta, c.output))
    assert c.state_indices is None or (c.output_state is c.initial_state and c.state_indices.min() >= 0)
    tensors = (y[None] for y in (c.q, c.k, c.v, g.double().log(), beta))
    x = Tokens(*tensors, c.scale, c.use_qk_l2norm_in_kernel, c.cu_seqlens)
    for n, tokens in x.sequences:
        slot, interval = n if c.state_indices is None else c.state_indices[n], c.checkpoint_every_n_tokens
        states = x.states(x.zeros if c.initial_state is None else c.initial_state[slot], tokens)
        for i, state in enumerate(states[interval::interval] if interval else ()):
            c.state_checkpoints[c.checkpoint_cu_starts[n] + i] = state
        if c.output_final_state:
            c.output_state[slot] = states[-1]
    c.output.copy_(x.o[0])
    return (c.output, c.output_state) if c.output_final_state else c.output


def flashinfer_step(c, token_slots=None):
    """With bf16 states, a negative index means slot 0."""
    pool, buffer = c.initial_state, c.intermediate_states_buffer
    require_pool(pool, c.initial_state_indices, c.output_state_indices)
    assert buffer is None or (buffer.is_contiguous() and buffer.dtype == pool.dtype and c.q.shape[1] > 1)
    x = Tokens(c.q, c.k, c.v, raw_gate(c), c.b.double().sigmoid(), c.scale, c.use_qk_l2norm, None)
    reads = c.initial_state_indices
    writes = reads if c.output_state_indices is None else c.output_state_indices
    if pool.dtype == torch.bfloat16:
        reads, writes = reads.clamp(min=0), writes.clamp(min=0)
    for n, tokens in (sequence for sequence, slot in zip(x.sequences, reads, strict=True) if slot >= 0):
        states = x.states(pool[reads[n]], tokens)[1:]
        if buffer is not None:
            buffer[n] = torch.stack(states)
        stores = (
            [(writes[n], states[-1])] if token_slots is None else zip(token_slots[n], states, strict=True)
        )
        for slot, state in () if c.disable_state_update else stores:
            if slot >= 0:
                pool[slot] = state
    return c.output.copy_(x.o), pool


@takes(
    "q, k, v, state, A_log, a, dt_bias, b, scale=None, output=None, use_qk_l2norm=True, initial_state=None, "
    "initial_state_indices=None, output_state_indices=None, intermediate_states_buffer=None, "
    "disable_state_update=False, backend='auto'"
)
def flashinfer_pretranspose(c):
    assert c.state is None
    assert c.q.shape[1] > 1 or not c.disable_state_update
    return flashinfer_step(c)


@takes(
    "q, k, v, initial_state, initial_state_indices, A_log, a, dt_bias, b, scale=None, output=None, "
    "intermediate_states_buffer=None, ssm_state_indices=None, disable_state_update=None, use_qk_l2norm=True, "
    "output_state_indices=None, cache_replayssm=False, replayssm_rawv=None, replayssm_rawk=None, "
    "replayssm_g=None, replayssm_beta=None"
)
def flashinfer_mtp(c):
    c.disable_state_update = c.disable_state_update is not False
    assert c.initial_state.dtype == torch.float32
    if c.ssm_state_indices is not None:
        assert c.ssm_state_indices.dtype == torch.int32
        assert c.intermediate_states_buffer is None
        assert not c.disable_state_update and (c.ssm_state_indices >= 0).all()
    return flashinfer_step(c, c.ssm_state_indices)


@takes("q, k, v, state, A_log, a, dt_bias, b, scale=None, output=None, use_qk_l2norm=True, backend='auto'")
def flashinfer_decode(c):
    """Its states are [B, HV, K, V], in no pool."""
    x = Tokens(c.q, c.k, c.v, raw_gate(c), c.b.double().sigmoid(), c.scale, c.use_qk_l2norm, None)
    for n, state in enumerate(c.state):
        state.copy_(x.step(state.mT, n).mT)
    return c.output.copy_(x.o), c.state


def spoiled(function, spoil):
    """The function, after `spoil` has changed its arguments."""
    return functools.wraps(function)(
        lambda **arguments: function(**arguments | spoil(SimpleNamespace(**arguments)))
    )


def convolve(x, pool, slot, c, continues=True):
    """One sequence [D, T]."""
    window = torch.cat([pool[slot] if continues else torch.zeros_like(pool[slot]), x], 1)
    pool[slot] = window[:, x.shape[1] :]
    bias = None if c.bias is None else c.bias.double()
    y = F.conv1d(window.double(), c.weight.double()[:, None], bias, groups=len(x))
    return (F.silu(y) if c.activation else y).to(x.dtype)


@takes(
    "x, weight, bias, conv_states, query_start_loc, seq_lens_cpu, cache_indices=None, "
    "has_initial_state=None, activation='silu', pad_slot_id=-1, validate_data=False, block_table=None, "
    "output_split_size=0, **kwargs"
)
def sglang_convolution(c):
    assert c.x.stride(0) == 1 and c.query_start_loc.diff().tolist() == c.seq_lens_cpu
    sequences = zip(c.x.split(c.seq_lens_cpu, 1), c.cache_indices, c.has_initial_state, strict=True)
    return torch.cat(
        [x if slot < 0 else convolve(x, c.conv_states, slot, c, old) for x, slot, old in sequences], 1
    )


@takes(
    "x, conv_state, weight, bias=None, activation=None, conv_state_indices=None, num_accepted_tokens=None, "
    "query_start_loc=None, max_query_len=-1, null_block_id=0, validate_data=False, out=None, "
    "enable_pdl=False"
)
def vllm_convolution_update(c):
    for x, slot in zip(c.x, c.conv_state_indices, strict=True):
        if slot != c.null_block_id:
            x.copy_(convolve(x, c.conv_state, slot, c))
    return c.x


@takes(
    "state, x, dt, A, B, C, D, dt_bias, z=None, dt_softplus=False, state_batch_indices=None, "
    "dst_state_batch_indices=None, null_block_id=0, out=None, num_accepted_tokens=None, cu_seqlens=None, "
    "is_blackwell=False, enable_stochastic_rounding=False, cache_philox_rounds=0"
)
def vllm_mamba_update(c):
    assert c.dt.shape == c.x.shape and c.A.shape == c.state.shape[1:] and c.D.shape == c.x.shape[1:]
    x, dt = c.x.double(), c.dt.double()
    B, C = (y.repeat_interleave(x.shape[1] // y.shape[1], 1)[:, :, None] for y in (c.B, c.C))
    dt = F.softplus(dt + c.dt_bias) if c.dt_softplus else dt
    reads = c.state_batch_indices.view(len(c.state_batch_indices), -1)
    writes = reads if c.dst_state_batch_indices is None else c.dst_state_batch_indices[:, None]
    offsets = range(len(x) + 1) if c.cu_seqlens is None else c.cu_seqlens.tolist()
    for n, (begin, end) in enumerate(itertools.pairwise(offsets)):
        column = 0 if c.num_accepted_tokens is None else max(c.num_accepted_tokens[n] - 1, 0)
        state = c.state[reads[n, column]].double()
        for t, slot in zip(range(begin, end), writes[n], strict=False):
            state = state * (dt[t, ..., None] * c.A).exp() + (dt[t] * x[t])[..., None] * B[t]
            c.out[t] = (state * C[t]).sum(-1) + c.D * x[t]
            if slot != c.null_block_id:
                c.state[slot] = state
