"""Dispatch modes under which a reference runs: in float64 whatever it casts to, and with a kernel's noise."""

import collections
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import _core

aten = torch.ops.aten

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
WIDER = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16, *_FP8), torch.float64)
WIDER[torch.complex64] = torch.complex128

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

# Logarithms of sums near 1 have an absolute error, however small they are.
_LOGARITHMS = {aten.log, aten.logsumexp, aten._log_softmax}

# Near its limit, a function that saturates keeps few digits of the distance, which its slope is made of. GELU
# is x times such a distance, so it errs in proportion to x, or in the backward to the cotangent.
_SATURATING = {aten.tanh, aten.sigmoid}
_GELU = {aten.gelu, aten.gelu_backward}

_NOISY = {
    *_SATURATING,
    *_GELU,
    *_ROUNDED,
    *_ANGLES,
    *_LOGARITHMS,
    aten.pow,
    aten.cumsum,
    aten._softmax,
    aten._softmax_backward_data,
}
_ADDITIONS = {aten.add, aten.sub, aten.rsub}
_MASK = -1e8  # a number at least this low stands for -inf, and has no error
_OTHER_SITE = 3  # an operand's site is its position


def _widened(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.to(WIDER[x.dtype]) if x.dtype in WIDER else x
    return [_widened(member) for member in x] if type(x) is list else x


def rounded(noise: _core.Noise, x: Tensor, site: int) -> Tensor:
    if x.dtype != torch.float64 or x.numel() == 0:
        return x
    if x.ndim > 1 and not x.is_contiguous() and x.mT.is_contiguous():  # as a product's operand often is
        return rounded(noise, x.mT, site).mT
    return torch.from_numpy(noise.round(x.contiguous().numpy(force=True), site))


class Float64(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Every floating tensor is made in float64, so that `.float()` and the like lose nothing."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The guard against torch.compile takes a second to import, and doubles the cost of each call."""
        return "torch._dynamo" in sys.modules

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view and not kwargs and args[0].dtype is torch.float64:
            return op.op(*args)
        kwargs = kwargs or {}
        for x in args:
            if x.dtype in WIDER if type(x) is Tensor else type(x) not in _NUMBERS:
                args = [_widened(x) for x in args]
                break
        if kwargs and kwargs.get("dtype") in _FP8:  # which no reference casts to but on purpose
            return op(*args, **kwargs).double()
        if kwargs and kwargs.get("dtype") in WIDER:
            kwargs = {**kwargs, "dtype": WIDER[kwargs["dtype"]]}
        result = self.compute(op, args, kwargs)
        if not isinstance(result, Tensor) or result.dtype not in WIDER:
            return result
        # It has the default type: it was made from nothing, or from whole numbers.
        if any(argument.name == "dtype" and argument.kwarg_only for argument in op._schema.arguments):
            return op(*args, **{**kwargs, "dtype": WIDER[result.dtype]})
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


def _squared(x: Any) -> Any:
    return x.square() if isinstance(x, Tensor) else x


def _is_square(kind: Any, args: Sequence[Any]) -> bool:
    return (kind is aten.mul and args[0] is args[1]) or (
        kind is aten.pow and type(args[1]) in _NUMBERS and args[1] == 2
    )


class Noisy(Float64):  # type: ignore[no-untyped-call]
    """Rounds the operands and results of products and sums, and so a carried state only where it is used."""

    def __init__(self, noise: _core.Noise) -> None:
        super().__init__()
        self._noise, self._generator = noise, torch.Generator().manual_seed(noise.seed)
        # The latest sums of products, each with a way to sum the squares of its terms.
        self._products: collections.deque[tuple[Tensor, Callable[[], Tensor]]] = collections.deque(maxlen=3)
        self.has_features = False  # whether the reference has squared a product
        self._running_sum: torch.UntypedStorage | None = None  # the latest

    def compute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kind = op.overloadpacket
        if kind in _ADDITIONS and self._noise.random:
            return self._add(op, args, kwargs)
        if kind not in _NOISY:
            return op.op(*args, **kwargs)
        if self._noise.random and _is_square(kind, args):
            return op.op(*args, **kwargs) + self._error_of_features(args[0])
        if kind in _ROUNDED:
            is_exact = (kind is aten.mul and not _is_outer_product(*args)) or _are_constants(args)
            return op.op(*args, **kwargs) if is_exact else self._product(op, list(args), kwargs)
        return self._in_fp32(op, list(args), kwargs) if self._noise.random else op.op(*args, **kwargs)

    def _product(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        kind = op.overloadpacket
        for position in _ROUNDED[kind]:
            args[position] = rounded(self._noise, args[position], position)
        result = op.op(*args, **kwargs)
        if kind is not aten.mul and isinstance(result, Tensor):  # a kernel may store it
            result = rounded(self._noise, result, _OTHER_SITE)
        if kind in (aten.bmm, aten.mm, aten.sum):
            self._products.append((result, lambda: op(*map(_squared, args), **kwargs)))
        return result

    def _in_fp32(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """What kernels compute in fp32, whatever their precision."""
        kind = op.overloadpacket
        if kind is aten._softmax_backward_data:
            return self._softmax_backward(*args[:3])
        if kind in _ANGLES:
            args[_ANGLES[kind]] = args[_ANGLES[kind]] + self._fp32_error(args[_ANGLES[kind]])
        result = op.op(*args, **kwargs)
        if kind is aten.cumsum:
            result = result + self._fp32_error(result)
            self._running_sum = result.untyped_storage()
            return result
        if kind in _SATURATING or kind in _GELU:
            return result + self._fp32_error(args[0] if kind in _GELU else result)
        if kind is aten.logsumexp:  # whose sum is rounded like any other
            significand = result.nan_to_num(0, 0, 0).remainder(math.log(2)).exp()
            result = result + self._error_of(significand) / significand
        if kind in _LOGARITHMS:
            return result + self._fp32_error(torch.ones_like(result))
        if kind is aten._softmax:
            # A fused backward takes each weight as exp(logit - lse), so even a weight of 1 has an error.
            return result * (1 + self._fp32_error(args[0].where((result > 0) & (args[0] > _MASK), 0)))
        return result

    def _add(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Terms that cancel exactly here, as a stabiliser's gradients do, leave fp32's error in a kernel.

        And a term that is added to a running sum loses digits, even if the sum is then taken away again.
        """
        result = op.op(*args, **kwargs)
        if result.dtype != torch.float64 or "out" in kwargs:
            return result
        if any(isinstance(x, Tensor) and x.untyped_storage() is self._running_sum for x in args):
            return result + self._fp32_error(result)
        order = sorted(range(result.ndim), key=result.stride, reverse=True)  # in which it is contiguous
        terms = torch.as_tensor(args[0], dtype=torch.float64).expand_as(result).permute(order).contiguous()
        if terms.numel() and terms.min() <= _MASK:
            terms = terms.where(terms > _MASK, 0)
        self._noise.add_error_of_cancelling(result.permute(order).numpy(), terms.numpy(force=True))
        return result

    def _fp32_error(self, x: Tensor) -> Tensor | int:
        if x.dtype != torch.float64:
            return 0
        return FP32_NOISE * x.nan_to_num(0, 0, 0) * torch.randn(x.shape, generator=self._generator)

    def _error_of(self, size: Tensor) -> Tensor:
        return rounded(self._noise, size, _OTHER_SITE + 1) - size

    def _power_of_terms(self, x: Tensor) -> Tensor | None:
        """The sum of the squares of each element's terms, if x is a multiple of a recent product."""
        for product, power in reversed(self._products):
            if product.numel() != x.numel() or 0 in x.stride() or x.dtype != product.dtype:
                continue
            laid_out = torch.empty_like(x).stride()  # einsum permutes its product
            factor = x.norm() / product.norm()
            if torch.allclose(x, factor * product.as_strided(x.shape, laid_out), atol=0):
                return torch.as_strided(factor**2 * power(), x.shape, laid_out)
        return None

    def _error_of_features(self, x: Tensor) -> Tensor | int:
        """A kernel may expand the square of q . k into features, which need not cancel as q . k does."""
        power = self._power_of_terms(x)
        self.has_features = self.has_features or power is not None
        return 0 if power is None else self._error_of(power)

    def _softmax_backward(self, gradient: Tensor, weights: Tensor, dim: int) -> Tensor:
        """A fused kernel takes the mean of the gradient from its rounded output, so it never cancels exactly.

        That error follows the terms of the product that gave the gradient, or their sum if that is larger.
        """
        power = self._power_of_terms(gradient)
        size = gradient.abs() if power is None else torch.maximum(power.sqrt(), gradient.abs())
        error = self._error_of((weights * size).sum(dim, keepdim=True))
        return weights * (gradient - (weights * gradient).sum(dim, keepdim=True) + error)
