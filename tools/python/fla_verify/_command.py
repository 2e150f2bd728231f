"""Runs the fla-verify program for `check` and `fuzz`, and returns its JSON report.

A callable cannot be moved to another process, so the roles are reversed: the program judges, and this
process is its worker.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _core
from ._errors import InputError, Unavailable
from ._kernel import Adapter

# The settings that are flags of the program.
FLAGS = (
    "autotune",
    "convention",
    "extreme",
    "fail_fast",
    "jobs",
    "known",
    "large",
    "laws",
    "laws_only",
    "model",
    "no_shrink",
    "timeout",
)


def _error_from(message: str, status: int) -> Exception:
    parts = re.search(r"error: (.*?)\n\s*cause:\s*(.*?)\n\s*fix:\s*(.*)", message, re.DOTALL)
    if status != 2:
        return Unavailable(message.removeprefix("not verified: ") or f"fla-verify ended with status {status}")
    return (
        InputError(*parts.groups())
        if parts
        else InputError(message, "an argument is wrong.", "see docs/python.md.")
    )


def run_command(words: list[str], defined: dict[str, str], serve: Callable[[int], None] | None = None) -> str:
    """`defined` is the environment through which the program finds a defined operator."""
    environment = {"FLA_VERIFY_PYTHON": sys.executable, **os.environ, **defined, "FLA_VERIFY_CALLER": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(
        os.path.abspath(folder) for folder in sys.path
    )  # for MODULE:FUNCTION
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryDirectory(prefix="fla-verify-") as folder:
        report, errors = Path(folder, "report.json"), Path(folder, "errors.txt")
        with errors.open("wb") as stderr:
            command = [_core.program(), *words, f"--json={report}"]
            program = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=stderr, env=environment
            )
        try:
            theirs.close()
            ours.setblocking(True)
            if serve is not None:
                serve(ours.fileno())
            status = program.wait()
        finally:
            program.kill()
            program.wait()
        if not report.exists():
            raise _error_from(errors.read_text(errors="replace").strip(), status)
        return report.read_text(encoding="utf-8")


def _in_python(replay: str, op: str, function: str, declarations: dict[str, Any]) -> str:
    """A replay command as a call of `check`."""
    words, lines, settings = shlex.split(replay), [], dict(declarations)
    for flag, value in zip(words, [*words[1:], ""], strict=True):
        name = flag.removeprefix("--").replace("-", "_")
        if flag == "--case":
            lines.append(value)
        elif flag == "--forward-only":
            settings["grads"] = False
        elif flag.startswith("--") and name in FLAGS:
            settings[name] = value.startswith("--") or value
    rest = "".join(
        f", {name}={getattr(value, '__name__', None) or repr(value)}" for name, value in settings.items()
    )
    return f"fla_verify.check({op}, {function}, cases={lines!r}{rest})"


def with_python_replays(json_report: str, op: str, function: str, declarations: dict[str, Any]) -> str:
    report = json.loads(json_report)
    for case in report["cases"]:
        if case.get("replay"):
            case["replay"] = _in_python(case["replay"], op, function, declarations)
    return json.dumps(report)


def run_command_on(
    adapter: Adapter, words: list[str], declarations: dict[str, Any], defined: dict[str, str]
) -> str:
    for word in words:
        if word.startswith(("--jobs", "--timeout")):
            raise InputError(
                f"{word[2:]} cannot apply to a callable.",
                "it runs in this process, one case at a time.",
                'pass its name, as "module:function", to have it run in workers.',
            )
    report = run_command(
        [*words, "--impl=caller", "--jobs=1"], defined, lambda fd: _core.serve_in_place(fd, adapter)
    )
    op = "op" if defined else repr(adapter.variants[0][0])
    return with_python_replays(report, op, adapter.name, declarations)
