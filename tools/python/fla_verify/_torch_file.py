"""Turns torch.save files into safetensors, for the command line.

Every file goes through torch's weights-only loader, which calls nothing that it does not know. Each other
class or function that a file names is bound to an inert stand-in, so that one config object does not cost
the tensors beside it.
"""

from __future__ import annotations

import math
import pickle
import pickletools
import shutil
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ._flat import Flat

_FORBIDDEN_MODULES = ("os", "sys", "posix", "nt")  # torch refuses these names even for a stand-in


class _StandIn:
    """Keeps the arguments and the state that the real object would have been given."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _stand_in(name: str, as_dict: bool) -> type:
    """The loader stores items only into plain dicts, so a subclass of dict has to become one."""
    if as_dict and not name.startswith("numpy."):
        return type("StandIn", (), {"__new__": lambda *_: OrderedDict()})
    return type("StandIn", (_StandIn,), {"name": name})


def _numpy_array(stand_in: _StandIn) -> np.typing.NDArray[Any] | None:
    """A pickled NumPy array or scalar of numbers is its type, its shape and its bytes."""
    try:
        if stand_in.name.endswith("multiarray.scalar"):
            (dtype, data), shape, fortran = stand_in.arguments, (), False
        else:
            _, shape, dtype, fortran, data = stand_in.state
        element = np.dtype(str(dtype.arguments[0])).newbyteorder(dtype.state[1])
        if element.kind not in "fiub" or len(data) != math.prod(shape) * element.itemsize:
            return None
        return np.frombuffer(data, element).reshape(shape, order="F" if fortran else "C")
    except (AttributeError, IndexError, TypeError, ValueError):
        return None


class _Loaded(Flat):
    def add(self, name: str, value: object, parents: tuple[int, ...] = ()) -> None:
        if not isinstance(value, _StandIn):
            super().add(name, value, parents)
        elif value.name.startswith("numpy.") and (array := _numpy_array(value)) is not None:
            super().add(name, array, parents)
        else:
            self.skip(name, f"is an object of {value.name}")


def _without_forbidden_names(path: Path) -> Path:
    """A copy in which `posix.system` reads `POSIX.system`: a name that only a stand-in can answer to."""
    copy = path.with_suffix(".renamed")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        for member in old.namelist():
            with old.open(member) as source, new.open(member, "w", force_zip64=True) as target:
                if not member.endswith("/data.pkl"):
                    shutil.copyfileobj(source, target)
                    continue
                code = bytearray(source.read())
                for opcode, argument, at in pickletools.genops(bytes(code)):
                    module = str(argument).partition(" ")[0] if opcode.name == "GLOBAL" else ""
                    if module in _FORBIDDEN_MODULES and at is not None:
                        code[at + 1 : at + 1 + len(module)] = module.upper().encode()
                target.write(code)
    return copy


def _load(path: Path, flat: Flat) -> object:
    with path.open("rb") as file:
        archive = file.read(2) == b"PK"  # older files have no list of the names in them
    unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path) if archive else []
    if any(name.rpartition(".")[0] in _FORBIDDEN_MODULES for name in unknown):
        path = _without_forbidden_names(path)
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)

    def load(as_dict: bool) -> object:
        with torch.serialization.safe_globals([(_stand_in(name, as_dict), name) for name in unknown]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=archive)

    try:
        return load(as_dict=False)
    except pickle.UnpicklingError:
        flat.notes.append(f"objects of {', '.join(sorted(unknown))} are skipped, but for their items")
        return load(as_dict=True)


def _reason(error: Exception) -> str:
    """torch wraps the loader's reason in advice to turn the loader off."""
    text = str(error).rpartition("WeightsUnpickler error:")[2].strip() or type(error).__name__
    return text.splitlines()[0].partition(". ")[0].rstrip(".")


def convert_folder(folder: str) -> None:
    """For each N.pt, writes N.safetensors and N.notes, or else N.error."""
    if not hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):
        raise SystemExit(f"torch {torch.__version__} is too old for its loader to be trusted")
    warnings.simplefilter("ignore")
    for path in sorted(Path(folder).glob("*.pt")):
        try:
            flat = _Loaded()
            flat.add("", _load(path, flat))
            flat.write(path.with_suffix(".safetensors"))
            path.with_suffix(".notes").write_text("\n".join(flat.notes), "utf-8", "replace")
        except Exception as error:  # a damaged file can raise anything
            path.with_suffix(".error").write_text(_reason(error), "utf-8", "replace")
