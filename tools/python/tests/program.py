"""Runs the built fla-verify, for the tests of its files and reports."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[3]
PROGRAM = Path(os.environ.get("FLA_VERIFY_PROGRAM", ROOT / "build/bin/fla-verify"))
RECORDED = ROOT / "golden/recorded"

# A legal file name that is also markup, a link and a command.
HOSTILE = "<img src=x onerror=alert(1)> ]]> ``` [a](b) *c* | &amp; '$(touch pwned)' \"--><script>"


def shell(command, **options):
    """With the program, and this Python, first on the PATH."""
    path = os.pathsep.join([str(PROGRAM.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        command, env={**os.environ, "PATH": path}, capture_output=True, text=True, check=False, **options
    )


def run(*arguments, **options):
    return shell([PROGRAM, *arguments], **options)


def report_of(folder, *arguments):
    path = folder / "report.json"
    path.unlink(missing_ok=True)
    finished = run(*arguments, "--json", path)
    assert path.exists(), finished.stderr
    return json.loads(path.read_text())


def hostile_folder(folder):
    """dumps/ gets two calls of delta_rule: one with a wrong result and hostile names, one with no result."""
    (folder / "dumps").mkdir()
    rows = np.full((1, 9, 1, 4), 0.25, np.float32)
    np.savez(folder / "dumps/inputs.npz", q=rows, k=rows, v=rows)
    np.savez(
        folder / f"dumps/{HOSTILE}.npz", q=rows, k=rows, v=rows, o=rows, **{HOSTILE + "\x1b[2J": rows[0, 0]}
    )
    return folder
