"""What the adapter needs from PyTorch, JAX or NumPy, and which of them a function is written in."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from . import _core
from ._errors import Excluded, Unimplemented, WrongResult

Arrays = dict[str, Any]
Pullback = Callable[[Arrays], Arrays]  # cotangents by output, to gradients by input

LONG_NAMES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    "int32": "int32",
    "int64": "int64",
}
SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}
_NOT_IN_NUMPY = ("bf16", "fp8_e4m3", "fp8_e5m2")


class NotDifferentiable(WrongResult):
    """No output depends on any input, as far as autograd can see."""


class Framework:
    """NumPy, and the base of the others. NumPy has no bf16 or fp8, so those arrive widened to fp32."""

    on_gpu = False  # whether the verifier's buffers must be
    device = ""  # its name, if the work is done elsewhere than the buffers are
    compiles_per_shape = False
    index = 0
    version = f"NumPy {np.__version__}"

    def wrap(self, view: _core.View) -> Any:
        if view.dtype not in _NOT_IN_NUMPY:
            return view.numpy()
        return np.frombuffer(view.in_fp32(), np.float32).reshape(view.shape).copy()

    def dtype(self, name: str) -> Any:
        return np.dtype(LONG_NAMES["fp32" if name in _NOT_IN_NUMPY else name])

    def full(self, shape: list[int], dtype: str, value: float) -> Any:
        return np.full(shape, value, self.dtype(dtype))

    def store(self, view: _core.View, array: Any) -> None:
        view.store(np.array(array, np.float64, order="C"))

    def copy(self, array: Any, into: _core.View | None) -> Any:
        """For a function to overwrite."""
        if into is None:
            return array.copy()
        self.store(into, array)
        return self.wrap(into)

    def differentiate(self, function: Callable[[Arrays], Arrays], inputs: Arrays) -> tuple[Arrays, Pullback]:
        raise Unimplemented(
            "a NumPy function gives no gradients; pass --forward-only or grads=False, or declare `backward`"
        )

    def verifying(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a verified call, but not a timed one."""
        return contextlib.nullcontext()

    def serving(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds a call that only a serving engine makes."""
        return contextlib.nullcontext()

    def wait(self, arrays: Arrays) -> None:
        """Returns once the timer can see the work: it waits for the GPU by itself."""

    def peak_bytes(self, call: Callable[[], Arrays]) -> int:
        """Without an allocator to ask, the size of the results."""
        return sum(int(array.nbytes) for array in call().values() if array is not None)


class Jax(Framework):
    """JAX arrays have no strides, so every tensor is copied, to JAX's default device."""

    compiles_per_shape = True

    def __init__(self) -> None:
        import jax

        self._jax, self.version = jax, f"JAX {jax.__version__}"
        first = jax.devices()[0]
        self.device = "" if first.platform == "cpu" else first.device_kind

    def wrap(self, view: _core.View) -> Any:
        array = np.array(view.numpy(), order="C")
        return self._jax.numpy.asarray(array.view(self.dtype(view.dtype)))

    def dtype(self, name: str) -> Any:
        dtype = self._jax.numpy.dtype(LONG_NAMES[name])
        if name == "fp64" and self._jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise Excluded("JAX has no fp64 unless jax_enable_x64 is set")
        return dtype

    def full(self, shape: list[int], dtype: str, value: float) -> Any:
        return self._jax.numpy.full(shape, value, self.dtype(dtype))

    def differentiate(self, function: Callable[[Arrays], Arrays], inputs: Arrays) -> tuple[Arrays, Pullback]:
        outputs, vjp = self._jax.vjp(function, inputs)

        def pull_back(cotangents: Arrays) -> Arrays:
            given = {
                name: cotangents[name].astype(output.dtype)
                if name in cotangents
                else self._jax.numpy.zeros_like(output)
                for name, output in outputs.items()
            }
            return dict(vjp(given)[0])

        return outputs, pull_back

    def wait(self, arrays: Arrays) -> None:
        for array in arrays.values():
            array.block_until_ready()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _packages_used(thing: object, depth: int) -> Iterator[str]:
    """The top-level packages that a callable's code refers to, followed through its helpers."""
    if isinstance(thing, ModuleType):
        yield thing.__name__.partition(".")[0]
        return
    if not callable(thing) or depth == 0:
        return
    for kind in (thing, *type(thing).__mro__):
        yield str(getattr(kind, "__module__", "")).partition(".")[0]
    used: list[object] = [getattr(thing, "__wrapped__", None), getattr(thing, "__func__", None)]
    if isinstance(thing, functools.partial):
        used.append(thing.func)
    elif inspect.isclass(thing):
        yield from (base.__module__.partition(".")[0] for base in thing.__mro__)
    elif inspect.isfunction(thing):
        names = list(_names_in(thing.__code__))
        yield from (name.partition(".")[0] for name in names)  # imports inside the function
        used += [thing.__globals__.get(name) for name in names]
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                used.append(cell.cell_contents)
    else:
        used.append(inspect.getattr_static(thing, "__call__", None))
    for other in used:
        yield from _packages_used(other, depth - 1)


def guess_framework(function: Callable[..., Any]) -> str:
    """From the function's own code, else from what its module or the process has imported."""
    neighbours = getattr(inspect.unwrap(function), "__globals__", {}).values()
    for packages in (
        set(_packages_used(function, 3)),
        {thing.__name__.partition(".")[0] for thing in neighbours if isinstance(thing, ModuleType)},
        set(sys.modules),
    ):
        for name, marks in (("torch", {"torch", "triton"}), ("jax", {"jax", "jaxlib"}), ("numpy", {"numpy"})):
            if packages & marks:
                return name
    return "numpy"
