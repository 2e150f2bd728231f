"""What `capture` does around each call."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import torch

from . import _core
from ._binding import is_output_name
from ._flat import Flat

Gradients = Sequence[torch.Tensor | None]


class _Tap(torch.autograd.Function):
    """The identity. Its backward shows a listener the gradients that pass here, and no other user's share."""

    @staticmethod
    def forward(
        ctx: Any, listener: Callable[[Gradients], None], *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.listener = listener
        ctx.set_materialize_grads(False)
        # Not views, which later code could not change in place; but their memory and strides are the same.
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.listener(gradients)
        return (None, *gradients)


def _tapped(values: dict[str, Any], listener: Callable[[dict[str, torch.Tensor]], None]) -> dict[str, Any]:
    """The same values. Only their graph holds the listener, so both are freed together."""
    names = [
        name for name, value in values.items() if isinstance(value, torch.Tensor) and value.requires_grad
    ]
    if not names or not torch.is_grad_enabled():
        return values

    def hear(gradients: Gradients) -> None:
        listener({name: g.detach() for name, g in zip(names, gradients, strict=True) if g is not None})

    tensors = _Tap.apply(hear, *(values[name] for name in names))  # type: ignore[no-untyped-call]
    return {**values, **dict(zip(names, tensors, strict=True))}


def _all_finite(values: Iterable[object]) -> bool:
    checks = [value.isfinite().all() for value in values if isinstance(value, torch.Tensor)]
    return all(checks)


def _rebuilt(result: Any, members: list[Any]) -> Any:
    """The same kind of result, with these members."""
    if isinstance(result, (tuple, list)):
        return getattr(type(result), "_make", type(result))(members)
    if not isinstance(result, Mapping):
        return members[0]
    rebuilt = copy.copy(result) if isinstance(result, MutableMapping) else dict(result)
    for key, member in zip(result, members, strict=True):
        rebuilt[key] = member
    return rebuilt


class Recorder:
    def __init__(self, kernel: Callable[..., Any], op: str, folder: Path) -> None:
        self.kernel, self.op, self.folder = kernel, _core.find_operator(op), folder
        self.done = False
        self.calls = 0
        folder.mkdir(parents=True, exist_ok=True)  # a bad path fails now, not hours into the run
        named = kernel.forward if isinstance(kernel, torch.nn.Module) else kernel
        try:
            parameters = list(inspect.signature(named).parameters.values())
        except (TypeError, ValueError):  # an extension's function may have no signature
            parameters = []
        self.positional = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        for spec in self.op.inputs:  # so that a reader knows that it was absent, and not just left unsaved
            if spec.is_gate_rate:
                self.defaults.setdefault(spec.name, None)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        names = [self.positional[i] if i < len(self.positional) else f"args.{i}" for i in range(len(args))]
        given = {**dict(zip(names, args, strict=True)), **kwargs}
        record = Flat(values={"op": self.op.name, "call": str(self.calls)})
        record.add("", {**self.defaults, **given})
        record.tensors = {name: tensor.clone() for name, tensor in record.tensors.items()}

        given = _tapped(given, functools.partial(self._on_gradients, record))
        result = self.kernel(*(given[name] for name in names), **{name: given[name] for name in kwargs})

        outputs = self._named(result)
        record.add(
            "", {name: t.detach().clone() for name, t in outputs.items() if isinstance(t, torch.Tensor)}
        )
        if not _all_finite(outputs.values()):
            self._save(record)
        members = list(_tapped(outputs, functools.partial(self._on_cotangents, record)).values())
        return _rebuilt(result, members)

    def _named(self, result: Any) -> dict[str, Any]:
        """As dumps name results. Another key is kept from reading as an input's name, as `state` would."""
        if isinstance(result, Mapping):
            return {
                f"outputs.{key}" if is_output_name(self.op, key) else f"returned_{key}": value
                for key, value in result.items()
            }
        members = result if isinstance(result, (tuple, list)) else [result]
        return {f"output.{i}": value for i, value in enumerate(members)}

    def _on_cotangents(self, record: Flat, cotangents: dict[str, torch.Tensor]) -> None:
        if not self.done:
            record.tensors.update({f"grad_{name}": tensor.clone() for name, tensor in cotangents.items()})

    def _on_gradients(self, record: Flat, gradients: dict[str, torch.Tensor]) -> None:
        # A second pass through a retained graph finds only its cotangents.
        whole = any(not name.startswith("grad_") for name in record.tensors)
        if whole and not self.done and not _all_finite(gradients.values()):
            record.tensors.update({f"{name}.grad": tensor for name, tensor in gradients.items()})
            self._save(record)
        record.tensors = {}  # a loss that is kept for logging keeps its graph, and must not keep these

    def _save(self, record: Flat) -> None:
        """Never raises: a full disk must not end the run that it was meant to explain."""
        self.done = True
        stem = f"rank{os.environ.get('RANK', '0')}-call{record.values['call']}"
        names = (stem + (f"-{n}" if n else "") + ".safetensors" for n in itertools.count())
        path = next(path for name in names if not (path := self.folder / name).exists())
        try:
            record.write(path)
            outcome = f"To see why:\n  fla-verify diagnose {shlex.quote(str(path))}"
            if any(name.startswith("args.") for name in record.tensors):
                outcome += "\nThe kernel does not name its arguments, so add which is which: --map "
                outcome += f"{self.op.inputs[0].name}=args.0,..."
        except OSError as error:
            outcome = f"It could not be saved: {error}"
        print(
            f"fla_verify: call {record.values['call']} of {self.op.name} is not finite. {outcome}",
            file=sys.stderr,
        )
