"""What would lose a definition's file, or a run's results."""

import fla_verify
import pytest
from program import run


def test_a_word_that_a_case_line_cannot_hold_is_refused():
    with pytest.raises(fla_verify.InputError, match="use one word"):
        fla_verify.define(lambda x, mode: x, x="B T D", mode=["plain", "a#b"], returns="B T D")


def test_no_report_replaces_the_definition(tmp_path):
    source = "import fla_verify\nop = fla_verify.define(lambda x: x * x, x='B T D', returns='B T D')\n"
    (tmp_path / "mine.py").write_text(source)
    finished = run("check", "mine.py:op", "--json", "mine.py", "--overwrite", cwd=tmp_path)
    assert "named twice" in finished.stderr
    assert (tmp_path / "mine.py").read_text() == source
