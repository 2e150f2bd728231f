"""The recurrences as serving engines call them: on a pool of states, with drafts, or with checkpoints.

The kernels write to tensors that exist already, so one operator with no results serves every such call.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import _library, _operators
from ._declared import require_choice
from ._errors import InputError, Unsupported
from ._operators import (
    RECURRENCES,
    RecurrenceCall,
    as_given,
    as_kernels_take,
    description_of,
    is_trained,
    is_watched,
    library_for,
    token_major,
)

CHUNK = 64
_BY_ALIAS = {alias: op for op in RECURRENCES for alias in description_of(op).aliases}
_STATES = {"initial_state", "final_state", "token_states", "checkpoint_state", "checkpoints", "chunk_states"}


class Declined(InputError, Unsupported):
    """A legal call that has no kernel, which `check` skips."""


def _launch(
    op: str,
    names: str,
    read: list[Tensor],
    written: list[Tensor],
    settings: str,
    scale: float | None,
    lower_bound: float | None,
    v_first: bool,
) -> None:
    """`names` are those of the tensors, and `settings` is NAME=VALUE for each other option."""
    named = zip(names.split(), [*read, *written], strict=True)
    tensors = [(name, x.mT if v_first and name in _STATES else x) for name, x in named]
    options: dict[str, object] = {"scale": scale, "lower_bound": lower_bound}
    options |= (setting.split("=") for setting in settings.split())  # type: ignore[misc]
    inputs, outputs = dict(tensors[: len(read)]), dict(tensors[len(read) :])
    if "state_indices" in inputs and "final_state" in outputs:
        inputs["initial_state"] = outputs["final_state"]  # the pool is passed once, and has both names
    call = _library.CallInto(description_of(op), inputs, outputs, options, (settings, scale, lower_bound))
    _library.forward(library_for(call), call, _operators.forced_variant, keep=False)


_operator = torch.library.custom_op("fla_verify::serve", _launch, mutates_args={"written"})


def _checkpoint_rows(
    interval: int, entering: bool, q: Tensor, cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None
) -> int:
    """Where the offsets cannot be read, as many as any offsets could need."""
    spare, (batch, tokens) = interval - 1 if entering else 0, q.shape[:2]
    if cu_seqlens is None:
        return batch * ((tokens + spare) // interval)
    capturing = torch.compiler.is_compiling() or (q.is_cuda and torch.cuda.is_current_stream_capturing())
    if cu_seqlens_cpu is None and capturing:
        return (tokens + spare * (len(cu_seqlens) - 1)) // interval
    offsets = (cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu).tolist()
    return sum((end - begin + spare) // interval for begin, end in itertools.pairwise(offsets))


def serve(
    op: str,
    /,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    use_q_l2norm: bool = False,
    use_k_l2norm: bool = False,
    beta_is_logit: bool = False,
    allow_neg_eigval: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    state_dtype: torch.dtype | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    final_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    token_state_indices: Tensor | None = None,
    parent_tokens: Tensor | None = None,
    disable_state_update: bool = False,
    output_token_states: bool = False,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_interval: int | None = None,
    return_intermediate_states: bool = False,
    out: Mapping[str, Tensor] | None = None,
) -> tuple[Any, ...]:
    """A recurrence, with the arguments of docs/operators.md and docs/serving.md. It has no backward.

    It returns `o`, the final state or None, and then those of `token_states`, `checkpoint_state`,
    `checkpoints` and `chunk_states` that are asked for. With `state_indices`, `initial_state` is a pool: it
    is updated in place, and returned as the final state. `out` has outputs that are allocated already.
    """
    op = _BY_ALIAS.get(op, op)
    require_choice("the operator of serve", op, RECURRENCES)
    given = {
        "q": q,
        "k": k,
        "v": v,
        "gv" if op == "gated_oja_rule" else "g": g,
        "beta": beta,
        "initial_state": initial_state,
        "cu_seqlens": cu_seqlens,
        "A_log": A_log,
        "dt_bias": dt_bias,
        "state_indices": state_indices,
        "has_initial_state": has_initial_state,
        "final_state_indices": final_state_indices,
        "num_accepted_tokens": num_accepted_tokens,
        "token_state_indices": token_state_indices,
        "parent_tokens": parent_tokens,
        "checkpoint_offsets": checkpoint_offsets,
    }
    read = {name: x for name, x in given.items() if x is not None}
    _check(read, checkpoint_interval)
    if dt_bias is not None and g is not None and g.dim() == 4:
        read["dt_bias"] = dt_bias.reshape(-1, g.shape[-1])
    read |= {name: as_kernels_take(read[name]) for name in ("A_log", "dt_bias") if name in read}
    if has_initial_state is not None and has_initial_state.dtype is torch.bool:
        read["has_initial_state"] = has_initial_state.int()
    pool = None if state_indices is None else initial_state
    state_dtype = state_dtype or (torch.float32 if initial_state is None else initial_state.dtype)
    if state_dtype.itemsize == 1:
        raise Declined(
            f"serve: the states have type {state_dtype}.",
            "the kernels have no fp8.",
            "keep them in bfloat16, float16 or float32.",
        )
    sequences = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    state = (v.shape[2], *((v.shape[3], q.shape[3]) if state_v_first else (q.shape[3], v.shape[3])))
    unused, outputs = dict(out or {}), {}

    def add(name: str, *shape: int, dtype: torch.dtype = state_dtype) -> None:
        outputs[name] = unused.pop(name) if name in unused else q.new_empty(shape, dtype=dtype)

    add("o", *v.shape, dtype=v.dtype)
    if output_final_state and pool is None:
        add("final_state", sequences, *state)
    if output_token_states:
        add("token_states", *q.shape[:2], *state)
    if checkpoint_offsets is not None:
        add("checkpoint_state", sequences, *state)
    if checkpoint_interval or return_intermediate_states:
        name, interval = (
            "chunk_states" if return_intermediate_states else "checkpoints",
            checkpoint_interval or CHUNK,
        )
        rows = (
            0
            if name in unused
            else _checkpoint_rows(interval, return_intermediate_states, q, cu_seqlens, cu_seqlens_cpu)
        )
        add(name, rows, *state, dtype=v.dtype if return_intermediate_states else state_dtype)
    if unused:
        raise InputError(
            f"serve: out has {', '.join(unused)}.",
            f"this call's outputs are {', '.join(outputs)}.",
            "ask for that output too, or leave it out.",
        )

    flags = {
        "output_final_state": output_final_state or pool is not None,
        "use_q_l2norm": use_q_l2norm,
        "use_k_l2norm": use_k_l2norm,
        "beta_is_logit": beta_is_logit,
        "allow_neg_eigval": allow_neg_eigval,
        "disable_state_update": disable_state_update,
        "output_token_states": output_token_states,
        "return_intermediate_states": return_intermediate_states,
    }
    settings = [f"{name}=true" for name, is_set in flags.items() if is_set]
    settings += [f"checkpoint_interval={int(checkpoint_interval)}"] if checkpoint_interval else []
    settings += [f"state_dtype={_library.type_name(state_dtype)}"] if state_dtype is not torch.float32 else []
    written = dict(outputs)
    if pool is not None and not disable_state_update:
        written["final_state"] = read.pop("initial_state")
    arguments = " ".join([*read, *written]), [*read.values()], [*written.values()], " ".join(settings)
    if is_watched():
        _operator(op, *arguments, scale, lower_bound, bool(state_v_first))
    else:
        _launch(op, *arguments, scale, lower_bound, bool(state_v_first))
        torch.autograd.graph.increment_version(arguments[2])
    return outputs.pop("o"), outputs.pop("final_state", pool), *outputs.values()


def _check(tensors: dict[str, Tensor], checkpoint_interval: int | None) -> None:
    """What the outputs' shapes rest on. The kernels check the rest."""
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise InputError(
                f"serve: {name} is a {type(x).__name__}.",
                "the kernels read it from a tensor.",
                "pass one, on q's device.",
            )
    for name in "qkv":
        if tensors[name].dim() != 4:
            raise InputError(
                f"serve: {name} has shape {list(tensors[name].shape)}.",
                "it must have the axes [B, T, heads, channels].",
                "give packed tokens a batch axis of 1.",
            )
    if "state_indices" in tensors and "initial_state" not in tensors:
        raise InputError(
            "serve: state_indices is given without initial_state.",
            "the indices name slots of a pool.",
            "pass the pool as initial_state.",
        )
    if checkpoint_interval is not None and not 0 < checkpoint_interval < 2**31:
        raise InputError(
            f"serve: checkpoint_interval is {checkpoint_interval}.",
            "it is the number of tokens from one checkpoint to the next.",
            "pass one such as 64, or None.",
        )
    if is_trained(tensors.values()):
        raise InputError(
            "an input requires a gradient.",
            "pools, drafts, checkpoints and return_intermediate_states have no backward.",
            "call it under torch.no_grad().",
        )


def run_with_chunk_states(
    call: RecurrenceCall, chunk_size: int | None, cu_seqlens_cpu: Tensor | None
) -> tuple[Any, ...]:
    """As run_recurrence, and then the state that enters each chunk, as [B, chunks, HV, K, V]."""
    tokens: dict[str, Any] = token_major(call.head_first, **call.tokens)
    o, final, states = serve(
        call.op,
        **tokens,
        **call.options,
        scale=call.scale,
        initial_state=None if call.initial_state is None else as_kernels_take(call.initial_state),
        output_final_state=call.output_final_state,
        cu_seqlens=call.cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        state_v_first=call.v_first,
        state_dtype=torch.float32,
        checkpoint_interval=None if chunk_size == CHUNK else chunk_size,
        return_intermediate_states=True,
    )
    return as_given(call.head_first, o), final, states.unflatten(0, (len(o), -1))
