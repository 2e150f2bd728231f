"""Serving engines' parameters that are more than another name for one of the operator's.

Each function here takes the operator's tensors and options by their own names, and fills the parameters that
its decorator lists. It applies to every engine's function that has all of those.
"""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from ._errors import Excluded

Function = Callable[..., Any]

_CHUNK = 64
_OUTPUTS = (
    "out",
    "output",
    "core_attn_out",
    "output_state",
    "checkpoint_state",
    "state_checkpoints",
    "intermediate_states_buffer",
)
_FILLERS: list[tuple[set[str], Function]] = []  # the innermost first


def parameters_of(function: Function) -> dict[str, Parameter]:
    return dict(inspect.signature(getattr(function, "forward", function)).parameters)


def with_own_arguments(function: Function) -> Function:
    """The function, with the operator's arguments in place of the parameters that are filled here."""
    parameters = {name: p for name, p in parameters_of(function).items() if p.kind is not p.VAR_KEYWORD}
    function = functools.partial(_with_contiguous_outputs, function)
    for filled, filler in _FILLERS:
        if filled <= parameters.keys():
            function = functools.partial(filler, function)
            parameters = {name: p for name, p in parameters.items() if name not in filled}
            parameters |= {name: p for name, p in parameters_of(filler).items() if p.kind is p.KEYWORD_ONLY}
    keywords = [p.replace(kind=Parameter.KEYWORD_ONLY) for p in parameters.values()]
    vars(function)["__signature__"] = inspect.Signature(keywords)
    return function


def _fills(*parameters: str) -> Callable[[Function], Function]:
    def register(filler: Function) -> Function:
        _FILLERS.append((set(parameters), filler))
        return filler

    return register


def _offsets(arguments: dict[str, Any]) -> Tensor:
    """Where each sequence starts among the B * T tokens, and where the last one ends."""
    if (given := arguments.get("cu_seqlens")) is not None:
        return torch.as_tensor(given)
    batch, tokens = arguments["q"].shape[:2]
    return torch.arange(batch + 1, dtype=torch.int32, device=arguments["q"].device).mul(tokens)


def _require_inside(checkpoint_offsets: Tensor, arguments: dict[str, Any]) -> None:
    inside = (checkpoint_offsets % _CHUNK == 0) & (checkpoint_offsets < _offsets(arguments).diff())
    if not (inside | (checkpoint_offsets <= 0)).all():
        raise Excluded("it stores a checkpoint only where a chunk of the sequence starts")


def _with_contiguous_outputs(function: Function, **rest: Any) -> Any:
    """Engines allocate the tensors that their kernels write, and always densely, except for a pool."""
    given = {name: rest[name] for name in _OUTPUTS if rest.get(name) is not None}
    dense = {name: x.contiguous() for name, x in given.items() if x is not rest.get("initial_state")}
    returned = function(**rest | dense)
    for name, x in dense.items():
        given[name].copy_(x)
    return returned


# vLLM and SGLang


@_fills("is_kda")
def _gate_for_each_channel(function: Function, **rest: Any) -> Any:
    return function(**rest, is_kda=rest["a"].ndim == rest["q"].ndim)


@_fills("mixed_qkv")
def _joined_projections(function: Function, *, q: Tensor, k: Tensor, v: Tensor, **rest: Any) -> Any:
    """One row for each token, with a gap before the next."""
    rows = torch.cat([x.flatten(1) for x in (q, k, v, torch.full_like(q, torch.nan))], 1)
    rest |= {name: rest[name].flatten(1) for name in ("a", "b")}
    rest |= {"dt_bias": rest["dt_bias"].flatten(), "out": rest["out"][:, None]}
    return function(mixed_qkv=rows[:, : -q[0].numel()], **rest)


@_fills("seq_lens_cpu")
def _lengths_on_the_host(function: Function, **rest: Any) -> Any:
    return function(**rest, seq_lens_cpu=rest["query_start_loc"].diff().tolist())


@_fills("query_start_loc", "conv_states")
def _packed_columns(
    function: Function, *, x: Tensor, conv_states: Tensor, cu_seqlens: Tensor, **rest: Any
) -> Any:
    """A convolution's prefill takes [D, T], and each token's channels lie together."""
    return function(x=x[0].T.contiguous().T, conv_states=conv_states, query_start_loc=cu_seqlens, **rest)[
        None
    ]


# vLLM


