"""Reads pickles for the command line: torch.save files, NumPy objects and plain pickles.

Nothing that a file names is imported or called. Each class or function in it becomes an inert record of what
it would have been given, and tensors are then rebuilt from those records. So this needs NumPy, but not torch.
"""

from __future__ import annotations

import io
import json
import math
import pickle
import re
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from socket import socket as Socket
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ._flat import DEEPEST, LARGEST_BROADCAST, Flat, Object, Skipped

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of a file from before torch 1.6
_STORAGE_TYPES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.BoolStorage": "bool",
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.QInt32Storage": "qint32",
}  # any other holds bytes


class _Record:
    """What an object would have been made from. There is one subclass for each name in a file."""

    name = ""
    arguments: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> _Record:
        record = super().__new__(cls)
        record.arguments, record.items = arguments, {}
        return record

    def __call__(self, *arguments: Any) -> _Record:
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


@dataclass
class _Storage:
    type: str
    data: Any = b""  # a buffer, which is found after the pickle has been read


@dataclass
class _Tensor:
    type: str
    elements: NDArray[Any]  # only their bytes count


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> type:
        return type("Record", (_Record,), {"name": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Any:
        kind, of_type, key, *_ = identifier
        if kind != "storage":
            return of_type
        return self.storages.setdefault(key, _Storage(_STORAGE_TYPES.get(of_type.name, "uint8")))


def _element(type_name: str) -> np.dtype[Any]:
    """Opaque elements of that type's size."""
    bits = re.search(r"\d+", type_name)
    return np.dtype(f"V{max(1, int(bits[0]) // 8) if bits else 1}")


def _load_stream(file: IO[bytes], whole: NDArray[np.uint8]) -> Any:
    """One pickle; or torch's old format, in which five pickles are followed by the storages."""
    first = _Unpickler(file).load()
    if not isinstance(first, int) or first != _LEGACY_MAGIC:
        return first
    for _ in ("protocol", "system"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    content = unpickler.load()
    for key in _Unpickler(file).load():
        storage = unpickler.storages[key]
        size = int.from_bytes(file.read(8), "little") * _element(storage.type).itemsize
        storage.data = whole[file.tell() : file.tell() + size]
        file.seek(size, io.SEEK_CUR)
    return content


def _load_archive(archive: zipfile.ZipFile, whole: NDArray[np.uint8]) -> Any:
    folder = next(name for name in archive.namelist() if name.endswith("/data.pkl")).removesuffix("data.pkl")
    if f"{folder}byteorder" in archive.namelist() and archive.read(f"{folder}byteorder") != b"little":
        raise ValueError("it was saved on a big-endian machine")
    unpickler = _Unpickler(io.BytesIO(archive.read(f"{folder}data.pkl")))
    content = unpickler.load()
    for key, storage in unpickler.storages.items():
        member = archive.getinfo(f"{folder}data/{key}")
        if member.compress_type != zipfile.ZIP_STORED:
            storage.data = archive.read(member)
            continue
        # Mapped, not read: a checkpoint may be larger than memory. The header ends with two lengths.
        lengths = whole[member.header_offset + 26 : member.header_offset + 30].view("<u2")
        start = member.header_offset + 30 + int(lengths.sum())
        storage.data = whole[start : start + member.file_size]
    return content


def _load(file: IO[bytes], whole: NDArray[np.uint8]) -> Any:
    """`whole` holds the same bytes as `file`."""
    head = whole[:8].tobytes()
    if head.startswith(b"PK"):
        return _load_archive(zipfile.ZipFile(file), whole)
    if head.startswith(b"\x93NUMPY"):
        file.seek(len(head))
        file.read(int.from_bytes(file.read(2 if head[6] == 1 else 4), "little"))
    return _load_stream(file, whole)


def _bytes(value: Any) -> bytes:
    """Protocol 2 spells bytes as a call that encodes text, or as a call of `bytes` if there are none."""
    if isinstance(value, _Record):
        value = value.arguments[0] if value.arguments else ""
    return value.encode("latin1") if isinstance(value, str) else memoryview(value).tobytes()


def _torch_tensor(record: _Record) -> _Tensor | Skipped:
    storage, offset, shape, strides, *rest = record.arguments
    if isinstance(storage, _Record):  # a plain pickle holds each storage as a file of the old format
        data = _bytes(storage.arguments[0])
        storage = _load_stream(io.BytesIO(data), np.frombuffer(data, np.uint8))
    type_name = rest[2].name.removeprefix("torch.") if record.name.endswith("v3") else storage.type
    element = _element(type_name)
    if any(isinstance(flags, dict) and any(flags.values()) for flags in rest):
        return Skipped("is a negated or conjugated view")
    if math.prod(shape) == 0:
        return _Tensor(type_name, np.empty(shape, element))
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min((offset, *shape, *strides)) < 0 or (last + 1) * element.itemsize > len(storage.data):
        raise ValueError("a tensor reaches past its stored data")
    if math.prod(shape) > max(LARGEST_BROADCAST, len(storage.data)):
        return Skipped(f"is a view of {math.prod(shape):,} elements over far fewer")
    steps = [stride * element.itemsize for stride in strides]
    return _Tensor(type_name, np.ndarray(shape, element, storage.data, offset * element.itemsize, steps))


def _numpy_array(data: Any, dtype: _Record, shape: tuple[int, ...], fortran: bool) -> Any:
    code, order = dtype.arguments[0], dtype.state[1]
    bfloat16 = getattr(code, "name", "").endswith(".bfloat16")
    if not bfloat16 and not (isinstance(code, str) and re.fullmatch(r"[fiubOU]\d+", code)):
        return Skipped("holds neither numbers nor objects")
    if not bfloat16 and code.startswith("O"):
        return data if shape else data[0]
    element = np.dtype("u2" if bfloat16 else code).newbyteorder(order)
    array = np.frombuffer(_bytes(data), element).reshape(shape, order="F" if fortran else "C")
    if element.kind == "U":
        return array.tolist()
    return _Tensor("bfloat16" if bfloat16 else element.name, array.astype(element.newbyteorder("<")))


def _numpy_state(state: tuple[Any, ...]) -> Any:
    _, shape, dtype, fortran, data = state
    return _numpy_array(data, dtype, shape, fortran)


def _numpy_buffer(record: _Record) -> Any:
    data, dtype, shape, order, *permutation = record.arguments
    array = _numpy_array(data, dtype, shape, order == "F")
    if order == "K" and isinstance(array, _Tensor):
        array.elements = array.elements.transpose(*permutation)
    return array


def _numpy_scalar(record: _Record) -> Any:
    scalar = _numpy_array(record.arguments[1], record.arguments[0], (), False)
    return scalar.elements.item() if isinstance(scalar, _Tensor) and scalar.type != "bfloat16" else scalar


# What a record stands for, by a pattern for its name.
_REBUILDERS: dict[str, Callable[[_Record], Any]] = {
    r"torch\._utils\._rebuild_tensor(_v[23])?": _torch_tensor,
    r"torch\._utils\._rebuild_(parameter|device_tensor_from)\w*|torch\.Size": lambda r: r.arguments[0],
    r"torch\._tensor\._rebuild_from_type\w*": lambda r: r.arguments[0](*r.arguments[2]),
    r"torch\.device": lambda r: ":".join(map(str, r.arguments)),
    r"numpy\._?core\.multiarray\._reconstruct": lambda r: _numpy_state(r.state),
    r"numpy\._?core\.numeric\._frombuffer": _numpy_buffer,
    r"numpy\._?core\.multiarray\.scalar": _numpy_scalar,
    r"jax\._src\.array\._reconstruct_array": lambda r: _numpy_state(r.arguments[2]),
    r"collections\.(OrderedDict|defaultdict)": lambda r: r.items,
}


def _fields(record: _Record) -> Any:
    """Those of a dataclass or a named tuple. A model's or a cache's tensors are no part of a call."""
    state = record.state[1] if isinstance(record.state, tuple) and len(record.state) == 2 else record.state
    is_model = isinstance(state, dict) and "_modules" in state
    if is_model or record.name.startswith("torch.") or record.name.endswith("Cache"):
        return ()
    return state if isinstance(state, dict | list) else record.arguments


def _rebuilt(value: Any) -> Any:
    for _ in range(DEEPEST):
        if not isinstance(value, _Record):
            break
        rebuild = next((f for pattern, f in _REBUILDERS.items() if re.fullmatch(pattern, value.name)), None)
        value = rebuild(value) if rebuild else value.items or Object(value.name, _fields(value))
    return value.name if isinstance(value, type) and issubclass(value, _Record) else value  # as torch.float16


def _flatten(request: bytes, receive: Callable[[], bytes]) -> Flat[_Tensor]:
    flat = Flat(_Tensor, _rebuilt)
    with open(receive(), "rb") if request == b"path" else tempfile.TemporaryFile() as file:
        if request == b"bytes":
            file.writelines(iter(receive, b""))
        whole = np.memmap(file, np.uint8, "r")
        file.seek(0)
        flat.add(_load(file, whole))
    return flat


def serve(socket: IO[bytes]) -> None:
    """Answers tools/cli/pickles.cc, which describes the messages, until the socket closes."""

    def receive() -> bytes:
        return socket.read(int.from_bytes(socket.read(8), "little"))

    tensors: list[_Tensor] = []
    while request := receive():
        if request == b"tensor":
            flags: Any = ["external_loop", "buffered", "zerosize_ok"]
            for block in np.nditer(tensors[int(receive())].elements, flags, order="C", buffersize=1 << 22):
                socket.write(np.asarray(block).tobytes())
        else:
            try:
                flat = _flatten(request, receive)
                tensors = list(flat.tensors.values())
                listed = [(n, t.type, t.elements.shape, t.elements.nbytes) for n, t in flat.tensors.items()]
                answer: object = {"tensors": listed, "values": flat.values, "notes": flat.notes}
            except Exception as error:  # a damaged file can raise anything
                answer = {"error": str(error) or type(error).__name__}
            text = json.dumps(answer, ensure_ascii=False).encode(errors="replace")
            socket.write(len(text).to_bytes(8, "little") + text)
        socket.flush()


if __name__ == "__main__":
    serve(Socket(fileno=0).makefile("rwb"))  # type: ignore[arg-type]
