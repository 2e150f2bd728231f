"""What `capture` does around each call."""

import copy
import functools
import inspect
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import _core
from ._flat import LARGEST_BROADCAST, Flat, Skipped

Gradients = Sequence[torch.Tensor | None]
Record = Flat[torch.Tensor]


def _copied(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))
    if not isinstance(value, torch.Tensor):
        return str(value) if isinstance(value, torch.dtype | torch.device) else value
    if value.layout != torch.strided or value.is_meta or value.is_nested or value.is_quantized:
        return Skipped("is not a dense tensor")
    if value.numel() > max(LARGEST_BROADCAST, value.untyped_storage().nbytes()):
        return Skipped(f"is a view of {value.numel():,} elements over far fewer")
    return value.detach().clone()


def _write_safetensors(record: Record, path: Path) -> None:
    """Whole or not at all."""
    ordered = sorted(record.tensors.items(), key=lambda entry: -entry[1].element_size())
    header: dict[str, object] = {"__metadata__": record.values}
    offset = 0
    for name, tensor in ordered:
        start, offset = offset, offset + tensor.nbytes
        code = re.sub(r"torch\.(?:(b?f|[ui])[a-z]+(\d+)$)?", r"\1\2", str(tensor.dtype)).upper()  # BF16, U8
        header[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, offset]}
    text = json.dumps(header, ensure_ascii=False).encode(errors="replace")
    text += b" " * (-len(text) % 8)

    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, tensor in ordered:
                dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
                dense.view(tensor.shape).copy_(tensor)
                file.write(dense.view(torch.uint8).numpy().data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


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
        record = Flat(torch.Tensor, _copied, values={"op": self.op.name, "call": str(self.calls)})
        record.add({**self.defaults, **given})

        given = _tapped(given, functools.partial(self._on_gradients, record))
        result = self.kernel(*(given[name] for name in names), **{name: given[name] for name in kwargs})

        outputs = self._named(result)
        record.add({name: t for name, t in outputs.items() if isinstance(t, torch.Tensor)})
        if not _all_finite(outputs.values()):
            self._save(record)
        members = list(_tapped(outputs, functools.partial(self._on_cotangents, record)).values())
        return _rebuilt(result, members)

    def _named(self, result: Any) -> dict[str, Any]:
        """As dumps name results. Another key is kept from reading as an input's name, as `state` would."""
        if isinstance(result, Mapping):
            known = {name for output in self.op.outputs for name in (output.name, *output.aliases)}
            return {f"outputs.{key}" if key in known else f"returned_{key}": x for key, x in result.items()}
        members = result if isinstance(result, (tuple, list)) else [result]
        return {f"output.{i}": value for i, value in enumerate(members)}

    def _on_cotangents(self, record: Record, cotangents: dict[str, torch.Tensor]) -> None:
        if not self.done:
            record.tensors.update({f"grad_{name}": tensor.clone() for name, tensor in cotangents.items()})

    def _on_gradients(self, record: Record, gradients: dict[str, torch.Tensor]) -> None:
        # A second pass through a retained graph finds only its cotangents.
        whole = any(not name.startswith("grad_") for name in record.tensors)
        if whole and not self.done and not _all_finite(gradients.values()):
            record.tensors.update({f"{name}.grad": tensor for name, tensor in gradients.items()})
            self._save(record)
        record.tensors = {}  # a loss that is kept for logging keeps its graph, and must not keep these

    def _save(self, record: Record) -> None:
        """Never raises: a full disk must not end the run that it was meant to explain."""
        self.done = True
        stem = f"rank{os.environ.get('RANK', '0')}-call{record.values['call']}"
        names = (stem + (f"-{n}" if n else "") + ".safetensors" for n in itertools.count())
        path = next(path for name in names if not (path := self.folder / name).exists())
        try:
            _write_safetensors(record, path)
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
