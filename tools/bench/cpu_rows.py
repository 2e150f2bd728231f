"""Measures the oracle and the verifier on the CPU, for the table in docs/benchmarks.md.

    PYTHONPATH=build/python python3 tools/bench/cpu_rows.py [ROW...]

Every figure comes from a fresh process, so that peak memory is its own. Needs PyTorch.
"""

import argparse
import contextlib
import ctypes
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RECURRENCES = ("gated_oja_rule", "gated_delta_rule")
SHAPE = {"T": 512, "H": 4, "D": 128}
FUZZ_CASES = 168  # one round of the generator, which has each kind of case in its due share
CORES = len(os.sched_getaffinity(0))


def make_inputs(op: str, tokens: int) -> dict[str, Any]:
    import torch

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(1, tokens, SHAPE["H"], *shape, dtype=torch.float64)

    def unit(width: int) -> torch.Tensor:
        return torch.nn.functional.normalize(normal(width), dim=-1)

    def gate(*shape: int) -> torch.Tensor:
        return -normal(*shape).abs() / 16

    size, beta = SHAPE["D"], normal().sigmoid()
    if op == "based":
        inputs = {"q": normal(16), "k": normal(16), "v": normal(64)}
    elif op == "path_attn":
        inputs = {"q": normal(64), "k": normal(64), "v": normal(64), "w": unit(64), "beta": beta, "g": gate()}
    else:
        inputs = {"q": normal(size), "k": unit(size), "v": unit(size), "beta": beta}
        inputs |= {"gv": gate(size)} if op == "gated_oja_rule" else {"g": gate()}
    return {name: x.requires_grad_() for name, x in inputs.items()}


def token_loop(q: Any, k: Any, v: Any, beta: Any, g: Any = None, gv: Any = None) -> Any:
    """The reference that a user would write: the definition in float64, differentiated by autograd."""
    import torch

    state = q.new_zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3])
    outputs = []
    for q_t, k_t, v_t, beta_t, g_t in zip(
        *(x.unbind(1) for x in (q, k, v, beta, g if gv is None else gv)), strict=True
    ):
        key, value, step = k_t[..., :, None], v_t[..., None, :], beta_t[..., None, None]
        if gv is None:
            state = state * g_t.exp()[..., None, None]
            state = state + key * (step * (value - key.mT @ state))
        else:
            state = state * g_t.exp()[..., None, :]
            state = state + (step * (key - state @ value.mT)) * value
        outputs.append(q_t[..., None, :] @ state)
    return torch.cat(outputs, 2).transpose(1, 2) * q.shape[3] ** -0.5


def peak_mib() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def measure_here(who: str, op: str, tokens: int, repeats: int) -> dict[str, float]:
    """Seconds for forward plus backward, and the MiB that they add to the process's peak."""
    import torch
    from fla_verify import _core, _library

    def step(inputs: dict[str, Any]) -> float:
        cotangent = torch.ones_like(inputs["v"])
        start = time.perf_counter()
        if who == "loop":
            torch.autograd.grad(token_loop(**inputs), list(inputs.values()), cotangent)
        else:
            # One call computes outputs and gradients, as in a verdict. Autograd would run the forward twice.
            call = _library.Call(_core.find_operator(op), inputs, {})
            oracle = _library.open_library("oracle")
            _library.backward(oracle, call, "", {}, call.scratch(0), {"do": cotangent})
        return time.perf_counter() - start

    step(make_inputs(op, 2))
    inputs = make_inputs(op, tokens)
    ctypes.CDLL(None).malloc_trim(0)  # memory that imports left free would hide a small case's
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = peak_mib()
    first, mib = step(inputs), peak_mib() - before
    return {"seconds": statistics.median([first, *(step(inputs) for _ in range(repeats - 1))]), "mib": mib}


