"""tools/gpu-gate.sh, as far as it runs without a GPU."""

import json
import os
import subprocess
from pathlib import Path

import fla_verify
import pytest

GATE = Path(__file__).parents[2] / "gpu-gate.sh"
BUILD = Path(fla_verify.__file__).parents[2]


def gate(*words):
    environment = {**os.environ, "FLA_VERIFY_BUILD": str(BUILD), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([GATE, *words], env=environment, capture_output=True, text=True)


def test_the_seed_the_count_and_the_operator_reach_the_fuzzer(tmp_path):
    finished = gate("--impl", "cpu", "--steps", "fuzz,models", "--seed", "7", tmp_path, "8", "solve_tril")
    assert finished.returncode == 0, finished.stdout
    report = json.loads((tmp_path / "fuzz.json").read_text())
    assert (report["settings"]["seed"], report["operators"], len(report["cases"])) == ("7", ["solve_tril"], 8)


def test_without_a_gpu_no_step_passes(tmp_path):
    finished = gate("--steps", "check,library,regressions,large,fuzz,models,memcheck", tmp_path)
    assert finished.returncode == 1
    assert {line.split()[0] for line in finished.stdout.splitlines()} == {"FAILED", "FAILED:"}
    assert "model-olmo-hybrid" in finished.stdout


@pytest.mark.parametrize(
    "words", [["--steps", "fuz", "out"], ["out", "--seed", "1"], ["out", "5", "gdn"], []]
)
def test_bad_usage(words):
    finished = gate(*words)
    assert (finished.returncode, finished.stderr[:6]) == (2, "error:")
