"""A recurrence whose tokens are shared out over ranks, behind flash-linear-attention's `cp_context`.

In each direction a rank summarizes the sequences that it shares, and exchanges the summaries as _exchange.py
says. The chunked kernels find them on their way, and pause for the exchange. For any other implementation
they come from more calls on those sequences alone.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _library, _operators
from ._errors import InputError
from ._exchange import Exchange
from ._operators import RecurrenceCall, as_given, is_trained, library_for, run_recurrence, token_major
from ._serving import Declined

_WITH_TOKENS = ("q", "k", "v", "g", "gv", "beta")

Arguments = dict[str, Any]


class _Share(NamedTuple):
    """A rank's call, without its tensors."""

    op: str
    variant: str
    v_first: bool  # whether M is the state's transpose
    exchange: Exchange

    def oriented(self, x: Tensor) -> Tensor:
        """M from a state, and a state from M."""
        return x.mT if self.v_first else x

    def run(self, arguments: Arguments) -> list[Tensor]:
        return list(_operators.run(self.op, self.variant, self.v_first, **arguments))

    def tokens_of(self, sequence: int) -> slice:
        return slice(*self.exchange.offsets[sequence : sequence + 2])

    def piece(self, arguments: Arguments, sequence: int) -> Arguments:
        """For a call on one sequence, whose inputs get no gradients."""
        own = {name: x.detach() if isinstance(x, Tensor) else x for name, x in arguments.items()}
        own |= {n: own[n][:, self.tokens_of(sequence)] for n in _WITH_TOKENS if own.get(n) is not None}
        return own | {"cu_seqlens": None, "initial_state": None, "output_final_state": True}


class _PausedKernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: _Share, call: _library.Call, trained: bool, *inputs: Tensor) -> Tensor:
        (sent, summaries), factors = share.exchange.message(False), []
        starts = share.oriented(call.inputs["initial_state"])
        pause = _library.Pause(summaries, lambda: factors.append(share.exchange.find_starts(sent, starts)))
        outputs, saved = _library.forward(library_for(call), call, share.variant, trained, pause)
        ctx.share, ctx.names, ctx.call = share, list(call.inputs), call.without_tensors()
        ctx.save_for_backward(*factors, saved, *inputs)
        return outputs["o"]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        share, (factors, saved, *inputs) = ctx.share, ctx.saved_tensors
        call = ctx.call(dict(zip(ctx.names, inputs, strict=True)))
        (sent, summaries), finals = share.exchange.message(True), share.exchange.zeros()
        pause = _library.Pause(summaries, lambda: share.exchange.find_final_cotangents(sent, factors, finals))
        outputs = {"o": do.new_empty(do.shape)}  # of which the kernels' backward reads only the layout
        cotangents = {"do": do, "dfinal_state": share.oriented(finals)}
        gradients = _library.backward(
            library_for(call), call, share.variant, outputs, saved, cotangents, pause
        )
        return None, None, None, *(gradients.get(f"d{name}") for name in ctx.names)


def _on_paused_kernels(share: _Share, arguments: Arguments, trained: bool) -> Tensor | None:
    """None unless the chunked kernels serve the call, and it shares a sequence."""
    v, exchange = arguments["v"], share.exchange
    if not (_operators.is_on_kernels(v) and v.element_size() == 2 and exchange.unfinished + exchange.resumed):
        return None
    if (call := _operators.direct_call(share.op, arguments, share.v_first)) is None:
        return None
    for name, listed in (
        ("unfinished_sequences", exchange.unfinished),
        ("resumed_sequences", exchange.resumed),
    ):
        if listed:  # of one or two, made on the GPU since a graph cannot capture a copy from the host
            step = max(listed[-1] - listed[0], 1)
            call.inputs[name] = torch.arange(listed[0], listed[-1] + 1, step, device=v.device)
    if not _library.can_pause(library_for(call), call, share.variant, trained):
        return None
    return _PausedKernels.apply(share, call, trained, *call.inputs.values())  # type: ignore[no-any-return, no-untyped-call]


def _summarize(share: _Share, piece: Arguments) -> Tensor:
    """E is the final M from zeros. F is that from the identity, when the tokens write nothing."""
    written = share.oriented(share.run(piece)[1][0])
    heads, _, x = written.shape
    identity = torch.eye(x, dtype=written.dtype, device=written.device).expand(1, heads, x, x)
    zeros = {
        n: piece[n].new_zeros(x).expand(*piece[n].shape[:3], x) for n in ("v" if share.v_first else "qk")
    }
    factor = share.run(piece | zeros | {"initial_state": identity})[1][0]
    return torch.cat([written, share.oriented(factor)], 1)


class _ExchangeCotangents(torch.autograd.Function):
    """Passes `o` on. Its backward gives the final states the cotangents that later ranks find for them."""

    @staticmethod
    def forward(
        ctx: Any, o: Tensor, finals: Tensor, share: _Share, given: Arguments, factors: Tensor
    ) -> Tensor:
        ctx.share, ctx.names = share, [name for name, x in given.items() if isinstance(x, Tensor)]
        ctx.options = {name: x for name, x in given.items() if name not in ctx.names}
        ctx.save_for_backward(factors, *map(given.get, ctx.names))  # where checkpointing can drop them
        return o.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        share, (factors, *tensors) = ctx.share, ctx.saved_tensors
        arguments = ctx.options | dict(zip(ctx.names, tensors, strict=True))
        (sent, summaries), finals = share.exchange.message(True), share.exchange.zeros()
        for summary, sequence in zip(summaries, share.exchange.resumed, strict=True):
            start = share.oriented(share.exchange.zeros(1)).requires_grad_()
            with torch.enable_grad():
                o, _ = share.run(share.piece(arguments, sequence) | {"initial_state": start})
            (cotangent,) = torch.autograd.grad(o, start, do[:, share.tokens_of(sequence)])
            summary.copy_(share.oriented(cotangent[0]))
        share.exchange.find_final_cotangents(sent, factors, finals)
        return do, share.oriented(finals), None, None, None


def _in_separate_calls(share: _Share, arguments: Arguments, trained: bool) -> Tensor:
    sent, summaries = share.exchange.message(False)
    for summary, sequence in zip(summaries, share.exchange.unfinished, strict=True):
        summary.copy_(_summarize(share, share.piece(arguments, sequence)))
    factors = share.exchange.find_starts(sent, share.oriented(arguments["initial_state"]))
    o, *finals = share.run(arguments | {"output_final_state": trained})
    return _ExchangeCotangents.apply(o, *finals, share, arguments, factors) if trained else o  # type: ignore[no-untyped-call]


def _run_share(
    context: Any, offsets: list[int], op: str, variant: str, given: Arguments, *_: bool
) -> list[Tensor]:
    v_first, (heads, values), keys = op != "gated_oja_rule", given["v"].shape[2:], given["k"].shape[3]
    exchange = Exchange(context, offsets, given["v"], heads, *((values, keys) if v_first else (keys, values)))
    share, trained = _Share(op, variant, v_first, exchange), is_trained(given.values())
    arguments = given | {"initial_state": share.oriented(exchange.zeros())}
    o = _on_paused_kernels(share, arguments, trained)
    return [_in_separate_calls(share, arguments, trained) if o is None else o]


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
        scale=None if call.scale is None else float(call.scale),
        cu_seqlens=context.cu_seqlens if offsets[2:] else None,
    )
    o, _ = run_recurrence(own, "chunk", runner=functools.partial(_run_share, context, offsets))
    return as_given(call.head_first, o), None