def with_threads(threads: int) -> dict[str, str]:
    return {**os.environ, "OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


def measure(
    who: str, op: str, tokens: int = SHAPE["T"], threads: int = 1, repeats: int = 15
) -> tuple[float, float]:
    command = [sys.executable, __file__, "--measure", who, op, str(tokens), str(repeats)]
    found = json.loads(subprocess.check_output(command, env=with_threads(threads)))
    return found["seconds"], found["mib"]


def resident_mib(pid: int) -> float:
    """Of a process and its children."""
    pages = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            fields = stat.read_text().rpartition(")")[2].split()  # proc(5)'s, from the third on
            if pid in (int(stat.parent.name), int(fields[1])):
                pages += int(fields[21])
    return pages * resource.getpagesize() / 2**20


@dataclass
class Finished:
    report: dict[str, Any]
    peak_mib: float  # of all its processes together, sampled every 20 ms
    cpu_seconds: float  # likewise of all


def run_program(words: list[str], threads: int) -> Finished:
    """Runs a command of fla-verify that must pass."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "fla_verify", *words, "--json", str(report)]
        before, peak = os.times(), 0.0
        process = subprocess.Popen(command, env=with_threads(threads), stdout=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, resident_mib(process.pid))
            time.sleep(0.02)
        if process.returncode != 0:
            sys.exit(f"{' '.join(command)} did not pass")
        after = os.times()
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        return Finished(json.loads(report.read_text()), peak, cpu)


def against_loop() -> Iterator[str]:
    for op in RECURRENCES:
        (ours, our_mib), (loop, loop_mib) = measure("oracle", op), measure("loop", op, repeats=3)
        yield f"{op}: {loop / ours:.1f}x; {ours:.3f} s, {our_mib:.0f} MiB to {loop:.2f} s, {loop_mib:.0f} MiB"


def threads() -> Iterator[str]:
    for op in RECURRENCES:
        one = measure("oracle", op)[0]
        for count in sorted({2, min(CORES, 4), min(CORES, 16)} - {1}):
            many = measure("oracle", op, threads=count)[0]
            yield f"{op}: {count} threads are {one / many:.2f}x as fast as one"


def ten_times() -> Iterator[str]:
    for op in (*RECURRENCES, "based", "path_attn"):
        (short, small), (long, large) = (
            measure("oracle", op),
            measure("oracle", op, 10 * SHAPE["T"], repeats=3),
        )
        yield f"{op}: {long / short:.1f}x the time ({long:.2f} s); {small:.0f} MiB become {large:.0f} MiB"


def verdict() -> Iterator[str]:
    line = "gated_oja_rule T=4096 H=16 HV=32 K=128 V=128"
    # Memory grows with the threads, so it is measured for 16 even where they must share fewer cores.
    for count in sorted({min(CORES, 16), 16}):
        run = run_program(["check", "--impl", "cpu", "--laws", "none", "--case", line], count)
        yield (
            f"{line}: {run.report['seconds']:.1f} s with {count} threads on {CORES} cores, `cpu` included; "
            f"peak {run.peak_mib:.0f} MiB in all processes"
        )


def fuzzing() -> Iterator[str]:
    for op in RECURRENCES:
        run = run_program(
            ["fuzz", op, "--impl", "cpu", "--cases", str(FUZZ_CASES), "--seed", "1", "-j1", "--no-memory"], 1
        )
        rate = len(run.report["cases"]) / run.cpu_seconds
        yield f"{op}: {rate:.1f} cases a second of CPU time, `cpu` included"


ROWS: dict[str, Callable[[], Iterator[str]]] = {
    "loop": against_loop,
    "threads": threads,
    "tokens": ten_times,
    "verdict": verdict,
    "fuzz": fuzzing,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        who, op, tokens, repeats = arguments.measure
        print(json.dumps(measure_here(who, op, int(tokens), int(repeats))))
        return
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()!r}; the rows are {', '.join(ROWS)}")
    for name in arguments.rows or ROWS:
        for line in ROWS[name]():
            print(f"{name:8} {line}", flush=True)


if __name__ == "__main__":
    main()
