"""The oracle as a PyTorch function, with its hand-derived backward."""

from typing import Any

import torch
from torch import Tensor

from . import _core, _library
from ._declared import require_choice
from ._errors import InputError


class _Oracle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _library.Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, _ = _library.forward(_library.open_library("oracle"), call, "", keep=False)
        ctx.call = call
        ctx.save_for_backward(*inputs)  # so that autograd notices a change in place
        ctx.set_materialize_grads(False)
        return tuple(outputs.values())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _library.Call = ctx.call
        names = [name for name, _ in zip(call.inputs, ctx.saved_tensors, strict=True)]
        cotangents = {
            f"d{o.name}": x for o, x in zip(call.output_specs(), given, strict=True) if x is not None
        }
        library = _library.open_library("oracle")
        gradients = (
            _library.backward(library, call, "", {}, call.scratch(0), cotangents) if cotangents else {}
        )
        return None, *(gradients.get(f"d{name}") for name in names)


def by_name(op: _core.Operator, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    specs: list[_core.Input | _core.Option] = [*op.inputs, *op.options]
    required = [spec.name for spec in op.inputs if spec.required]
    if len(positional) > len(required):
        raise InputError(
            f"{op.name} got {len(positional)} tensors by position.",
            f"only {', '.join(required)} can be: libraries disagree on the order of the others.",
            "pass those by name.",
        )
    arguments = dict(zip(required, positional, strict=False))
    for name, value in named.items():
        meant = [spec.name for spec in specs if name == spec.name or name in spec.aliases]
        if not meant:
            require_choice(f"the name of an argument of {op.name}", name, [spec.name for spec in specs])
        if twice := set(meant) & set(arguments):
            raise InputError(
                f"{op.name} got {twice.pop()} twice.", f"{name} also names it.", "leave one out."
            )
        arguments |= dict.fromkeys(meant, value)
    return arguments


def evaluate(op: _core.Operator, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
    options = {name: value for name, value in by_name(op, positional, named).items() if value is not None}
    given = {spec.name: torch.as_tensor(options.pop(spec.name)) for spec in op.inputs if spec.name in options}
    inputs = {
        name: x.to("cpu", torch.float64 if x.is_floating_point() else x.dtype) for name, x in given.items()
    }
    call = _library.Call(op, {name: x.detach() for name, x in inputs.items()}, options)
    try:
        computed = _Oracle.apply(call, *inputs.values())  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    outputs = [x.to(given[op.inputs[0].name].device) for x in computed]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
