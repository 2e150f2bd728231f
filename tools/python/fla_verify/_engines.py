"""How vLLM, SGLang and FlashInfer call their kernels: what their presets declare for a Python function.

A function is known by its parameters. One that has other parameters gets only the preset's settings.
"""

from dataclasses import dataclass
from typing import Any

from . import _core
from ._declared import Declared
from ._engine_arguments import Function, parameters_of, with_own_arguments
from ._signature import is_familiar

# The errors with which the engines' functions refuse a size or an address.
REFUSALS = (
    "must be at least 128",
    "V must be divisible by",
    "only supports D=128",
    "can_implement failed",
    "state must be contiguous",
    "does not support head dimension larger than 256",
    "Misaligned Tensor data",
    "is not aligned to",
)


@dataclass(frozen=True)
class _Call:
    engine: str
    variant: str
    parameters: str  # by which the function is known
    declarations: dict[str, Any]
    speculative: bool = False
    operators: tuple[str, ...] = ("gated_delta_rule", "kda")


def _together(*parts: dict[str, Any]) -> dict[str, Any]:
    """Declarations whose lists and mappings add up."""
    whole: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            whole[name] = (
                {**whole.get(name, {}), **value}
                if isinstance(value, dict)
                else [*whole.get(name, ()), *value]
            )
    return whole


def _limits(text: str) -> dict[str, Any]:
    return {"limits": text.split()}


_16_BIT = _limits("dtype=bf16,fp16")
_STATE_TYPES = _limits("state_dtype=fp32,bf16,fp16")
# Slots may be any distance apart, but each is dense.
_POOL = {"in_place": ["initial_state"]} | _limits("with=state_indices layout!=padded")
_RAW_GATES = {"implied": ["beta_is_logit"], "names": {"a": "g", "b": "beta"}} | _limits("with=A_log,dt_bias")
_ONE_TOKEN, _DRAFTS = _limits("T<=1"), _limits("T<=16")
_NO_DRAFTS = _limits("output_token_states=false disable_state_update=false without=parent_tokens")
_CHECKPOINT = _limits("checkpoint_align=64")
_JOINED = _together(_POOL, _RAW_GATES, _STATE_TYPES, {"squeeze": ["T"]}, _limits("without=cu_seqlens"))
_KDA_PREFILL = _together(_16_BIT, _STATE_TYPES, _CHECKPOINT, {"in_place": ["v"]}, _limits("HV=H"))


def _vllm_recurrent(parameters: str, *parts: dict[str, Any]) -> list[_Call]:
    """With a slot for each sequence it stores token t at index + t, so decoding takes one token."""
    common = _together(_POOL, _STATE_TYPES, *parts)
    decode = _together(common, _ONE_TOKEN, _NO_DRAFTS, _limits("without=num_accepted_tokens"))
    table = _together(common, _DRAFTS, _NO_DRAFTS, _limits("with=num_accepted_tokens"))
    beside = {"implied": ["disable_state_update", "output_token_states"]} | _limits(
        "with=cu_seqlens without=num_accepted_tokens"
    )
    parameters += " inplace_final_state ssm_state_indices"
    return [
        _Call("vllm", "decode", parameters, decode),
        _Call("vllm", "draft", f"{parameters} num_accepted_tokens", table, speculative=True),
        _Call("vllm", "token-states", parameters, _together(common, _DRAFTS, beside), speculative=True),
    ]


def _convolutions(engine: str) -> list[_Call]:
    prefill = _together(_POOL, _limits("with=cu_seqlens,has_initial_state B=1 without=padding"))
    decode = _together(_POOL, _ONE_TOKEN, {"in_place": ["x"]}, _limits("without=cu_seqlens"))
    return [
        _Call(engine, "prefill", "conv_states query_start_loc", prefill, operators=("causal_conv1d",)),
        _Call(engine, "decode", "conv_state conv_state_indices", decode, operators=("causal_conv1d",)),
    ]


def _vllm_mamba(variant: str, *parts: dict[str, Any]) -> _Call:
    common = _together(_POOL, _STATE_TYPES, {"names": {"out": "out"}}, *parts)
    return _Call("vllm", variant, "dst_state_batch_indices", common, variant == "draft", ("mamba2",))


_SGLANG_UPDATE = _together(
    _POOL,
    _RAW_GATES,
    _STATE_TYPES,
    {"values": {"softplus_beta": 1.0, "softplus_threshold": 20.0}},
    _limits("layout!=head_first"),
)
_FLASHINFER_STEP = _together(
    _RAW_GATES,
    _16_BIT,
    {"names": {"output": "o"}},
    _limits("without=cu_seqlens gate_dtype=dtype beta_dtype=dtype layout!=head_first,padded,offset"),
)
_FLASHINFER_POOL = _together(_FLASHINFER_STEP, _POOL, {"names": {"initial_state_indices": "state_indices"}})
_PRETRANSPOSE = _together(_FLASHINFER_POOL, {"values": {"state": None}}, _limits("state_dtype=fp32,bf16"))
_MTP = _together(
    _FLASHINFER_POOL,
    _DRAFTS,
    {"names": {"ssm_state_indices": "token_state_indices"}},
    _limits("T>=2 state_dtype=fp32"),
)

