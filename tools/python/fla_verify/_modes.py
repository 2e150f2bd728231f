"""Dispatch modes under which a reference runs: in float64 whatever it casts to, and with a kernel's noise."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import _core

aten = torch.ops.aten

_WIDER = dict.fromkeys(
    (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2), torch.float64
) | {torch.complex64: torch.complex128}

_NUMBERS = {int, float, bool}

# The positions of the operands that a tensor core would round, and of the terms of sums. `mul` counts only
# as an outer product.
_ROUNDED = {
    **dict.fromkeys((aten.mul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.convolution), (0, 1)),
    **dict.fromkeys((aten.addmm, aten.baddbmm, aten.addmv), (1, 2)),
    **dict.fromkeys((aten.sum, aten.mean), (0,)),
    aten.convolution_backward: (0, 1, 2),
}

# An angle is held in fp32 whatever the inputs' type, and its error grows with it.
_ANGLES = {aten.sin: 0, aten.cos: 0, aten.polar: 1}
FP32_NOISE = 2.0**-23

_NOISY = {*_ROUNDED, *_ANGLES, aten._softmax, aten._softmax_backward_data}


def _widened(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.to(_WIDER[x.dtype]) if x.dtype in _WIDER else x
    return [_widened(member) for member in x] if type(x) is list else x


def rounded(noise: _core.Noise, x: Tensor, site: int) -> Tensor:
    if x.dtype != torch.float64 or x.numel() == 0:
        return x
    return torch.from_numpy(noise.round(x.contiguous().numpy(force=True), site))


class Float64(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Every floating tensor is made in float64, so that `.float()` and the like lose nothing.

    A token loop comes here 80 times a token, so the usual way through is kept short.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # its guard would cost a second to import, and as much as the rest of each call

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view and not kwargs and args[0].dtype is torch.float64:
            return op.op(*args)
        kwargs = kwargs or {}
        for x in args:
            if x.dtype in _WIDER if type(x) is Tensor else type(x) not in _NUMBERS:
                args = [_widened(x) for x in args]
                break
        if kwargs and kwargs.get("dtype") in _WIDER:
            kwargs = {**kwargs, "dtype": _WIDER[kwargs["dtype"]]}
        result = self.compute(op, args, kwargs)
        if not isinstance(result, Tensor) or result.dtype not in _WIDER:
            return result
        # It has the default type: it was made from nothing, or from whole numbers.
        if any(argument.name == "dtype" and argument.kwarg_only for argument in op._schema.arguments):
            return op(*args, **{**kwargs, "dtype": _WIDER[result.dtype]})
        return _widened(op(*[x.double() if isinstance(x, Tensor) else x for x in args], **kwargs))

    def compute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return op.op(*args, **kwargs)


class Counting(Float64):  # type: ignore[no-untyped-call]
    """Counts the operations, and the elements that they compute."""

    operations = elements = 0

    def compute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        self.operations += 1
        self.elements += result.numel() if isinstance(result, Tensor) and not op.is_view else 0
        return result


def _is_outer_product(a: object, b: object) -> bool:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return False
    wider = narrower = False
    for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False):
        wider, narrower = wider or m > n, narrower or m < n
    return wider and narrower


def _are_constants(args: Sequence[Any]) -> bool:
    """As positions and frequencies are. A kernel has no reason to multiply those on tensor cores."""
    return torch.is_grad_enabled() and not any(getattr(x, "requires_grad", False) for x in args)


class Noisy(Float64):
    """Rounds the operands of products and the terms of sums, and so a carried state only where it is used."""

    def __init__(self, noise: _core.Noise) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._noise, self._generator = noise, torch.Generator().manual_seed(noise.seed)
        self._products: collections.deque[tuple[Tensor, Tensor, Tensor]] = collections.deque(maxlen=2)

    def compute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kind = op.overloadpacket
        if kind not in _NOISY or (kind is aten.mul and not _is_outer_product(*args)):
            return op.op(*args, **kwargs)
        args = list(args)
        if kind is aten._softmax_backward_data and self._noise.random:
            return self._softmax_backward(*args[:3])
        if kind in _ANGLES and self._noise.random:
            args[_ANGLES[kind]] = args[_ANGLES[kind]] + self._fp32_error(args[_ANGLES[kind]])
        for position in () if _are_constants(args) else _ROUNDED.get(kind, ()):
            args[position] = rounded(self._noise, args[position], position)
        result = op.op(*args, **kwargs)
        if kind is aten.bmm or kind is aten.mm:
            self._products.append((result, args[0], args[1]))
        if kind is aten._softmax and self._noise.random:
            # A fused backward takes each weight as exp(logit - lse), so even a weight of 1 has an error.
            return result * (1 + self._fp32_error(args[0].where(result > 0, 0)))
        return result

    def _fp32_error(self, x: Tensor) -> Tensor:
        return FP32_NOISE * x * torch.randn(x.shape, generator=self._generator, dtype=torch.float64)

    def _softmax_backward(self, gradient: Tensor, weights: Tensor, dim: int) -> Tensor:
        """A fused kernel takes the mean of the gradient from its rounded output, so it never cancels exactly.

        That error follows the terms of the product that gave the gradient, however small their sum.
        """
        size = gradient.abs()
        for product, a, b in self._products:
            if product.data_ptr() == gradient.data_ptr() and product.numel() == gradient.numel():
                size = (a.square() @ b.square()).sqrt().as_strided(gradient.shape, gradient.stride())
        size = (weights * size).sum(dim, keepdim=True)
        error = rounded(self._noise, size, 2) - size
        return weights * (gradient - (weights * gradient).sum(dim, keepdim=True) + error)
