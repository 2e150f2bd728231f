"""A recurrence whose tokens are shared out over ranks, behind flash-linear-attention's `cp_context`.

A piece of a sequence maps the state S that it starts from to F S + E, and its output is O + Q S. E and O are
its results from zeros; F and Q are those from the identity, with no values. Oja's rule is the same with S
transposed, but has no Q.

    forward    The ranks exchange E and F of their parts' last sequences, and chain them to their own starts.
    backward   They exchange D = Q^T do of their parts' first sequences. Chained as D + F^T dS, those give the
               cotangents of their own final states.

Between these exchanges a rank makes one plain call, from those starts and with those cotangents.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.autograd.function import once_differentiable

from . import _library, _operators
from ._errors import InputError
from ._operators import RecurrenceCall, as_given, is_trained, run_recurrence, token_major
from ._partition import places_of
from ._serving import Declined, serve


class _Part(NamedTuple):
    place: int  # among all parts
    first: int  # of this rank's sequences
    last: int
    leading: int  # the earlier parts that hold some of its first sequence
    following: int  # the later ones that hold some of its last


class _Summary(NamedTuple):
    transition: Tensor  # [HV, K, V + K]: E beside F
    outputs: Tensor | None  # [HV, T, V + K]: O beside Q


def _parts_of(context: Any, sequences: int) -> list[_Part]:
    rank, ranks = distributed.get_rank(context.group), distributed.get_world_size(context.group)
    if context.layout != "zigzag":
        return [_Part(rank, 0, sequences - 1, context.pre_num_ranks, context.post_num_ranks)]
    front = context.front_num_seqs
    ends = (0, front), (front - 1, sequences - 1)
    crossed = context.pre_num_ranks_by_part, context.post_num_ranks_by_part
    return list(map(_Part, places_of(rank, ranks, "zigzag"), *ends, *crossed))


def _exchange(own: list[Tensor], group: Any) -> Tensor:
    """From a tensor for each of this rank's parts, those of all parts in order."""
    sent = torch.stack(own) if own[1:] else own[0].contiguous()
    gathered = sent.new_empty(distributed.get_world_size(group), *sent.shape)
    distributed.all_gather(list(gathered.unbind()), sent, group)
    return torch.cat([gathered[:, 0], gathered[:, 1].flip(0)]) if own[1:] else gathered


def _in_float64(x: Tensor) -> Tensor:
    """For a chain, which tf32 would round, and which overwrites its offsets."""
    return x.to(torch.float64, copy=True)


def _chain(offsets: Tensor, factors: Tensor, step: int = 1) -> Tensor:
    """From zeros, x -> factor x + offset for each in turn, in this direction."""
    states = offsets.unbind()[::step]
    for before, state, factor in zip(states, states[1:], factors.unbind()[::step][1:], strict=False):
        state.baddbmm_(factor, before)
    return states[-1]


def _state_sizes(call: RecurrenceCall) -> tuple[int, int, int]:
    """The heads, and the rows and columns of S."""
    (heads, values), keys = call.tokens["v"].shape[2:], call.tokens["k"].shape[3]
    return (heads, values, keys) if call.v_first else (heads, keys, values)


