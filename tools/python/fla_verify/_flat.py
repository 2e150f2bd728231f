"""Nested Python values as flat safetensors files, which the command line reads."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DEEPEST = 32
_MOST_ENTRIES = 1_000_000
_BLOCK = 1 << 24  # elements copied at a time
_LARGEST_BROADCAST = 1 << 30  # elements; an expanded view can claim any number from a few bytes


@dataclass
class Flat:
    """Tensors and scalars by name. The names of nested things are joined by dots."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _entries: int = 0

    def add(self, name: str, value: object, parents: tuple[int, ...] = ()) -> None:
        """Enters `value` and everything in it. What has no flat form is left out with a note."""
        self._entries += 1
        if self._entries > _MOST_ENTRIES:
            raise ValueError(f"it holds more than {_MOST_ENTRIES:,} entries")
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
            value = torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))

        if isinstance(value, torch.Tensor):
            self._add_tensor(name, value)
        elif value is None or isinstance(value, (bool, int, float, str, torch.dtype, torch.device)):
            self.values[_free(name, self.values)] = str(value)
        elif isinstance(value, (list, tuple)) and value and all(type(item) is int for item in value):
            self.values[_free(name, self.values)] = json.dumps(list(value))
        elif not isinstance(value, (Mapping, list, tuple)):
            self.skip(name, f"is a {type(value).__name__}")
        elif id(value) in parents or len(parents) > _DEEPEST:
            self.skip(name, "holds itself, or is nested too deeply")
        else:
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                self.add(f"{name}.{key}" if name else str(key), item, (*parents, id(value)))

    def skip(self, name: str, why: str) -> None:
        self.notes.append(f"{name or 'the content'!r} {why}, and is skipped")
        self.values[_free(name, self.values)] = "<skipped>"  # so that an input is not taken for absent

    def _add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
            self.skip(name, "is not a dense tensor")
        elif tensor.numel() > max(_LARGEST_BROADCAST, tensor.untyped_storage().nbytes()):
            self.skip(name, f"is a view of {tensor.numel():,} elements over far fewer")
        else:
            self.tensors[_free(name, self.tensors)] = tensor.detach()

    def write(self, path: Path) -> None:
        """Writes the file whole or not at all. Views become dense, a block at a time."""
        ordered = sorted(self.tensors.items(), key=lambda entry: -entry[1].element_size())
        header: dict[str, object] = {"__metadata__": self.values}
        offset = 0
        for name, tensor in ordered:
            end = offset + tensor.numel() * tensor.element_size()
            code = _CODES.get(tensor.dtype, str(tensor.dtype).removeprefix("torch."))
            header[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [offset, end]}
            offset = end
        text = json.dumps(header, ensure_ascii=False).encode(errors="replace")
        text += b" " * (-len(text) % 8)

        temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        try:
            with temporary.open("wb") as file:
                file.write(len(text).to_bytes(8, "little") + text)
                for _, tensor in ordered:
                    for block in _blocks(tensor):
                        dense = torch.empty(block.shape, dtype=block.dtype).copy_(block)
                        file.write(dense.reshape(-1).view(torch.uint8).numpy().data)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def _free(name: str, taken: Mapping[str, object]) -> str:
    while name in taken or name == "__metadata__":
        name = f"other.{name}"
    return name


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel() > _BLOCK:
        parts = tensor.chunk(2) if len(tensor) > 1 else tensor.unbind()
        for part in parts:
            yield from _blocks(part)
    elif tensor.numel() > 0:
        yield tensor
