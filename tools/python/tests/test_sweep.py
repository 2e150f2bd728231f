"""tools/bench/sweep.py and accuracy.py on the CPU, against a stand-in for flash-linear-attention."""

import json
import os
import subprocess
import sys
from pathlib import Path

import fla_verify
import pytest

BENCH = Path(__file__).parents[2] / "bench"
sys.path.insert(0, str(BENCH))

from sweep_findings import Findings, read_records  # noqa: E402
from sweep_points import AXES, ROWS, along, points  # noqa: E402

# It misbehaves in another way at each head size.
PEER = """
import os, signal
from fla_verify import ops

def chunk_gla(q, **rest):
    size = q.shape[-1]
    if size == 192:
        os.kill(os.getpid(), signal.SIGKILL)
    if size == 96:
        raise AssertionError("only powers of two")
    o, state = ops.chunk_gla(q, **rest)
    if size == 64:
        o[-1, -8:] = 0
    return o / (size != 32), state
"""
PEER_OFF_BY_A_TENTH = """
from fla_verify import ops

def parallel_path_attn(**arguments):
    o, cache = ops.parallel_path_attn(**arguments)
    return 1.1 * o, cache
"""


@pytest.fixture
def sweep(tmp_path):
    pytest.importorskip("torch")
    files = {"fla/ops/gla.py": PEER, "fla/ops/path_attn/parallel.py": PEER_OFF_BY_A_TENTH}
    files |= {"fla/ops/common/chunk_o.py": "", "fla/__init__.py": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    path = os.pathsep.join([str(tmp_path), str(Path(fla_verify.__file__).parents[1])])
    environment = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}

    def run(*words, script="sweep.py"):
        command = [sys.executable, BENCH / script, *words]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_it_outlives_the_peer_and_resumes(sweep, tmp_path):
    words = ["run", "saved.jsonl", "--small", "--ops", "gla", "--axes", "size", "--forward-only", "--tune"]
    assert sweep(*words, "--match", "D128").returncode == 0
    finished = sweep(*words, "--peer", "all")
    assert finished.returncode == 1, finished.stderr
    found = Findings.of(read_records([tmp_path / "saved.jsonl"]))
    assert (len(found.timed), len(found.raced)) == (6, 3)
    assert [fault.partition(" by ")[0] for fault in found.faults] == [
        "gla B8 T64 H1 D64 bf16, forward: o differs from the peer's"
    ]
    assert [fault.partition(": ")[2] for fault in found.peer_faults] == [
        "the process ended with status -9",
        "AssertionError: only powers of two",
        "o not finite",
    ]
    again = sweep(*words, "--peer", "all")
    assert (again.stdout, again.stderr) == (finished.stdout, "")


def test_every_operator_runs_both_passes(sweep):
    finished = sweep("run", "saved.jsonl", "--small", "--match", "ragged")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.startswith(f"{2 * (len(ROWS) + 2)} calls timed")


def test_a_run_that_is_cut_short_is_no_pass(sweep):
    finished = sweep("run", "saved.jsonl", "--small", "--budget", "0")
    assert finished.returncode == 3
    assert "calls are left" in finished.stdout


def test_accuracy_gives_each_sides_error(sweep):
    finished = sweep("--small", "path_attn", script="accuracy.py")
    assert finished.returncode == 0, finished.stderr
    rows = [line.split()[-4:] for line in finished.stdout.splitlines() if " w " in line]
    assert [name for name, *_ in rows] == 2 * ["o", "dq", "dk", "dv", "dw", "dbeta"]
    for (_, ours, theirs, _), (_, ours_when_parallel, *_) in zip(rows[:6], rows[6:], strict=True):
        assert 0 < float(ours) < float(ours_when_parallel)
        assert float(theirs) == pytest.approx(0.1, abs=0.01)


def test_packing_keeps_the_rows_tokens():
    for point in points(list(ROWS), list(AXES)):
        assert sum(point.lengths()) == point.batch * point.tokens
        assert min(point.lengths()) > 0
    *_, second, longest = sorted(along(ROWS["kda"], "packing")[3].lengths())
    assert longest > 50 * second


def side(ms, host_ms=0.0, non_finite=()):
    return {"ms": ms, "host_ms": host_ms, "non_finite": list(non_finite)}


def record(name, axes, work, ours, **peer):
    heading = {"machine": "m", "op": "op", "point": f"op {name}", "pass": "forward"}
    return heading | {"axes": axes, "work": work, "ours": ours} | peer


def test_cliffs_and_losses():
    records = [
        record("tiny", ["batch"], 1, side(1)),
        record("as-slow", ["batch"], 2, side(1, host_ms=3), peer=side(2)),
        record("row", ["row", "batch", "packing"], 4, side(2), peer=side(1.9)),
        record("steep", ["batch"], 8, side(7)),
        record("large", ["batch"], 16, side(5.5)),
        record("broken", ["batch"], 32, side(99, non_finite=["dq"])),
        record("fair", ["packing"], 6, side(4)),
        record("slow", ["packing"], 2, side(3.2)),
    ]
    found = Findings.of(records)
    assert found.faults == ["op broken, forward: dq not finite"]
    assert found.cliffs == [
        "op steep, forward: 3.50 times the time of row, for 2.00 times the work",
        "op steep, forward: 1.27 times the time of large, for 0.50 times the work",
        "op slow, forward: 1.60 times the time of row, for 0.50 times the work",
    ]
    assert (found.slower, found.slower_to_launch) == ([records[2]], [records[1]])


def test_joining_keeps_a_raced_record(tmp_path):
    runs = [record("a", [], 1, side(1), peer=side(2)), record("a", [], 1, side(3))]
    for number, saved in enumerate(runs):
        (tmp_path / f"{number}.jsonl").write_text(json.dumps(saved) + "\n")
    assert read_records(sorted(tmp_path.iterdir())) == runs[:1]
    (tmp_path / "1.jsonl").write_text("{}\n")
    with pytest.raises(SystemExit, match=r"1\.jsonl:1"):
        read_records(sorted(tmp_path.iterdir()))
