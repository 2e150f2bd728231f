"""The worker process behind `--impl MODULE:FUNCTION`, `FILE.py:FUNCTION` and `fla`."""

import functools
import importlib
import importlib.util
import os
import select
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _autotune, _core
from ._compile_once import compile_each_kernel_once
from ._compile_time import excuse_compile_time
from ._declared import declared_of, parse_declarations, require_choice
from ._define import Definition
from ._errors import InputError, summarize
from ._fla import fla_forms
from ._kernel import Adapter, Form


def _import_file(path: Path) -> ModuleType:
    """As `python FILE.py` would find its neighbours, but not as __main__."""
    sys.path.insert(0, str(path.resolve().parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_under_test"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find(name: str, problem: str, wanted: Callable[[Any], bool], fix: str) -> Any:
    source, colon, attributes = name.rpartition(":")
    if not colon or not attributes:
        raise InputError(problem, "it has only a file.", f"write it as {name.rstrip(':')}:NAME.")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(problem, f"there is no file {source}.", "give its path from the working folder.")
    try:
        found: Any = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{source} cannot be imported by {sys.executable}.",
            summarize(error),
            "make it importable there, or name another Python in FLA_VERIFY_PYTHON.",
        ) from None
    for attribute in attributes.split("."):
        choices = [n for n in dir(found) if not n.startswith("_") and wanted(getattr(found, n, None))]
        if not hasattr(found, attribute):
            raise InputError(problem, f"{source} has no '{attribute}'.", _core.suggest(attribute, choices))
        found = getattr(found, attribute)
    if not wanted(found):
        raise InputError(problem, f"{attributes} is a {type(found).__name__}.", fix)
    return found


def _find_function(name: str) -> Any:
    return _find(name, f"--impl {name} names no function.", callable, "name something that can be called.")


def _find_definition(name: str) -> Any:
    fix = "name the variable that holds the result of fla_verify.define."
    return _find(name, f"{name} names no operator.", lambda found: isinstance(found, Definition), fix)


def _operator_named_in(name: str) -> str:
    """The operator with the longest name or alias that the function's name contains as whole words."""
    words = f"_{name.rpartition(':')[2].lower()}_"
    matches = [
        (len(n), op.name) for op in _core.operators() for n in (op.name, *op.aliases) if f"_{n}_" in words
    ]
    if not matches:
        raise InputError(
            f"it is not known which operator {name} computes.",
            "none was given, and the function's name holds none.",
            f"name it, as in `check gated_delta_rule --impl {name}`, or use @fla_verify.declare(op=...).",
        )
    return max(matches)[1]


def _forms_named(name: str, operators: list[str], texts: list[str], timed: bool) -> tuple[list[Form], str]:
    if autotune := os.environ.get("FLA_VERIFY_AUTOTUNE"):
        require_choice("FLA_VERIFY_AUTOTUNE", autotune, ("all", "first"))
        _autotune.preferred = "first" if autotune == "first" and not timed else "tuned"
    declarations = parse_declarations(texts, _find_function)
    if name == "fla" or name.startswith("fla:"):
        return fla_forms(name, declarations, timed)
    function = _find_function(name)
    declared = declared_of(function).updated(declarations)
    served = [declared.op] if declared.op else operators or [_operator_named_in(name)]
    return [Form(op, "", function, declared) for op in served], ""


def load(name: str, operators: list[str], texts: list[str], index: int, timed: bool) -> Adapter:
    find = functools.partial(_forms_named, name, operators, texts, timed)
    forms, versions = find()
    if not forms[0].declared.ranks:
        return Adapter(name, forms, index, versions)
    from ._on_ranks import named_on_ranks  # imports torch

    return named_on_ranks(name, (forms, versions), find, index, timed)


def _load_in_worker(*arguments: Any) -> Any:
    adapter = load(*arguments)
    if "triton.compiler" in sys.modules:
        compile_each_kernel_once()
    return adapter


def _end_with(socket: int) -> None:
    """Ends this process when the socket closes, however long the reference would go on."""
    closed = select.poll()
    closed.register(socket, select.POLLRDHUP)
    closed.poll()
    os._exit(0)


def main() -> None:
    """With an argument it serves that definition's reference, and otherwise a kernel."""
    if len(sys.argv) > 1:
        source = sys.argv.pop()
        verifier = os.dup(sys.stdin.fileno())
        threading.Thread(target=_end_with, args=[verifier], daemon=True).start()
        _core.keep_freed_memory(True)
        _core.serve_reference(verifier, lambda: _find_definition(source))
        return
    _core.inherit_defined_operators()
    threading.Thread(target=excuse_compile_time, args=[_core.report_progress], daemon=True).start()
    _core.serve(_load_in_worker)
