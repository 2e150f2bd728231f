"""PyTorch for the adapter. Its tensors are views of the verifier's buffers, strides and guards included."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from . import _core
from ._errors import Unavailable
from ._frameworks import LONG_NAMES, Arrays, Framework, NotDifferentiable, Pullback


class Torch(Framework):
    version = f"PyTorch {torch.__version__}"

    def __init__(self, device: str | None, index: int | None) -> None:
        self.on_gpu = self.compiles_per_shape = device != "cpu" and torch.cuda.is_available()
        if device == "cuda" and not self.on_gpu:
            raise Unavailable(f"the kernel needs a GPU, but PyTorch {torch.__version__} sees none")
        if self.on_gpu:
            self.index = torch.cuda.current_device() if index is None else index % torch.cuda.device_count()
            torch.cuda.set_device(self.index)

    def wrap(self, view: _core.View) -> Any:
        tensor = from_dlpack(view.dlpack())
        return tensor.view(self.dtype(view.dtype)) if tensor.dtype == torch.uint8 else tensor

    def dtype(self, name: str) -> Any:
        return getattr(torch, LONG_NAMES[name])

    def full(self, shape: list[int], dtype: str, value: float) -> Any:
        return torch.full(shape, value, dtype=self.dtype(dtype), device="cuda" if self.on_gpu else "cpu")

    def store(self, view: _core.View, array: Any) -> None:
        self.wrap(view).copy_(torch.as_tensor(array).detach())

    def copy(self, array: Any, into: _core.View | None) -> Any:
        return array.clone() if into is None else self.wrap(into).copy_(array)

    def differentiate(self, function: Callable[[Arrays], Arrays], inputs: Arrays) -> tuple[Arrays, Pullback]:
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
        with torch.enable_grad():
            outputs = function(leaves)

        def pull_back(cotangents: Arrays) -> Arrays:
            if not any(output.requires_grad for output in outputs.values()):
                raise NotDifferentiable(
                    "autograd cannot differentiate its outputs; "
                    "if it has no backward, pass --forward-only or grads=False"
                )
            names = [name for name in cotangents if outputs[name].requires_grad]
            if not names:
                return {}
            ends = [outputs[name] for name in names]
            given = [cotangents[name].to(outputs[name].dtype) for name in names]
            gradients = torch.autograd.grad(ends, list(leaves.values()), given, allow_unused=True)
            return dict(zip(leaves, gradients, strict=True))

        return outputs, pull_back

    @contextlib.contextmanager
    def verifying(self) -> Iterator[None]:
        """In deterministic mode, torch.empty returns NaN, which poisons what the kernel allocates itself."""
        before = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            with warnings.catch_warnings(), torch.inference_mode(False):
                warnings.filterwarnings("ignore", ".*deterministic")
                yield
        finally:
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])

    def serving(self) -> contextlib.AbstractContextManager[Any]:
        return torch.no_grad()

    def peak_bytes(self, call: Callable[[], Arrays]) -> int:
        if not self.on_gpu:
            return super().peak_bytes(call)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