def _state_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _zeros(like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(shape, dtype=_state_type(like))


@functools.cache
def _zeros_beside_identity(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.nn.functional.pad(torch.eye(rows, dtype=dtype, device="cpu"), (columns, 0)).to(device)


def _piece(call: RecurrenceCall, offsets: list[int], sequence: int) -> RecurrenceCall:
    if call.cu_seqlens is None:
        return call
    own = slice(*offsets[sequence : sequence + 2])
    return call._replace(
        tokens={n: x if x is None else x[:, own] for n, x in call.tokens.items()}, cu_seqlens=None
    )


def _summarize(piece: RecurrenceCall) -> _Summary:
    """In one call where the chunked kernels can pad v with zeros. fp16 is too narrow for Q."""
    (heads, rows, columns), (q, k, v) = _state_sizes(piece), (piece.tokens[name] for name in "qkv")
    start = _zeros_beside_identity(rows, columns, _state_type(v), v.device).expand(1, heads, -1, -1)
    if v.element_size() == 2 and not piece.v_first and _operators.is_on_kernels(v):
        out = {"o": v.new_empty(*v.shape[:3], columns + rows), "final_state": start.new_empty(start.shape)}
        states: dict[str, Any] = {"initial_state": start, "output_final_state": True, "out": out}
        with contextlib.suppress(_library.Refused):
            o, final = serve(piece.op, **piece.tokens, **piece.options, **states, scale=piece.scale)
            return _Summary(final[0], o[0].transpose(0, 1) if o.dtype is torch.bfloat16 else None)
    emptied = {"q": q, "k": k} if piece.v_first else {"v": v}
    zeros = {name: x.new_zeros(rows).expand(*x.shape[:3], rows) for name, x in emptied.items()}
    from_identity = piece._replace(tokens=piece.tokens | zeros, initial_state=start[..., columns:])
    finals: list[Any] = [run_recurrence(call, "chunk")[1] for call in (piece, from_identity)]
    return _Summary(torch.cat(finals, -1)[0], None)


def _start_cotangent(piece: RecurrenceCall, queries: Tensor | None, do: Tensor) -> Tensor:
    """D, from Q if that is known, and else from a backward of the piece alone."""
    if queries is not None:
        return torch.bmm(queries.mT, do[0].transpose(0, 1)).float()
    start = _zeros(do, 1, *_state_sizes(piece)).requires_grad_()
    tokens = {name: x if x is None else x.detach() for name, x in piece.tokens.items()}
    with torch.enable_grad():
        o, _ = run_recurrence(piece._replace(tokens=tokens, initial_state=start), "chunk")
    return torch.autograd.grad(o, start, do)[0][0]


class _Share(NamedTuple):
    """What the backward needs to know of a rank's call."""

    call: RecurrenceCall
    group: Any
    offsets: list[int]
    parts: list[_Part]


class _ExchangeCotangents(torch.autograd.Function):
    """Passes `o` on. Its backward gives the final states the cotangents that later ranks find for them."""

    @staticmethod
    def forward(ctx: Any, o: Tensor, finals: Tensor, share: _Share, kept: list[Tensor | None]) -> Tensor:
        """`kept` is each own part's Q or None, and then all parts' F."""
        tokens = share.call.tokens
        ctx.share = share._replace(call=share.call._replace(tokens=dict.fromkeys(tokens)))
        ctx.save_for_backward(*tokens.values(), *kept)  # where activation checkpointing can drop them
        return o.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        (call, group, offsets, parts), saved = ctx.share, iter(ctx.saved_tensors)
        call = call._replace(tokens={name: next(saved) for name in call.tokens})
        sizes, own = _state_sizes(call), []
        of_finals = _zeros(do, len(offsets) - 1, *sizes)
        for part in parts:
            piece, queries = _piece(call, offsets, part.first), next(saved)
            cotangent = do[:, offsets[part.first] : offsets[part.first + 1]]
            own.append(_start_cotangent(piece, queries, cotangent) if part.leading else _zeros(do, *sizes))
        of_starts, factors = _exchange(own, group), next(saved).mT
        for part in parts:
            if part.following:
                later = slice(part.place + 1, part.place + 1 + part.following)
                of_finals[part.last] = _chain(_in_float64(of_starts[later]), factors[later].double(), -1)
        return do, of_finals, None, None


def _corrected(share: _Share, outputs: dict[int, Tensor], starts: dict[int, Tensor]) -> Tensor:
    """O + Q S for every sequence, in one product with the identity above S."""
    v: Tensor = share.call.tokens["v"]
    o, (heads, rows, columns) = v.new_empty(v.shape), _state_sizes(share.call)
    for sequence, both in outputs.items():
        mix = v.new_empty(heads, columns + rows, columns)
        mix[:, :columns] = _zeros_beside_identity(columns, 0, v.dtype, v.device)
        mix[:, columns:] = starts.get(sequence, 0)
        torch.bmm(both, mix, out=o[0, slice(*share.offsets[sequence : sequence + 2])].transpose(0, 1))
    return o


def _run_share(share: _Share) -> Tensor:
    call, group, offsets, parts = share
    (heads, rows, columns), v = _state_sizes(call), call.tokens["v"]
    trained = is_trained([*call.tokens.values(), *call.options.values()])
    with torch.no_grad():
        crossing = {part.first for part in parts if part.leading and (trained or part.first == part.last)}
        crossing |= {part.last for part in parts if part.following}
        summaries = {sequence: _summarize(_piece(call, offsets, sequence)) for sequence in crossing}
        own = [
            summaries[part.last].transition if part.following else _zeros(v, heads, rows, columns + rows)
            for part in parts
        ]
        transitions, starts = _exchange(own, group), {}
        for part in parts:
            if part.leading:
                earlier = _in_float64(transitions[part.place - part.leading : part.place])
                starts[part.first] = _chain(earlier[..., :columns], earlier[..., columns:])

    outputs = {n: summary.outputs for n, summary in summaries.items() if summary.outputs is not None}
    if len(outputs) == len(offsets) - 1 and not trained and not _operators.forced_variant:
        return _corrected(share, outputs, starts)
    states = _zeros(v, len(offsets) - 1, heads, rows, columns)
    for sequence, start in starts.items():
        states[sequence] = start
    o, finals = run_recurrence(call._replace(initial_state=states, output_final_state=trained), "chunk")
    if not trained:
        return o
    queries = [outputs[p.first][..., columns:] if p.leading and p.first in outputs else None for p in parts]
    kept = [*queries, transitions[..., columns:]]
    return _ExchangeCotangents.apply(o, finals, share, kept)  # type: ignore[no-any-return, no-untyped-call]


def _check(call: RecurrenceCall, context: Any) -> None:
    name, beta = f"chunk_{call.op}: cp_context is given", call.tokens.get("beta")
    if call.initial_state is not None or call.output_final_state or context.cu_seqlens is None:
        raise InputError(
            f"{name} with a state, or has no cu_seqlens.",
            "a sequence that crosses ranks starts from zeros and gives no final state.",
            "make it with build_cp_context, and leave initial_state and output_final_state out.",
        )
    if beta is not None and beta.dim() == 4:
        raise Declined(
            f"{name} with a beta for each channel.",
            "the ranks would have to exchange a transition for each channel.",
            "pass one beta for each head.",
        )


def run_across_ranks(call: RecurrenceCall, context: Any) -> tuple[Tensor, None]:
    """The context's offsets stand in for `cu_seqlens`."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(run_across_ranks)(call, context)  # type: ignore[no-any-return, no-untyped-call]
    _check(call, context)
    if context.group is None or _library.is_planning():  # planning must start no exchange
        return run_recurrence(call._replace(cu_seqlens=context.cu_seqlens), "chunk")[0], None
    offsets = (context.cu_seqlens if context.cu_seqlens_cpu is None else context.cu_seqlens_cpu).tolist()
    tokens: dict[str, Any] = token_major(call.head_first, **call.tokens)
    for name, x in tokens.items():
        if x is not None and (x.dim() < 3 or x.shape[:2] != (1, offsets[-1])):
            raise InputError(
                f"chunk_{call.op}: {name} has shape {list(x.shape)}.",
                f"cp_context gives this rank one row of {offsets[-1]} tokens.",
                "pass only this rank's tokens, and build the context from the offsets of all ranks' tokens.",
            )
    own = call._replace(
        tokens=tokens,
        head_first=False,
        output_final_state=True,
        cu_seqlens=context.cu_seqlens if offsets[2:] else None,
        v_first=call.op == "gated_oja_rule",
    )
    share = _Share(own, context.group, offsets, _parts_of(context, len(offsets) - 1))
    return as_given(call.head_first, _run_share(share)), None
