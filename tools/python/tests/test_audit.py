"""The audit of flash-linear-attention, as far as it runs without that library."""

import json
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
sys.path.insert(0, str(Path(__file__).parents[2] / "audit"))
import audit
import defined
from audit_table import read_verdicts, table


def test_a_round_keeps_the_keys_that_an_operator_has():
    line = "B=2 T=70 H=2 HV=4 HQ=4 gate=weak layout=head_first without=initial_state"
    assert audit.fitted(line, defined.rms_norm_op) == "B=2 T=70 layout=padded"
    assert audit.fitted(line, defined.delta_op) == line.replace(" HQ=4", "")


def test_a_later_run_makes_only_the_missing_verdicts_and_the_table_shows_a_failure(tmp_path):
    dense, packed = audit.ROUNDS["dense"][0], audit.ROUNDS["packed"][0]
    verdicts = [
        {"kernel": kernel, "line": line, "status": status, "tensors": [{"name": name, "status": status}]}
        for kernel, line, name, status in [
            ("chunk_kda", dense, "dg", "fail"),
            ("chunk_kda", packed, "o", "pass"),
            ("fused_recurrent_kda", dense, "o", "pass"),
        ]
    ]
    (tmp_path / "kda.jsonl").write_text("".join(json.dumps(verdict) + "\n" for verdict in verdicts))
    assert audit._missing(tmp_path, "kda", [dense, packed]) == [("fused_recurrent_kda", packed)]
    rows = table([read_verdicts(tmp_path, name) for name in ("gla", "kda")]).splitlines()[2:]
    assert rows == ["| `chunk_kda`, `fused_recurrent_kda` † | yes | 2 |  | 1 | `dg` |"]