@_fills("dst_state_batch_indices")
def _steps_for_each_channel(
    function: Function, *, final_state_indices: Tensor | None = None, **rest: Any
) -> Any:
    """Mamba-2's decoding takes rows of tokens, and a head's scalars repeated with a stride of 0."""
    for name in ("x", "dt", "B", "C", "z", "out"):
        if rest.get(name) is not None:
            rest[name] = rest[name].flatten(0, 1)
    x, state = rest["x"], rest["state"]
    rest["dt"] = rest["dt"][..., None].expand(x.shape)
    rest["A"] = rest["A"][:, None, None].expand(state.shape[1:])
    rest |= {name: rest[name].reshape(x.shape[1], -1).expand(x.shape[1:]) for name in ("D", "dt_bias")}
    function(**rest, dst_state_batch_indices=final_state_indices)


@_fills("beta_scale")
def _doubled_sigmoid(function: Function, *, allow_neg_eigval: bool = False, **rest: Any) -> Any:
    return function(**rest, beta_scale=2.0 if allow_neg_eigval else 1.0)


@_fills("inplace_final_state")
def _states_beside_the_pool(
    function: Function, *, disable_state_update: bool = False, output_token_states: bool = False, **rest: Any
) -> Any:
    if output_token_states and not disable_state_update:
        raise Excluded("it stores the tokens' states either in the pool or beside it")
    returned = function(**rest, inplace_final_state=not disable_state_update)
    return {"o": returned[0], "token_states": returned[1][None]} if disable_state_update else returned


@_fills("checkpoint_offsets")
def _checkpoint_in_tokens(
    function: Function, *, checkpoint_offsets: Tensor | None = None, **rest: Any
) -> Any:
    if checkpoint_offsets is not None:
        _require_inside(checkpoint_offsets, rest)
    return function(**rest, checkpoint_offsets=checkpoint_offsets)


# SGLang


@_fills("inplace_update")
def _pool_left_alone(function: Function, *, disable_state_update: bool = False, **rest: Any) -> Any:
    return function(**rest, inplace_update=not disable_state_update)


@_fills("track_state", "track_chunk_idx")
def _checkpoint_in_chunks(
    function: Function,
    *,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    **rest: Any,
) -> Any:
    """The kernel stores fp32, which the engine rounds to the pool's type."""
    if checkpoint_offsets is None or checkpoint_state is None:
        return function(**rest)
    _require_inside(checkpoint_offsets, rest)
    tracked = checkpoint_state.float().contiguous()
    chunks = torch.where(checkpoint_offsets > 0, checkpoint_offsets // _CHUNK, -1)
    returned = function(**rest, track_state=tracked, track_chunk_idx=chunks)
    checkpoint_state.copy_(tracked)
    return returned


@_fills("intermediate_states_buffer", "intermediate_state_indices", "retrieve_parent_token")
def _drafts_by_request(
    function: Function,
    *,
    token_states: Tensor | None = None,
    parent_tokens: Tensor | None = None,
    **rest: Any,
) -> Any:
    """A request's drafts have a row of a scratch pool, which a tree reads too. The rows are not in order."""
    q, pool = rest["q"], rest["initial_state_source"]
    if len(q) > 1 and q.stride(0) != q.shape[1] * q.stride(1):
        raise Excluded("it finds a batch entry by the stride of the tokens")
    if token_states is None and parent_tokens is None:
        return function(**rest)

    lengths = _offsets(rest).diff()
    is_draft = torch.arange(max(int(lengths.max()), 1), device=q.device) < lengths[:, None]
    tokens = torch.arange(int(lengths.sum()), device=q.device)
    places = (tokens // q.shape[1], tokens % q.shape[1])
    rows = torch.arange(len(lengths), 0, -1, dtype=torch.int32, device=q.device)
    scratch = pool.new_full((len(rows) + 1, is_draft.shape[1], *pool.shape[1:]), torch.nan)
    if parent_tokens is not None:
        rest["retrieve_parent_token"] = parent_tokens.new_full(is_draft.shape, -1)
        rest["retrieve_parent_token"][is_draft] = parent_tokens[places]
    returned = function(**rest, intermediate_states_buffer=scratch, intermediate_state_indices=rows)
    if token_states is not None:
        token_states[places] = scratch[rows][is_draft]
    return returned


# FlashInfer


@_fills("checkpoint_cu_starts")
def _packed_rows(function: Function, **rest: Any) -> Any:
    """The prefill has no batch axis. Its gate and beta are fp32."""
    offsets = _offsets(rest)
    for name in rest.keys() & {"q", "k", "v", "g", "beta", "output"}:
        rest[name] = (rest[name].float() if name in ("g", "beta") else rest[name]).flatten(0, 1)
    if interval := rest.get("checkpoint_every_n_tokens"):
        rest["checkpoint_cu_starts"] = torch.nn.functional.pad((offsets.diff() // interval).cumsum(0), (1, 0))
    return function(**rest | {"cu_seqlens": offsets})
