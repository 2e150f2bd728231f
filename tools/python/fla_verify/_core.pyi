"""The compiled part: tools/python/native. The descriptions mirror reference/core/operator.h."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn

version: str

class Input:
    name: str
    aliases: list[str]
    axes: list[str]
    type: str
    neutral: float | None
    channel_axis: str
    required: bool
    rare: bool
    is_offsets: bool
    is_slots: bool
    is_gate_or_step: bool
    is_gate_rate: bool

class Output:
    name: str
    aliases: list[str]
    axes: list[str]
    type: str
    when: str
    resumes: str

class Option:
    name: str
    aliases: list[str]
    default_text: str
    needs: list[str]
    kind: Literal["flag", "real", "integer", "dtype", "word"]

class Axis:
    name: str
    option: str

class TypeKey:
    name: str
    choices: list[str]

class Operator:
    name: str
    aliases: list[str]
    wide_heads: str
    sizes: list[Axis]
    type_keys: list[TypeKey]
    inputs: list[Input]
    outputs: list[Output]
    options: list[Option]
    has_backward: bool

def operators() -> list[Operator]: ...
def find_operator(name: str, /) -> Operator: ...
def suggest(name: str, choices: Sequence[str], /) -> str: ...

class View:
    """One of the verifier's buffers, which stays mapped while this or an array of it lives."""

    kind: Literal["input", "output", "cotangent", "gradient"]
    dtype: str
    shape: list[int]
    strides: list[int]
    def dlpack(self) -> Any: ...
    def numpy(self) -> Any: ...
    def store(self, float64_values: Any, /) -> None: ...

class Request:
    op: Operator
    variant: str
    precision: str
    backward: bool
    pooled: bool
    has_tokens: bool
    options: dict[str, str]
    defaults: dict[str, str]
    sizes: dict[str, int]
    tensors: dict[str, View]

def serve(load: Callable[[str, list[str], list[str], int, bool], Any], /) -> NoReturn: ...
def serve_in_place(socket: int, adapter: Any, /) -> None: ...
def report_progress() -> None: ...

class Library:
    def __init__(self, name: str, /) -> None: ...
    def variants(self, op: str, /) -> list[str]: ...

class Step:
    def __init__(
        self,
        library: Library,
        op: str,
        variant: str,
        arguments: Sequence[tuple[str, int, str, Sequence[int], Sequence[int], bool]],
        options: Mapping[str, str],
        needs_backward: bool,
        device: int,
        /,
    ) -> None: ...
    def plan(self) -> tuple[int, str, int, int, int]: ...
    def run(
        self,
        backward: bool,
        addresses: list[int],
        stream: int,
        workspace: tuple[int, int],
        saved: tuple[int, int],
        /,
    ) -> None: ...

class Report:
    def __init__(self, json: str, /) -> None: ...
    def text(self) -> str: ...
    def json(self) -> str: ...
    def junit(self) -> str: ...
    def markdown(self) -> str: ...

def program() -> str: ...
