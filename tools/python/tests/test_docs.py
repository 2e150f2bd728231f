"""Runs the shell and Python blocks of the README and the manual, page by page, in a scratch folder.

A block marked `manual` needs a GPU, a cluster, the reader's own files or minutes; only its flags are checked.
One marked `file=NAME` is saved under that name. A command that ends in `# exits with N` must do so.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import fla_verify
import pytest

ROOT = Path(__file__).parents[3]
BUILD = Path(fla_verify.__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "golden/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page):
    found = re.findall(r"^```(sh|python) *(\S*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, mark, text.replace("\\\n", " ")) for language, mark, text in found]


def shell(command, folder):
    path = os.pathsep.join([str(BUILD / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PYTHONPATH": str(BUILD / "python")}
    return subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(mark != "manual" for _, mark, _ in blocks(page))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_examples_run(page, tmp_path):
    if any("torch" in text for _, _, text in blocks(page)):
        pytest.importorskip("torch")
    for name, target in {"build": BUILD, "golden": ROOT / "golden", "verify": ROOT / "verify"}.items():
        (tmp_path / name).symlink_to(target)
    for language, mark, text in blocks(page):
        if mark == "manual":
            continue
        commands = text.splitlines()
        if language == "python":
            (tmp_path / (mark.removeprefix("file=") or "example.py")).write_text(text)
            commands = [] if mark else ["python example.py"]
        for command in commands:
            expected = re.search(r"# exits with (\d)", command)
            finished = shell(command, tmp_path)
            assert finished.returncode == (int(expected[1]) if expected else 0), finished


@each_page
def test_commands_use_flags_that_exist_and_links_lead_somewhere(page, tmp_path):
    for _, _, text in blocks(page):
        for command, rest in re.findall(r"\bfla-verify (\w+)([^#\n]*)", text):
            usage = shell(f"fla-verify {command} --help", tmp_path)
            assert usage.returncode == 0, command
            assert set(re.findall(r" (--[a-z-]+)", rest)) <= set(re.findall(r"--[a-z-]+", usage.stdout)), rest
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
