"""check, fuzz and the oracle."""

import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from . import _core
from ._command import FLAGS, run_command, run_command_on, with_python_replays
from ._declared import DECLARATIONS, declared_of, spell_declarations
from ._define import Definition
from ._errors import InputError
from ._kernel import Adapter, Form

Kernel = Callable[..., Any] | str | os.PathLike[str]

_LACKS_OPERATOR = re.compile(r"\s*(\w*\s*=|#|$)")


class Report:
    """The findings of one run. `print` shows what the command line would."""

    def __init__(self, json_report: str) -> None:
        self._native = _core.Report(json_report)
        data = json.loads(json_report)
        self.verdict: str = data["verdict"]  # "pass", "fail" or "inconclusive"
        self.ok: bool = self.verdict == "pass"
        self.cases: list[dict[str, Any]] = data["cases"]  # as in the JSON report

    def assert_ok(self) -> None:
        """Raises AssertionError, with the report, unless the verdict is a pass."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(f"the verdict is {self.verdict}\n{self}")

    def to_json(self) -> str:
        return self._native.json()

    def to_junit(self) -> str:
        return self._native.junit()

    def to_markdown(self) -> str:
        return self._native.markdown()

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self._native.text()

    def __repr__(self) -> str:
        return f"<fla_verify.Report: {self.verdict}>"


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value).removeprefix("torch.")


def _is_declaration(name: str, value: object) -> bool:
    """`values` is also a case key, which takes one word, such as `large`."""
    return name in DECLARATIONS and not (name == "values" and isinstance(value, str) and value.isidentifier())


def _words(settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        if value is None or _is_declaration(name, value):
            continue
        if name == "laws" and isinstance(value, list | tuple) and not value:
            words.append("--laws=none")
        elif name not in FLAGS:
            words.append(f"--set={name}={_text(value)}")
        elif value is not False:
            words.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={_text(value)}"))
    return words


def _run(
    command: str,
    op: str | Definition,
    kernel: Kernel,
    words: list[str],
    grads: bool,
    settings: dict[str, Any],
) -> Report:
    if not isinstance(op, Definition):
        return _run_named(command, op, kernel, words, grads, settings, {})
    with op.served() as defined:
        return _run_named(command, op.name, kernel, words, grads, settings, defined)


def _run_named(
    command: str,
    op: str,
    kernel: Kernel,
    words: list[str],
    grads: bool,
    settings: dict[str, Any],
    defined: dict[str, str],
) -> Report:
    op = _core.find_operator(op).name
    words = [command, op, *words, *_words(settings), *([] if grads else ["--forward-only"])]
    declarations = {name: value for name, value in settings.items() if _is_declaration(name, value)}
    if callable(kernel):
        name = getattr(kernel, "__name__", "")
        name = name if name.isidentifier() else "kernel"
        preset = {"preset": _core.preset_of(settings.get("convention") or "")}
        form = Form(op, "", kernel, declared_of(kernel).updated(preset | declarations))
        if not form.declared.ranks:
            return Report(run_command_on(Adapter(name, [form]), words, declarations, defined))
        from ._on_ranks import callable_on_ranks  # imports torch

        with callable_on_ranks(name, form, settings.get("timeout")) as adapter:
            words = [word for word in words if not word.startswith("--timeout=")]
            return Report(run_command_on(adapter, words, declarations, defined))
    if not isinstance(kernel, str | os.PathLike):
        raise InputError(
            f"the kernel is a {type(kernel).__name__}.",
            "it must be a callable, or a name that --impl takes.",
            "pass the function itself, not its result.",
        )
    text = run_command([*words, *spell_declarations(declarations), f"--impl={os.fspath(kernel)}"], defined)
    return Report(with_python_replays(text, "op", repr(os.fspath(kernel)), declarations) if defined else text)


def check(
    op: str | Definition,
    kernel: Kernel,
    *,
    cases: str | Iterable[str] | None = None,
    grads: bool = True,
    **settings: Any,
) -> Report:
    """Runs the operator's fixed suite on a kernel, or the given case lines in order.

    A callable runs in this process. A string is an `--impl` name, and runs in workers that survive its
    crashes and hangs. `settings` are declarations, as for `declare`; flags of the command line, such as
    `known="known.txt"`; or case keys to fix, such as `dtype="bf16"`. A case line may leave out the operator.
    """
    lines = [cases] if isinstance(cases, str) else list(cases or ())
    if cases is not None and not lines:
        raise InputError(
            "`cases` is empty.", "nothing would be checked.", "give a case line, or None for the suite."
        )
    name = op.name if isinstance(op, Definition) else op
    words = [f"--case={name} {line}" if _LACKS_OPERATOR.match(line) else f"--case={line}" for line in lines]
    return _run("check", op, kernel, words, grads, settings)


def fuzz(
    op: str | Definition,
    kernel: Kernel,
    *,
    cases: int | None = None,
    budget: float | str | None = None,
    seed: int = 0,
    grads: bool = True,
    **settings: Any,
) -> Report:
    """Runs random cases, and shrinks those that fail.

    It ends after `cases` cases or `budget` seconds, whichever comes first; with neither, after a minute.
    The other arguments are those of `check`.
    """
    given = {"seed": seed, "cases": cases, "budget": budget}
    words = [f"--{name}={value}" for name, value in given.items() if value is not None]
    return _run("fuzz", op, kernel, [*words, "--no-memory"], grads, settings)


def oracle(op: str | Definition, *tensors: Any, **arguments: Any) -> Any:
    """The operator's definition in float64, as a differentiable PyTorch function.

    Takes the operator's tensors and options by name; the required tensors may also come by position.
    Returns its outputs as float64, on the inputs' device: a tuple if there are several.
    """
    from ._oracle import by_name, evaluate  # imports torch

    if isinstance(op, Definition):
        with op.registered():
            return op.exact(by_name(_core.find_operator(op.name), tensors, arguments))
    return evaluate(_core.find_operator(op), tensors, arguments)
