"""A signal stops a run promptly, and the report is written."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest
from fla_verify import _core

# Its results are wrong, and come at once. The oracle and the limits of the large case take minutes.
KERNEL = """
import pathlib, numpy

def f(q, k, v, g, h0):
    if q.shape[1] > 100:
        pathlib.Path("called").touch()
    return numpy.zeros(v.shape, numpy.float32), h0 * 0
"""
LARGE = "simple_gla T=30000 K=256 V=256"


@pytest.fixture
def start(tmp_path):
    """Starts a run, and returns once it is judging the large case."""
    (tmp_path / "k.py").write_text(KERNEL)
    started = []

    def run(*cases, prefix=(), output=subprocess.DEVNULL):
        words = ["check", "--impl", "k.py:f", "--forward-only", "--json", "r.json"]
        command = [*prefix, _core.program(), *words, *(f"--case={case}" for case in (*cases, LARGE))]
        environment = os.environ | {"FLA_VERIFY_PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=output, stderr=output))
        while not (tmp_path / "called").exists():
            assert started[-1].poll() is None
            time.sleep(0.05)
        time.sleep(1)
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()


def report_in(folder):
    report = json.loads((folder / "r.json").read_text())
    assert report["incomplete"] == "interrupted"
    return report


def test_two_signals_during_a_large_case_keep_the_earlier_failure(start, tmp_path):
    process = start("simple_gla T=2")
    for _ in range(2):  # as `timeout` sends them
        process.send_signal(signal.SIGTERM)
        time.sleep(0.1)
    assert process.wait(timeout=10) == 1
    assert report_in(tmp_path)["cases"][0]["status"] == "fail"


def test_a_hangup_writes_the_report_although_the_terminal_is_gone(start, tmp_path):
    ours, theirs = pty.openpty()
    process = start(prefix=["env", "--default-signal=HUP"], output=theirs)
    os.close(theirs)
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    assert process.wait(timeout=10) == 3
    assert report_in(tmp_path)["verdict"] == "inconclusive"


def test_a_run_under_nohup_goes_on(start):
    process = start(prefix=["nohup"])
    process.send_signal(signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(timeout=3)
