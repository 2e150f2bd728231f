"""A torch.library operator for each of ours, made from its description.

    fla_verify::OP(inputs..., options..., bool v_first, str variant, bool keep) -> [outputs..., saved]
    fla_verify::OP_backward(inputs..., options..., bool v_first, str variant, results, cotangents)
        -> [gradients...]

`saved` is what the forward keeps for the backward. Its size is the kernel's business and unknown while
tracing, so compiled code keeps nothing, and a backward that needs it repeats the forward. So does one whose
outputs the caller has changed in place: its `results` are then empty.

The dispatcher costs more than a small kernel takes, so calls that nothing watches go around it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _core, _library
from ._errors import InputError

# What serves tensors that are not on a GPU.
host_library = "cpu"

# The variant that every recurrence takes, if there is one: see batch_invariant.
forced_variant = ""

RECURRENCES = ("delta_rule", "gated_delta_rule", "kda", "simple_gla", "gla", "gated_oja_rule")
_WITH_KERNELS = (*RECURRENCES, "based", "scaled_dot_kkt", "solve_tril", "path_attn", "path_fwd_stage")

# Outputs that only decoding reads. The kernels refuse their cotangent, which compiled code fills with zeros.
_DETACHED = {"k_cache"}

_HALVES = (torch.bfloat16, torch.float16)
_SCHEMA_TYPES = {"flag": "bool", "real": "float", "integer": "int", "dtype": "ScalarType"}
_TYPES = {"flag": bool, "real": float, "integer": int, "dtype": torch.dtype}


def library_for(call: _library.Call) -> _core.Library:
    return _library.open_library("cuda" if call.first.is_cuda else host_library)


class _Version:
    """Tells whether a tensor has been changed in place, without keeping its memory.

    Autograd would raise for that. It does not watch `Tensor.data`, so that is what the backward is given.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._first = tensor._version
        with torch._C._DisableTorchDispatch():  # this is no part of the computation that a mode watches
            self._counter = tensor.detach()
            self._counter.data = tensor.new_empty(0)

    def changed(self) -> bool:
        return self._counter._version != self._first


