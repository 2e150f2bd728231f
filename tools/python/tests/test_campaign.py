"""Campaigns on real Ray instances, all on the loopback interface."""

import contextlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "fla_verify/_campaign.py"))
FUZZING = ["gdn", "--impl", "mutant:tail-last-row", "--seed", "5", "--cases", "64", "--forward-only"]
FUZZING += ["--set", "H=1 HV=1 K=16 V=16"]


@pytest.fixture
def ray(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there
    for name, value in SCRIPT["PRIVATE_INSTANCE"].items():
        monkeypatch.setenv(name, value)
    return pytest.importorskip("ray")


@pytest.fixture
def start(built, tmp_path):
    started = []

    def start(*words, **variables):
        environment = {**os.environ, "FLA_VERIFY_PYTHON": sys.executable, **variables}
        command = [built("bin/fla-verify"), *words]
        started.append(
            subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stderr.close()


@pytest.fixture
def cluster(ray):
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    notice_losses_soon = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster = Cluster(shutdown_at_exit=False)
    try:
        with SCRIPT["no_api_server"]():
            cluster.add_node(**node, include_dashboard=False, _system_config=notice_losses_soon)
        cluster.second = cluster.add_node(**node)
        yield cluster
    finally:
        cluster.shutdown()


def wait_for(condition, process):
    while not (found := condition()):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005)
    return found


def shard_running_on(node):
    """The I/N of a shard among the descendants of a node's raylet."""
    pids = [node.all_processes["raylet"][0].process.pid]
    for pid in pids:
        with contextlib.suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
            if "--shard" in words:
                os.kill(pid, signal.SIGSTOP)  # so that it cannot finish before its node is lost
                return words[words.index("--shard") + 1]
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                pids += map(int, children.read_text().split())
    return None


def outcomes(path):
    cases = json.loads(path.read_text())["cases"]
    return [
        (c["case"], c["status"], [t["name"] for t in c["tensors"] if t["status"] == "fail"]) for c in cases
    ]


def faults(path):
    return {c["signature"] for c in json.loads(path.read_text())["cases"] if c["status"] == "fail"}


def test_an_interrupted_campaign_that_loses_a_node_finds_what_one_process_finds(cluster, start, tmp_path):
    alone = start("fuzz", *FUZZING, "-j1", "--no-memory", "--json", "alone.json")
    campaign = ["campaign", *FUZZING, "--address", cluster.address, "-o", "saved", "--json", "campaign.json"]

    def saved():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("saved/*/shard-*.json")}

    first = start(*campaign)
    wait_for(saved, first)
    first.send_signal(signal.SIGINT)
    first.communicate(timeout=120)
    before = saved()
    assert "missing" in json.loads((tmp_path / "campaign.json").read_text())["incomplete"]

    second = start(*campaign)
    for line in second.stderr:  # by its first shard, nothing of the interrupted run is left
        if "to go" in line:
            break
    lost = wait_for(lambda: shard_running_on(cluster.second), second)
    cluster.remove_node(cluster.second, allow_graceful=False)
    assert f"shard {lost} has" in second.stderr.read()
    assert second.wait() == alone.wait() == 1

    assert len(saved()) == 8 and before.items() <= saved().items()
    assert outcomes(tmp_path / "campaign.json") == outcomes(tmp_path / "alone.json")
    assert faults(tmp_path / "campaign.json") == faults(tmp_path / "alone.json")


@pytest.mark.usefixtures("ray")
def test_a_local_campaign_passes_and_is_not_resumed_once_finished(start, tmp_path):
    campaign = ["campaign", "kkt", "--impl", "cpu", "--set", "T=3", "--cases", "9"]
    assert start(*campaign).wait() == 0

    # Only a new campaign needs the Python that is not there.
    assert start(*campaign, FLA_VERIFY_PYTHON=str(tmp_path / "none")).wait() == 3
    assert len(list(tmp_path.glob(".fla-verify/campaigns/*"))) == 2


def test_says_so_when_ray_is_missing(start, tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    process = start("campaign", "--cases", "1", PYTHONPATH=str(tmp_path))
    assert "pip install ray" in process.communicate()[1]
    assert process.returncode == 3


def test_the_script_does_not_outlive_a_killed_campaign(start, tmp_path):
    (tmp_path / "ray.py").write_text("import sys, time\nprint('begun', file=sys.stderr)\ntime.sleep(600)")
    process = start("campaign", "--cases", "1", PYTHONPATH=str(tmp_path))
    assert "begun\n" in process.stderr
    process.kill()
    assert "interrupted" in process.communicate(timeout=60)[1]  # the pipe closes when the script has ended


def test_a_task_takes_one_gpu_and_its_share_of_the_cores():
    nodes = [{"CPU": 4}, {"CPU": 32, "GPU": 8}, {"CPU": 64, "GPU": 4}]
    assert SCRIPT["task_needs"](nodes, "") == ({"num_cpus": 4, "num_gpus": 1}, 12)
    assert SCRIPT["task_needs"](nodes, "cpu") == ({"num_cpus": 1}, 100)
