"""JUnit, Markdown and the documented workflows, each read by a real parser."""

import json
import re
import shlex
import shutil
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from program import HOSTILE, ROOT, hostile_folder, run, shell

WORKFLOWS = sorted((ROOT / "docs/workflows").glob("*.yml"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = hostile_folder(tmp_path_factory.mktemp("reports"))
    flags = ("--json", "r.json", "--junit", "r.xml", "--markdown", "r.md")
    assert run("compare", "dumps", "--op", "delta_rule", *flags, cwd=folder).returncode == 1
    return folder


def test_junit_counts_its_cases_and_keeps_names_as_text(folder):
    suites = ElementTree.parse(folder / "r.xml").getroot()
    assert [suites.get(key) for key in ("tests", "failures", "errors")] == ["2", "1", "0"]
    assert sum(int(suite.get("skipped")) for suite in suites) == 1
    (failed,) = suites.findall(".//testcase[failure]")
    assert failed.get("name") == f"dumps/{HOSTILE}.npz"
    assert "replay  fla-verify compare" in failed.find("failure").text


def test_junit_has_only_what_the_schema_of_jenkins_allows(tmp_path):
    counts = {"name", "tests", "failures", "errors"}
    allowed = {
        "testsuites": counts | {"time"},
        "testsuite": counts | {"time", "skipped"},
        "testcase": {"name", "classname", "time"},
        "property": {"name", "value"},
        **{tag: {"message", "type"} for tag in ("failure", "error", "skipped")},
        **{tag: set() for tag in ("properties", "system-out")},
    }
    cases = ("--case", "gla T=2 K=4 V=4", "--case", "gla T=3 K=4 V=4")
    assert (
        run("check", "--impl", "cpu", *cases, "--limit", "T=2", "--junit", tmp_path / "r.xml").returncode == 3
    )
    for element in ElementTree.parse(tmp_path / "r.xml").iter():
        assert set(element.attrib) <= allowed[element.tag]
        assert element.tag != "testsuite" or counts <= set(element.attrib)


def test_markdown_makes_no_markup_of_names(folder):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse((folder / "r.md").read_text())
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} <= {"text", "strong_open", "strong_close", "html_inline"}
    assert {child.content for child in inline if child.type == "html_inline"} == {"<sub>", "</sub>"}
    assert any(HOSTILE in child.content for child in inline)
    (fence,) = (token for token in tokens if token.type == "fence")
    assert HOSTILE in fence.content
    assert sum(token.type == "table_open" for token in tokens) == 1


def test_a_replay_line_replays_whatever_the_file_is_called(folder):
    (replay,) = (
        case["replay"] for case in json.loads((folder / "r.json").read_text())["cases"] if "replay" in case
    )
    finished = shell(replay, shell=True, cwd=folder)
    assert (finished.returncode, finished.stderr) == (1, "")
    assert not (folder / "pwned").exists()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_workflows_pass_actionlint():
    assert len(WORKFLOWS) == 2
    finished = shell(["actionlint", *WORKFLOWS])
    assert finished.returncode == 0, finished.stdout


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda path: path.name)
def test_the_workflows_use_flags_that_exist(workflow):
    commands = re.findall(r"^ +(fla-verify .*)", workflow.read_text().replace("\\\n", " "), re.MULTILINE)
    assert commands
    for _, command, *words in map(shlex.split, commands):
        assert {word for word in words if word.startswith("--")} <= set(
            re.findall(r"--[\w-]+", run(command, "--help").stdout)
        )