class _Operator:
    def __init__(self, op: _core.Operator) -> None:
        self._op, self._detaches = op, any(output.name in _DETACHED for output in op.outputs)
        inputs = [spec for spec in op.inputs if not spec.is_slots]  # a pool is updated in place
        self._inputs, self._options = [spec.name for spec in inputs], [option.name for option in op.options]
        shared = [f"Tensor{'' if spec.required else '?'} {spec.name}" for spec in inputs]
        shared += [f"{_SCHEMA_TYPES[option.kind]}? {option.name}" for option in op.options]
        shared += ["bool v_first", "str variant"]
        self._types: list[tuple[type, ...]] = [(Tensor, torch.nn.Parameter)] * len(inputs) + [
            (_TYPES[o.kind],) for o in op.options
        ]
        self._plain_types: set[tuple[type, ...]] = set()  # those of `_types` that calls have had
        self.parameters = [*self._inputs, *self._options]

        def define(name: str, function: Any, own: str) -> Any:
            schema = f"({', '.join(shared)}, {own}) -> Tensor[]"
            return torch.library.custom_op(f"fla_verify::{name}", function, mutates_args=(), schema=schema)

        define(op.name, self._forward, "bool keep").register_fake(self._forward_shapes)
        self.forward = getattr(torch.ops.fla_verify, op.name).default
        if op.has_backward:
            self._backward_op = define(
                f"{op.name}_backward", self._backward, "Tensor[] results, Tensor?[] cotangents"
            )
            self._backward_op.register_fake(self._backward_shapes)
            torch.library.register_autograd(
                f"fla_verify::{op.name}",
                lambda ctx, cotangents: self._differentiate(ctx, cotangents, self._backward_op),
                setup_context=self._remember,
            )

        self._direct = self._autograd_function()

    def _autograd_function(self) -> Callable[..., tuple[Tensor, ...]]:
        def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
            output = self._forward(*arguments)
            self._remember(ctx, arguments, output)
            return tuple(output)

        def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
            return self._differentiate(ctx, cotangents, self._backward)

        steps = {"forward": staticmethod(forward), "backward": staticmethod(once_differentiable(backward))}
        function: Any = type(self._op.name, (torch.autograd.Function,), steps)
        return cast("Callable[..., tuple[Tensor, ...]]", function.apply)

    def direct_call(self, arguments: tuple[Any, ...], v_first: bool, in_place: bool) -> _library.Call | None:
        """None if the dispatcher has a type to convert or refuse."""
        if (types := tuple(map(type, arguments))) not in self._plain_types:
            if not all(
                x is None or type(x) in allowed for x, allowed in zip(arguments, self._types, strict=True)
            ):
                return None
            self._plain_types.add(types)
        call = self._call(arguments, v_first, in_place)
        for x in call.inputs.values():
            if x.is_meta or x.is_neg():
                return None
        return call

    def call_directly(
        self, arguments: tuple[Any, ...], v_first: bool, variant: str, in_place: bool
    ) -> Sequence[Tensor] | None:
        """The outputs; or None if the dispatcher must take the call, or has a backward to deny."""
        if (call := self.direct_call(arguments, v_first, in_place)) is None:
            return None
        if torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs.values()):
            return self._direct(*arguments, v_first, variant, True)[:-1] if self._op.has_backward else None
        return list(_library.forward(library_for(call), call, variant, False)[0].values())

    def _call(self, arguments: tuple[Any, ...], v_first: bool, in_place: bool = False) -> _library.Call:
        inputs = {name: x for name, x in zip(self._inputs, arguments, strict=False) if x is not None}
        settings = arguments[len(self._inputs) : len(self.parameters)]
        options = dict(zip(self._options, settings, strict=True))
        return _library.Call(self._op, inputs, options, v_first, in_place, settings)

    def _forward(self, *arguments: Any) -> list[Tensor]:
        v_first, variant, keep = arguments[-3:]
        call = self._call(arguments, v_first)
        outputs, saved = _library.forward(library_for(call), call, variant, keep)
        return [*outputs.values(), call.scratch(0) if saved is None else saved]

    def _forward_shapes(self, *arguments: Any) -> list[Tensor]:
        call, keep = self._call(arguments, arguments[-3]), arguments[-1]
        saved: Any = torch.library.get_ctx().new_dynamic_size() if keep else 0
        return [*call.empty_outputs().values(), call.scratch(saved)]

    def _backward(self, *arguments: Any) -> list[Tensor]:
        v_first, variant, results, given = arguments[-4:]
        call = self._call(arguments, v_first)
        names = [output.name for output in call.output_specs()]
        outputs, saved = (dict(zip(names, results, strict=False)), results[-1]) if results else (None, None)
        cotangents = {f"d{name}": x for name, x in zip(names, given, strict=True) if x is not None}
        return list(_library.backward(library_for(call), call, variant, outputs, saved, cotangents).values())

    def _backward_shapes(self, *arguments: Any) -> list[Tensor]:
        return list(self._call(arguments, arguments[-4]).empty_gradients().values())

    def _remember(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        real = all(type(x) is Tensor for x in output)  # else a compiler's, which drops a needless copy
        ctx.versions = [_Version(x) for x in output[:-1]] if real else []
        ctx.save_for_backward(*inputs[: len(self._inputs)], *[x.data if real else x.clone() for x in output])
        ctx.settings = inputs[len(self._inputs) : -1]
        ctx.set_materialize_grads(False)
        if self._detaches:
            specs = self._call(inputs, False).output_specs()
            ctx.mark_non_differentiable(
                *[x for spec, x in zip(specs, output, strict=False) if spec.name in _DETACHED]
            )

    def _differentiate(
        self, ctx: Any, cotangents: Sequence[Tensor | None], backward: Callable[..., list[Tensor]]
    ) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        inputs, results = kept[: len(self._inputs)], kept[len(self._inputs) :]
        if all(cotangent is None for cotangent in cotangents[:-1]):
            return (None,) * (len(self.parameters) + 3)
        if any(version.changed() for version in ctx.versions):
            results = ()
        gradients = iter(backward(*inputs, *ctx.settings, list(results), list(cotangents[:-1])))
        of_inputs = [next(gradients) if x is not None and x.is_floating_point() else None for x in inputs]
        return *of_inputs, *[None] * (len(ctx.settings) + 1)


_DESCRIPTIONS = {op.name: op for op in _core.operators() if op.name in _WITH_KERNELS}
_OPERATORS = {name: _Operator(op) for name, op in _DESCRIPTIONS.items()}
_SIGNATURES = {name: (operator.forward, tuple(operator.parameters)) for name, operator in _OPERATORS.items()}


def description_of(op: str) -> _core.Operator:
    return _DESCRIPTIONS[op]


def is_watched() -> bool:
    """Whether a compiler, tracer, mode or transform must see the call."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
    )


def is_trained(arguments: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


def _run(op: str, variant: str, arguments: dict[str, Any], v_first: bool, in_place: bool) -> Sequence[Tensor]:
    """Only a direct call works `in_place`; the dispatcher's gives a new state."""
    forward, parameters = _SIGNATURES[op]
    given = tuple([arguments.get(name) for name in parameters])
    if not is_watched() and (outputs := _OPERATORS[op].call_directly(given, v_first, variant, in_place)):
        return outputs
    return list(
        forward(*given, v_first, variant, is_trained(given) and not torch.compiler.is_compiling())[:-1]
    )


def run(op: str, variant: str, v_first: bool = False, /, **arguments: Any) -> Sequence[Tensor]:
    """The operator's outputs. What is left out or None has its default."""
    return _run(op, variant, arguments, v_first, False)


def direct_call(op: str, arguments: dict[str, Any], v_first: bool) -> _library.Call | None:
    """For a caller that launches the kernels itself. None if the call needs the dispatcher."""
    operator = _OPERATORS[op]
    return operator.direct_call(tuple(map(arguments.get, operator.parameters)), v_first, False)


class batch_invariant:
    """Turns the batch-invariant mode on or off for the whole process; in a `with`, until its block ends."""

    def __init__(self, enabled: bool = True) -> None:
        global forced_variant
        self._before, forced_variant = forced_variant, "invariant" if enabled else ""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        batch_invariant(bool(self._before))


def token_major(head_first: bool, **tensors: Tensor | None) -> dict[str, Tensor | None]:
    return {name: x.transpose(1, 2) if head_first and x is not None else x for name, x in tensors.items()}


def as_given(head_first: bool, output: Tensor) -> Tensor:
    return output.transpose(1, 2) if head_first else output


def is_on_kernels(x: Tensor) -> bool:
    return x.is_cuda or host_library != "cpu"


def as_kernels_take(x: Tensor) -> Tensor:
    """A state or a gate's weight. The `cpu` implementation would lower its precision to a 16-bit one's."""
    if x.dtype is torch.float32 or (x.dtype in _HALVES and is_on_kernels(x)):
        return x
    return x.float()


def _with_adjacent_channels(x: Any) -> Any:
    """The chunked kernels would gather others element by element, in each pass. A convolution leaves such."""
    return x.contiguous() if isinstance(x, Tensor) and x.dim() == 4 and x.stride(3) > 1 else x


def in_one_type(tensors: dict[str, Any], result: torch.dtype, in_chunks: bool) -> dict[str, Tensor]:
    """q, k and v in a type that holds them all. Chunks would round them to a bf16 result's type anyway."""
    common = result
    for name in "" if in_chunks and result is torch.bfloat16 else "qkv":
        common = torch.promote_types(common, tensors[name].dtype)
    return {name: tensors[name].to(common) for name in "qkv"}


def _with_a_head_for_each_channel(
    op: str, variant: str, given: dict[str, Any], v_first: bool
) -> list[Tensor]:
    """The delta rules' value channels never meet, so the `cpu` implementation can give each its own beta."""
    sizes, state = given["v"].shape[2:], given["initial_state"]
    split = {"v": given["v"].flatten(2)[..., None], "beta": given["beta"].expand_as(given["v"]).flatten(2)}
    split |= {} if state is None else {"initial_state": state.mT.flatten(1, 2)[..., None]}
    for name, axis in (("g", 2), ("A_log", 0), ("dt_bias", 0)):
        split |= {} if given.get(name) is None else {name: given[name].repeat_interleave(sizes[1], axis)}
    o, *final = _run(op, variant, given | split, False, False)
    states = [torch.unflatten(x[..., 0], 1, sizes).mT for x in final]
    return [torch.unflatten(o[..., 0], 2, sizes), *(x if v_first else x.contiguous() for x in states)]


# flash-linear-attention gives these calls' output v's type, and the others' q's.
_TYPED_AS_V = {"chunk": ("gla",), "recurrent": ("gated_delta_rule", "kda", "gated_oja_rule")}


class RecurrenceCall(NamedTuple):
    """A call of one of the six recurrences, as its caller gave it."""

    op: str
    tokens: dict[str, Any]  # the tensors that have a time axis; an absent one is None
    options: dict[str, Any]  # the operator's inputs and options that are not named here
    head_first: bool
    scale: float | None
    initial_state: Tensor | None
    output_final_state: bool
    cu_seqlens: Tensor | None
    v_first: bool = False


def run_recurrence(
    call: RecurrenceCall, variant: str, in_place: bool = False, runner: Callable[..., Sequence[Tensor]] = _run
) -> tuple[Tensor, Tensor | None]:
    """The output and, if it is asked for, the final state. The kernels take either layout of a state.

    `runner` gets the operator's arguments once they are in the kernels' form.
    """
    op, tokens, options, head_first, scale, initial_state, output_final_state, cu_seqlens, v_first = call
    state = initial_state
    if state is not None and state.dtype is not torch.float64:
        state = as_kernels_take(state)
    if state is not None and v_first:
        state = state.mT
    rest = {**options, **(token_major(head_first, **tokens) if head_first else tokens)}
    rest |= {"scale": scale, "initial_state": state, "cu_seqlens": cu_seqlens}
    rest["output_final_state"] = bool(output_final_state or in_place)
    if in_place and (initial_state is None or is_trained(rest.values())):
        raise InputError(
            f"fused_recurrent_{op}: inplace_final_state is set.",
            "it needs an initial_state to overwrite, and leaves nothing for a backward.",
            "pass initial_state and call it under torch.no_grad(), or leave the flag out.",
        )
    if variant == "chunk":
        rest |= {name: _with_adjacent_channels(rest[name]) for name in tokens}
    q, k, v, beta = rest["q"], rest["k"], rest["v"], rest.get("beta")
    mixed = all(isinstance(x, Tensor) for x in (q, k, v)) and not q.dtype == k.dtype == v.dtype
    if mixed:
        result = (v if op in _TYPED_AS_V[variant] else q).dtype
        rest |= in_one_type(rest, result, variant == "chunk")
    if isinstance(beta, Tensor) and beta.dim() == 4 and op != "gated_oja_rule" and not is_on_kernels(beta):
        o, *final = _with_a_head_for_each_channel(op, variant, rest, v_first)
    else:
        o, *final = runner(op, forced_variant or variant, rest, bool(v_first), bool(in_place))
    o = as_given(head_first, o.to(result) if mixed else o)
    if not in_place or initial_state is None:
        return o, None if not final else final[0].mT if v_first else final[0]
    if final[0] is state and state.dtype is initial_state.dtype:
        torch.autograd.graph.increment_version(initial_state)
    else:
        initial_state.copy_(final[0].mT if v_first else final[0])
    return o, initial_state
