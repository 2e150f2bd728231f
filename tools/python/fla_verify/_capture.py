"""Saves the first call of a kernel that goes non-finite in a training run, for `fla-verify diagnose`."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    import torch

    from ._flat import Flat

P = ParamSpec("P")
R = TypeVar("R")


def capture(kernel: Callable[P, R], *, op: str, out: str | os.PathLike[str] = "bad_step") -> Callable[P, R]:
    """Wraps a PyTorch kernel so that its first call with a non-finite result or gradient is saved.

        chunk_gated_delta_rule = fla_verify.capture(chunk_gated_delta_rule, op="gated_delta_rule")

    The file goes into the folder `out`. It holds the arguments as they were before the call, the results
    and, if the backward had begun, the upstream gradients and the kernel's own. Training goes on, and later
    calls pass straight through. Until then each call copies its inputs and waits for the device.
    """
    recorder = _Recorder(kernel, op, Path(out))

    @functools.wraps(kernel)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        if recorder.done:
            return kernel(*args, **kwargs)
        result: R = recorder.call(args, kwargs)
        return result

    return wrapped


def _all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    checks = [tensor.isfinite().all() for tensor in tensors if tensor.is_floating_point()]
    return all(bool(check) for check in checks)


class _Recorder:
    def __init__(self, kernel: Callable[..., Any], op: str, folder: Path) -> None:
        self.kernel, self.op, self.folder = kernel, op, folder
        self.done = False
        self.calls = 0
        folder.mkdir(parents=True, exist_ok=True)  # a bad path fails now, not hours into the run
        try:
            self.parameters = list(inspect.signature(kernel).parameters.values())
        except (TypeError, ValueError):  # an extension's function may have no signature
            self.parameters = []

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        import torch

        from ._flat import Flat

        self.calls += 1
        positional = [p.name for p in self.parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names = [positional[i] if i < len(positional) else f"args.{i}" for i in range(len(args))]
        given = {**dict(zip(names, args, strict=True)), **kwargs}
        defaults = {p.name: p.default for p in self.parameters if p.default is not p.empty}

        record = Flat(values={"op": self.op, "call": str(self.calls)})
        record.add("", {**defaults, **given})
        record.tensors = {name: tensor.clone() for name, tensor in record.tensors.items()}

        # A view of each input receives this kernel's share of its gradient, and no other user's.
        views = {
            name: value.view_as(value)
            for name, value in given.items()
            if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()
        }
        given.update(views)
        result = self.kernel(*(given[name] for name in names), **{name: given[name] for name in kwargs})

        members = result if isinstance(result, (tuple, list)) else [result]
        outputs = {f"output.{i}": t for i, t in enumerate(members) if isinstance(t, torch.Tensor)}
        record.add("", {name: tensor.detach().clone() for name, tensor in outputs.items()})
        if not _all_finite(outputs.values()):
            self.save(record)
        elif views:
            self.watch_backward(record, outputs, views)
        return result

    def watch_backward(
        self, record: Flat, outputs: dict[str, torch.Tensor], views: dict[str, torch.Tensor]
    ) -> None:
        """Only the graph holds the record, so both are freed together."""
        import torch

        names = [f"{name}.grad" for name in views]

        def on_cotangent(name: str, cotangent: torch.Tensor | None) -> None:
            if cotangent is not None and not self.done:
                record.tensors[f"grad_{name}"] = cotangent.detach().clone()

        def on_gradients(gradients: Iterable[torch.Tensor | None]) -> None:
            found = {name: g.detach() for name, g in zip(names, gradients, strict=True) if g is not None}
            if not self.done and not _all_finite(found.values()):
                record.tensors.update(found)
                self.save(record)

        for name, output in outputs.items():
            if output.requires_grad:
                output.register_hook(functools.partial(on_cotangent, name))
        torch.autograd.graph.register_multi_grad_hook(list(views.values()), on_gradients)

    def save(self, record: Flat) -> None:
        """Never raises: a full disk must not end the run that it was meant to explain."""
        self.done = True
        stem = f"rank{os.environ.get('RANK', '0')}-call{record.values['call']}"
        names = (stem + (f"-{n}" if n else "") + ".safetensors" for n in itertools.count())
        path = next(path for name in names if not (path := self.folder / name).exists())
        try:
            record.write(path)
            outcome = f"To see why:\n  fla-verify diagnose {shlex.quote(str(path))}"
        except OSError as error:
            outcome = f"It could not be saved: {error}"
        print(f"fla_verify: call {record.values['call']} of {self.op} is not finite. {outcome}", file=sys.stderr)
