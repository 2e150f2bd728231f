"""A torch.library operator for each of ours, made from its description.

    fla_verify::OP(inputs..., options..., str variant, bool keep) -> [outputs..., saved]
    fla_verify::OP_backward(inputs..., options..., str variant, results, cotangents) -> [gradients...]

`saved` is what the forward keeps for the backward. Its size is the kernel's business and unknown while
tracing, so compiled code keeps nothing, and a backward that needs it repeats the forward.
"""

from typing import Any

import torch
from torch import Tensor

from . import _core, _library

# What serves tensors that are not on a GPU.
host_library = "cpu"

# Outputs that only decoding reads. The kernels refuse their cotangent, which compiled code fills with zeros.
_DETACHED = {"k_cache"}

_SCHEMA_TYPES = {"flag": "bool", "real": "float", "integer": "int", "dtype": "ScalarType"}


def _library_for(call: _library.Call) -> _core.Library:
    return _library.open_library("cuda" if call.first.is_cuda else host_library)


class _Operator:
    def __init__(self, op: _core.Operator) -> None:
        self._op, self._detaches = op, any(output.name in _DETACHED for output in op.outputs)
        inputs = [spec for spec in op.inputs if not spec.is_slots]  # a pool is updated in place
        self._inputs, self._options = [spec.name for spec in inputs], [option.name for option in op.options]
        shared = [f"Tensor{'' if spec.required else '?'} {spec.name}" for spec in inputs]
        shared += [f"{_SCHEMA_TYPES[option.kind]}? {option.name}" for option in op.options] + ["str variant"]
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
                f"fla_verify::{op.name}", self._differentiate, setup_context=self._remember
            )

    def _call(self, arguments: tuple[Any, ...]) -> _library.Call:
        options = zip(self._options, arguments[len(self._inputs) :], strict=False)
        return _library.Call(self._op, dict(zip(self._inputs, arguments, strict=False)), dict(options))

    def _forward(self, *arguments: Any) -> list[Tensor]:
        call, (variant, keep) = self._call(arguments), arguments[-2:]
        with torch.cuda.device(call.first.get_device()):  # -1, for the CPU, changes nothing
            outputs, saved = _library.forward(_library_for(call), call, variant, keep)
        return [*outputs.values(), saved]

    def _forward_shapes(self, *arguments: Any) -> list[Tensor]:
        call, keep = self._call(arguments), arguments[-1]
        saved: Any = torch.library.get_ctx().new_dynamic_size() if keep else 0
        return [*call.empty_outputs().values(), call.scratch(saved)]

    def _backward(self, *arguments: Any) -> list[Tensor]:
        call, (variant, results, given) = self._call(arguments), arguments[-3:]
        names = [output.name for output in call.output_specs()]
        outputs = dict(zip(names, results, strict=False))
        cotangents = {f"d{name}": x for name, x in zip(names, given, strict=True) if x is not None}
        with torch.cuda.device(call.first.get_device()):
            return list(
                _library.backward(
                    _library_for(call), call, variant, outputs, results[-1], cotangents
                ).values()
            )

    def _backward_shapes(self, *arguments: Any) -> list[Tensor]:
        return list(self._call(arguments).empty_gradients().values())

    def _remember(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.save_for_backward(*inputs[: len(self._inputs)], *output)
        ctx.settings = inputs[len(self._inputs) : -1]
        ctx.set_materialize_grads(False)
        if self._detaches:
            specs = self._call(inputs).output_specs()
            ctx.mark_non_differentiable(
                *[x for spec, x in zip(specs, output, strict=False) if spec.name in _DETACHED]
            )

    def _differentiate(self, ctx: Any, cotangents: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        inputs, results = kept[: len(self._inputs)], kept[len(self._inputs) :]
        if all(cotangent is None for cotangent in cotangents[:-1]):
            return (None,) * (len(self.parameters) + 2)
        gradients = iter(self._backward_op(*inputs, *ctx.settings, list(results), list(cotangents[:-1])))
        of_inputs = [next(gradients) if x is not None and x.is_floating_point() else None for x in inputs]
        return *of_inputs, *[None] * (len(ctx.settings) + 1)


_OPERATORS = {op.name: _Operator(op) for op in _core.operators()}
_SIGNATURES = {name: (operator.forward, tuple(operator.parameters)) for name, operator in _OPERATORS.items()}


def run(op: str, variant: str, **arguments: Any) -> list[Tensor]:
    """The operator's outputs. What is left out or None has its default."""
    forward, parameters = _SIGNATURES[op]
    trained = torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in arguments.values()
    )
    keep = trained and not torch.compiler.is_compiling()
    return list(forward(*[arguments.get(name) for name in parameters], variant, keep)[:-1])


def token_major(head_first: bool, **tensors: Tensor | None) -> dict[str, Tensor | None]:
    return {name: x.transpose(1, 2) if head_first and x is not None else x for name, x in tensors.items()}


def as_given(head_first: bool, output: Tensor) -> Tensor:
    return output.transpose(1, 2) if head_first else output


def run_recurrence(
    op: str,
    variant: str,
    tokens: dict[str, Tensor | None],
    head_first: bool,
    initial_state: Tensor | None,
    **rest: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output and, if it is asked for, the final state."""
    if initial_state is not None and initial_state.dtype != torch.float64:
        initial_state = initial_state.float()
    o, *state = run(op, variant, **token_major(head_first, **tokens), initial_state=initial_state, **rest)
    return as_given(head_first, o), state[0] if state else None
