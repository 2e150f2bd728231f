"""Nested Python values as tensors and scalars under dotted names, as the command line reads them."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

T = TypeVar("T")

DEEPEST = 32
LARGEST_BROADCAST = 1 << 30  # elements; an expanded view can claim any number from a few bytes
_MOST_ENTRIES = 1_000_000


@dataclass
class Skipped:
    why: str


@dataclass
class Object:
    """Read like a container if it holds a tensor. Else it is a configuration, and no part of the call."""

    class_name: str
    fields: Any


@dataclass
class Flat(Generic[T]):
    tensor_type: type[T]
    convert: Callable[[Any], Any]  # to a tensor, a scalar, a container, an Object or Skipped
    tensors: dict[str, T] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _count: int = 0

    def add(self, root: object) -> None:
        """Enters everything in `root`. What has no flat form is left out with a note."""
        for name, entry in self._entries("", root, ()):
            if isinstance(entry, Skipped):
                self.notes.append(f"{name or 'the content'!r} {entry.why}, and is skipped")
                entry = "<skipped>"  # so that an input is not taken for absent
            into: dict[str, Any] = self.values if isinstance(entry, str) else self.tensors
            while name in into or name == "__metadata__":
                name = f"other.{name}"
            into[name] = entry

    def _entries(self, name: str, stored: Any, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        self._count += 1
        if self._count > _MOST_ENTRIES:
            raise ValueError(f"it holds more than {_MOST_ENTRIES:,} entries")
        value, inner = self.convert(stored), (*parents, id(stored))
        if isinstance(value, (self.tensor_type, Skipped)):
            yield name, value
        elif value is None or isinstance(value, bool | int | float | str):
            yield name, str(value)
        elif isinstance(value, list | tuple) and value and all(type(item) is int for item in value):
            yield name, json.dumps(value)
        elif id(stored) in parents or len(parents) > DEEPEST:
            yield name, Skipped("holds itself, or is nested too deeply")
        elif isinstance(value, Mapping | list | tuple):
            yield from self._members(name, value, inner)
        elif isinstance(value, Object):
            members = list(self._members(name, value.fields, inner))
            has_tensor = any(isinstance(member, self.tensor_type) for _, member in members)
            yield from members if has_tensor else [(name, Skipped(f"is an object of {value.class_name}"))]
        else:
            yield name, Skipped(f"is a {type(value).__name__}")

    def _members(self, name: str, container: Any, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        for key, item in container.items() if isinstance(container, Mapping) else enumerate(container):
            word = self.convert(key)
            word = word.class_name if isinstance(word, Object) else word
            yield from self._entries(f"{name}.{word}" if name else str(word), item, parents)
