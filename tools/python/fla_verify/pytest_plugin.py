"""Makes a test item of each case of an operator's suite. docs/define.md has an example."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest

from . import _core
from ._api import Kernel, _text, check
from ._command import FLAGS
from ._declared import DECLARATIONS, Declared
from ._define import Definition

_NO_KEYS = {*DECLARATIONS, *FLAGS, "grads"}  # the other settings fix keys of the cases


@dataclass(frozen=True)
class Case:
    """One case line, or with None the whole suite."""

    op: str | Definition
    line: str | None
    settings: dict[str, Any]

    def check(self, kernel: Kernel, **settings: Any) -> None:
        """Skips a case that the kernel declines. The item for the whole suite says whether it may."""
        __tracebackhide__ = True
        declared = Declared().updated({"limits": self.settings.get("limits", ())})
        settings["limits"] = declared.updated({"limits": settings.get("limits", ())}).limits
        report = check(self.op, kernel, cases=self.line, **(self.settings | settings))
        declined = [case for case in report.cases if case["status"] == "skipped"]
        if self.line and declined and len(declined) == len(report.cases):
            pytest.skip(declined[0].get("message", "the kernel declines this case"))
        report.assert_ok()


def _cases(op: str | Definition, **settings: Any) -> Iterator[Case]:
    declared = Declared().updated({name: value for name, value in settings.items() if name in DECLARATIONS})
    if "model" in settings:  # whose shapes only the whole run knows
        return iter([Case(op, None, settings)])
    pins = [(name, _text(x)) for name, x in settings.items() if name not in _NO_KEYS and x is not None]
    with op.registered() if isinstance(op, Definition) else contextlib.nullcontext():
        lines = _core.suite(op.name if isinstance(op, Definition) else op, declared.all_limits(), pins)
    return (Case(op, line, settings) for line in [*lines, None])


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fla_verify(op=..., **settings): run for each `fla_case` of the suite")


def pytest_itemcollected(item: pytest.Item) -> None:
    """An expression of -k cannot hold T=128, so it may say T:128."""
    case = item.callspec.params.get("fla_case") if hasattr(item, "callspec") else None
    if isinstance(case, Case) and case.line:
        item.extra_keyword_matches.add(case.line.replace("=", ":"))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "fla_case" not in metafunc.fixturenames:
        return
    marks = list(metafunc.definition.iter_markers("fla_verify"))
    if not marks:
        raise pytest.UsageError(
            f"{metafunc.definition.name} takes fla_case, and needs @pytest.mark.fla_verify(op=...)"
        )
    cases = [case for mark in marks for case in _cases(*mark.args, **mark.kwargs)]
    metafunc.parametrize("fla_case", cases, ids=[case.line or "whole suite" for case in cases])