# Of the calls with one name, the first that fits the function counts.
_CALLS = [
    _Call(
        "vllm",
        "prefill",
        "g core_attn_out",
        _together(_16_BIT, _STATE_TYPES, _CHECKPOINT, {"names": {"core_attn_out": "o"}}),
    ),
    _Call("vllm", "prefill", "g checkpoint_offsets", _together(_KDA_PREFILL, _limits("with=initial_state"))),
    _Call("vllm", "decode", "mixed_qkv ssm_state_indices", _JOINED),
    *_vllm_recurrent("A_log a b", _RAW_GATES, {"names": {"beta": None}}),
    *_vllm_recurrent("g beta"),
    _vllm_mamba("decode", _ONE_TOKEN, _limits("without=cu_seqlens,num_accepted_tokens")),
    _vllm_mamba("draft", _DRAFTS, _limits("with=cu_seqlens,num_accepted_tokens")),
    *_convolutions("vllm"),
    *_convolutions("sglang"),
    _Call(
        "sglang",
        "prefill",
        "g initial_state_indices output_intermediate_states beta_is_raw",
        _together(
            _KDA_PREFILL,
            _POOL,
            {
                "names": {
                    "output_intermediate_states": "return_intermediate_states",
                    "beta_is_raw": "beta_is_logit",
                    "1": "chunk_states",
                }
            },
        ),
    ),
    _Call(
        "sglang",
        "prefill",
        "g initial_state initial_state_indices",
        _together(_16_BIT, _POOL, _STATE_TYPES, _CHECKPOINT, {"names": {"2": "chunk_states"}}),
    ),
    _Call("sglang", "decode", "mixed_qkv ssm_state_indices", _JOINED),
    _Call("sglang", "decode", "softplus_beta softplus_threshold", _together(_SGLANG_UPDATE, _NO_DRAFTS)),
    _Call(
        "sglang",
        "draft",
        "softplus_beta softplus_threshold intermediate_states_buffer",
        _together(_SGLANG_UPDATE, _DRAFTS, {"implied": ["output_token_states"]}),
        speculative=True,
    ),
    _Call(
        "flashinfer",
        "prefill",
        "g output output_state checkpoint_cu_starts",
        _together(
            _16_BIT,
            {"names": {"output": "o", "output_state": "final_state"}},
            _limits(
                "K=V state_dtype=fp32,bf16,fp16,fp8_e4m3,fp8_e5m2 layout=dense,paged,paged_far pool=shuffled"
            ),
        ),
    ),
    _Call(
        "flashinfer",
        "decode",
        "A_log output state initial_state_indices",
        _together(_PRETRANSPOSE, _ONE_TOKEN, _NO_DRAFTS),
    ),
    _Call(
        "flashinfer",
        "decode",
        "A_log output state",
        _together(_FLASHINFER_STEP, _ONE_TOKEN, {"in_place": ["initial_state"]}),
    ),
    _Call(
        "flashinfer",
        "draft",
        "A_log output state intermediate_states_buffer",
        _together(_PRETRANSPOSE, _DRAFTS, _limits("T>=2")),
        speculative=True,
    ),
    _Call(
        "flashinfer",
        "draft",
        "A_log output initial_state_indices ssm_state_indices",
        _together(_MTP, _limits("without=token_state_indices")),
        speculative=True,
    ),
    _Call(
        "flashinfer",
        "token-slots",
        "A_log output initial_state_indices ssm_state_indices",
        _together(
            _MTP,
            _NO_DRAFTS,
            _limits("with=token_state_indices without=final_state_indices index_dtype=int32"),
            _limits("pool=shuffled"),  # it stores to every token's slot, even a negative one
        ),
        speculative=True,
    ),
]


def engine_calls(op: str, function: Function, declared: Declared) -> list[tuple[str, Function, Declared]]:
    """The ways in which the preset's engine calls such a function, each with its name and declarations.

    A function that both decodes and verifies drafts does the second only under a preset ENGINE-speculative.
    """
    engine, _, kind = (declared.preset or "").partition("-")
    operator, theirs = _core.find_operator(op), parameters_of(function).keys()
    fitting: dict[str, _Call] = {}
    for call in _CALLS:
        if (
            call.engine == engine
            and operator.name in call.operators
            and set(call.parameters.split()) <= theirs
        ):
            fitting.setdefault(call.variant, call)
    usual = [call for call in fitting.values() if not call.speculative]
    calls = usual if usual and kind != "speculative" else list(fitting.values())
    if not calls:
        return []

    function = with_own_arguments(function)
    unused = [
        name
        for name, p in parameters_of(function).items()
        if p.default is None and not is_familiar(name, operator)
    ]
    common = {"names": dict.fromkeys(unused)}
    own = {name: getattr(declared, name) for name in ("implied", "in_place", "squeeze")}
    own |= {"names": dict(declared.names), "values": dict(declared.values)}
    return [
        (
            call.variant,
            function,
            declared.updated(
                _together(common, call.declarations, own) | {"backward": False, "framework": "torch"}
            ),
        )
        for call in calls
    ]
