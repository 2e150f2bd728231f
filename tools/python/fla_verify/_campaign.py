"""Runs a campaign's shards on Ray and saves each one's report. `fla-verify campaign` starts this as a script.

A task is one `fla-verify fuzz --shard I/N`, so nothing is judged here, and Ray's workers need neither this
package nor the kernel's framework in their own Python.
"""

import contextlib
import ctypes
import importlib
import json
import logging
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

BAD_INPUT, NOT_VERIFIED = 2, 3
RETRIES = 4  # of one shard, whose worker was lost

# The first keeps a local instance on the loopback interface, on Linux too. Ray reads them when imported.
PRIVATE_INSTANCE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


class Stop(Exception):
    """Ends the campaign, with a message and an exit code."""


@contextlib.contextmanager
def no_api_server() -> Iterator[None]:
    """Ray's API server queries cloud metadata addresses, even with the dashboard and statistics off."""
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


def value_of(words: list[str], flag: str) -> str:
    return words[words.index(flag) + 1] if flag in words else ""


def run_shard(program: str, words: list[str], known: bytes, cwd: str, python: str) -> tuple[int, bytes, str]:
    """On a worker: returns the exit code, the report and the error text. Raising makes Ray run it again."""

    def end_with_parent() -> None:
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)

    found = shutil.which(program) or shutil.which("fla-verify")
    if found is None:
        return NOT_VERIFIED, b"", f"not verified: {socket.gethostname()} has no fla-verify on its PATH"
    with tempfile.TemporaryDirectory(prefix="fla-verify-") as scratch:
        report = Path(scratch, "report.json")
        command = [found, "fuzz", *words, "--no-memory", "--json", str(report)]
        known_copy = str(Path(scratch, "known.txt"))
        if "--known" in command:
            command[command.index("--known") + 1] = known_copy
            Path(known_copy).write_bytes(known)
        done = subprocess.run(
            command,
            cwd=cwd if os.path.isdir(cwd) else None,
            env={**os.environ, "FLA_VERIFY_PYTHON": shutil.which(python) or sys.executable},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            preexec_fn=end_with_parent,
        )
        text = report.read_bytes() if report.exists() else b""
    text = text.replace(known_copy.encode(), json.dumps(value_of(words, "--known"))[1:-1].encode())
    if done.returncode < 0 or (text and json.loads(text).get("incomplete")):
        raise RuntimeError(f"fla-verify was stopped on {socket.gethostname()}")
    return done.returncode, text, done.stderr.decode(errors="replace").strip()


def connect(address: str) -> Any:
    if not address:
        os.environ.update(PRIVATE_INSTANCE)
    try:
        ray = importlib.import_module("ray")
    except ImportError:
        raise Stop(
            f"not verified: campaigns need Ray, which {sys.executable} lacks. Run `pip install ray`; "
            "or, without Ray, use `fuzz --jobs`, or `fuzz --shard` and `merge`.",
            NOT_VERIFIED,
        ) from None
    try:
        if address:
            ray.init(address, logging_level=logging.ERROR)
        else:
            with no_api_server():
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises the base class too
        raise Stop(
            f"not verified: Ray at '{address or 'local'}' cannot be used: {error}", NOT_VERIFIED
        ) from None
    return ray


def task_needs(nodes: list[dict[str, float]], implementation: str) -> tuple[dict[str, int], int]:
    """What one task takes, and how many run at once: a GPU with its share of the cores, or else one core."""
    on_cpu = implementation in ("cpu", "oracle") or (
        implementation.startswith("mutant:") and not implementation.startswith("mutant:cuda-")
    )
    with_gpus = [node for node in nodes if node.get("GPU", 0) >= 1]
    if on_cpu or not with_gpus:
        return {"num_cpus": 1}, max(1, sum(int(node.get("CPU", 0)) for node in nodes))
    cores = min(int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus)
    return {"num_cpus": cores, "num_gpus": 1}, sum(int(node["GPU"]) for node in with_gpus)


def save(path: Path, report: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(report)
    partial.replace(path)


def collect(ray: Any, tasks: dict[Any, int], folder: Path, count: int, fail_fast: bool) -> None:
    while tasks:
        for task in ray.wait(list(tasks), timeout=0.5)[0]:
            shard = tasks.pop(task)
            try:
                code, report, errors = ray.get(task)
            except ray.exceptions.RayError as error:
                reason = str(error).strip().splitlines()[-1]
                print(f"shard {shard}/{count} is given up: {reason}", file=sys.stderr)
                continue
            if code == BAD_INPUT:
                raise Stop(errors, BAD_INPUT)
            if not report:
                print(f"shard {shard}/{count}: {errors}", file=sys.stderr)
                continue
            save(folder / f"shard-{shard:04}.json", report)
            outcome = "has failures" if code == 1 else "has no failure"
            print(f"shard {shard}/{count} {outcome}; {len(tasks)} to go", file=sys.stderr)
            if code == 1 and fail_fast:
                return


def run(program: str, folder: str, address: str, count: str, missing: str, budget: str, *given: str) -> None:
    words = list(given)
    known = Path(value_of(words, "--known")).read_bytes() if "--known" in words else b""
    ray = connect(address)
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's, which aborts
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        needs, at_once = task_needs(nodes, value_of(words, "--impl"))
        if float(budget) > 0:
            words += ["--budget", f"{float(budget) / math.ceil(int(count) / at_once)}s"]
        if "--jobs" not in words:
            words += ["--jobs", "1"]
        task = ray.remote(**needs, max_retries=RETRIES, retry_exceptions=True)(run_shard)
        tasks = {
            task.remote(
                program, [*words, "--shard", f"{shard}/{count}"], known, os.getcwd(), sys.executable
            ): shard
            for shard in map(int, missing.split(","))
        }
        collect(ray, tasks, Path(folder), int(count), "--fail-fast" in words)
    finally:
        ray.shutdown()


def stop_with_verifier() -> None:
    """The verifier closes standard input when it is interrupted, and when it ends in any way."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # this is not the terminal's foreground process group
    try:
        threading.Thread(target=stop_with_verifier, daemon=True).start()
        run(*sys.argv[1:])
    except Stop as stop:
        print(stop.args[0], file=sys.stderr)
        return int(stop.args[1])
    except OSError as error:
        print(f"not verified: {error}", file=sys.stderr)
        return NOT_VERIFIED
    except KeyboardInterrupt:
        print("interrupted; the same command resumes this campaign", file=sys.stderr)
        return NOT_VERIFIED
    return 0


if __name__ == "__main__":
    sys.exit(main())
