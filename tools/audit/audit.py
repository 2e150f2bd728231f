"""Checks flash-linear-attention's kernels against its own naive functions.

    python tools/audit/audit.py OUT [OPERATOR...] [--jobs 10] [--rounds dense packed fp16]

Each verdict is added to a file under OUT as it comes, and a later run makes only those that are missing.
docs/flash-linear-attention.md has the results.
"""

import argparse
import functools
import json
import multiprocessing
import os
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fla_verify
from audit_operators import OPERATORS
from audit_table import Verdict, read_verdicts, table

# The cases of a round share their compiled code. An operator gets those of the keys that it has.
ROUNDS = {
    "dense": [
        "B=2 T=130 H=2",
        "B=2 T=200 H=2 gate=weak",
        "B=2 T=65 H=2 gate=fast",
        "B=2 T=70 H=2 gate=steep",
        "B=2 T=75 H=2 gate=weak keys=runs beta=near_one",
        "B=2 T=70 H=2 layout=head_first",
        "B=2 T=70 H=2 layout=broadcast cotangent=ones",
    ],
    "packed": [
        "lengths=70,1,59,130 H=2 HV=4 HQ=4 gate=weak",
        "lengths=0,40,0,90,0 H=2 HV=4 HQ=4",
    ],
    "fp16": [
        "T=600 H=1 dtype=fp16 gate=weak without=initial_state",
        "T=70 H=1 dtype=fp16 without=initial_state",
    ],
}

_SETTINGS: dict[str, Any] = {"precision": "tf32", "autotune": "first", "laws": [], "no_shrink": True}

# With these errors a kernel declines the backward, and its forward is judged alone.
_NO_BACKWARD = ("produces incorrect results", "autograd cannot differentiate")
_DECLINED = "GQA is only supported for single-token"
_KEY_OF_ROLE = {"log_decay": "gate", "key": "keys", "unit": "keys", "step": "beta"}


def fitted(line: str, op: fla_verify.Definition) -> str:
    inputs = json.loads(op.spec)["inputs"]
    keys = {"lengths", "dtype", "layout", "cotangent"}
    keys |= {axis for i in inputs for axis in i["axes"]} | {_KEY_OF_ROLE.get(i["role"], "") for i in inputs}
    line = line if "H" in keys else line.replace("head_first", "padded")
    dropped = {f"without={i['name']}" for i in inputs if i["optional"]}
    return " ".join(word for word in line.split() if word.partition("=")[0] in keys or word in dropped)


@functools.cache
def _definition(name: str) -> fla_verify.Definition:
    return OPERATORS[name].define(name)


def _judge(name: str, kernel: str, line: str) -> Verdict:
    audited, op = OPERATORS[name], _definition(name)
    settings = audited.declared | _SETTINGS
    for grads in (True, False):
        report = fla_verify.check(op, audited.kernel(kernel), cases=fitted(line, op), grads=grads, **settings)
        case = report.cases[0]
        message = " ".join(part.get("message", "") for part in (case, *case.get("findings", []))).strip()
        if not any(text in message for text in _NO_BACKWARD):
            break
    tensors = [{key: x for key, x in tensor.items() if key != "map"} for tensor in case.get("tensors", [])]
    status = "skipped" if _DECLINED in message else case["status"]
    return case | {"status": status, "tensors": tensors, "message": message}


def _missing(out: Path, name: str, lines: list[str]) -> list[tuple[str, str]]:
    done = {(verdict["kernel"], verdict["line"]) for verdict in read_verdicts(out, name)}
    wanted = [(kernel, line) for kernel in OPERATORS[name].kernels.split() for line in lines]
    return [pair for pair in wanted if pair not in done]


def _work(out: Path, jobs: Iterator[tuple[str, list[str]]]) -> None:
    """Takes jobs until none is left. A crash may leave its process without a GPU, so it gets a new one."""
    start = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    process = start()
    for name, lines in jobs:
        for kernel, line in _missing(out, name, lines):
            try:
                verdict = process.submit(_judge, name, kernel, line).result()
            except Exception:
                verdict = {"status": "crash", "message": traceback.format_exc()}
            with (out / f"{name}.jsonl").open("a") as file:
                file.write(json.dumps(verdict | {"kernel": kernel, "line": line}) + "\n")
            print(f"{verdict['status']:12} {kernel}  {verdict.get('case', line)}", flush=True)
            if verdict["status"] == "crash":
                process.shutdown()
                process = start()
    process.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the verdicts and table.md")
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help="by default all")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 10), help="operators at once")
    parser.add_argument("--rounds", nargs="*", choices=list(ROUNDS), default=list(ROUNDS))
    arguments = parser.parse_args()
    if unknown := set(arguments.operators) - set(OPERATORS):
        parser.error(f"there is no operator {min(unknown)}; choose from {', '.join(OPERATORS)}")

    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    jobs = [(name, ROUNDS[which]) for which in arguments.rounds for name in arguments.operators or OPERATORS]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(functools.partial(_work, arguments.out), [iter(jobs)] * arguments.jobs))
    text = table([read_verdicts(arguments.out, name) for name in OPERATORS])
    (arguments.out / "table.md").write_text(text)
    print(text, end="")


if __name__ == "__main__":
    main()
