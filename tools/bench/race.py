"""Times our kernels beside each installed peer, on the calls that models make.

It exits with 1 unless every call of ours ran and passed verification. docs/benchmarking.md has the method.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import peer_compile
import torch
from race_rows import ROWS, SIDES, Row, Tensors, options_of, tensors_of
from sweep import names
from sweep_calls import Call
from sweep_timing import Record, attempt, eager_ms, machine, non_finite, time_call

CORES = len(os.sched_getaffinity(0))


def takes_raw(side: str, row: Row) -> bool:
    return bool(row.gate) and SIDES[side].fuses(row)


def prepare(side: str, row: Row) -> tuple[Tensors, Call]:
    """The inputs and the cotangent, and the call as it is timed."""
    given = tensors_of(row, takes_raw(side, row))
    own = dict(given)
    kernel = SIDES[side].bind(row, own)
    if not row.backward:
        results = "o", "token_states" if row.drafts else "final_state"
        return given, lambda: dict(zip(results, kernel(), strict=True))
    own |= {name: x.detach().requires_grad_() for name, x in own.items()}
    given["do"] = torch.randn_like(given["v"], memory_format=torch.contiguous_format)

    def step() -> Tensors:
        o = kernel()[0]
        gradients = torch.autograd.grad(o, list(own.values()), given["do"].view(o.shape))
        return {"o": o.detach()} | {f"d{name}": x for name, x in zip(own, gradients, strict=True)}

    return given, step


def sample(row: Row, tensors: Tensors) -> Tensors:
    """The last sequence's last head, or with gradients its whole group. Sums over the batch are left out."""
    begin, wide = row.offsets()[-2], row.wide_heads // row.heads if row.backward else 1
    parts = {}
    for name, x in tensors.items():
        if name in ("A_log", "dt_bias"):
            parts[name] = x[-wide:]
        elif name.endswith("state"):
            parts[name] = x[-1:, -wide:].mT
        elif name == "token_states":
            parts[name] = x[-1:, :, -wide:].mT
        elif name not in ("dA_log", "ddt_bias"):
            tokens = x.flatten(0, 1) if x.shape[:2] == (row.batch, row.tokens) else x  # else it is packed
            parts[name] = tokens[None, begin:, -1 if name in ("q", "k", "dq", "dk") else -wide :]
    return {name: x.to("cpu", copy=True).contiguous() for name, x in parts.items()}


def measure(side: str, row: Row, dump: Path) -> Record:
    given, call = prepare(side, row)
    inputs, results = sample(row, given), call()
    if broken := non_finite(results):
        return {"error": f"{', '.join(broken)} not finite"}
    options = options_of(row, takes_raw(side, row)) | ({"output_token_states": True} if row.drafts else {})
    torch.save(inputs | sample(row, results) | options, dump)
    del results
    return time_call(call) | ({"eager_ms": eager_ms(call)} if row.batch * row.tokens == 1 else {})


def serve(side: str, rows: dict[str, Row], folder: Path, parent: Connection) -> None:
    """Compiles, waits for its turn at the GPU, and sends a record for each row."""
    torch.set_num_threads(1)
    if side == "fla":
        os.environ.setdefault("FLA_DISABLE_BACKEND_DISPATCH", "1")  # else it may call another peer
        peer_compile.prepare_peer()
    triton = side == "fla" and "triton" in sys.modules  # it autotunes later, when the GPU is quiet
    with peer_compile.listing_kernels() if triton else contextlib.nullcontext():
        for row in rows.values() if side != "ours" else ():
            attempt(lambda row: prepare(side, row)[1](), row)  # the timed call meets any error again
    peer_compile.compile_listed(CORES)
    torch.cuda.empty_cache()
    parent.send(machine())
    parent.recv()
    for name, row in rows.items():
        parent.send(attempt(measure, side, row, folder / f"{side}-{name}.pt"))


def verdict(op: str, dump: Path) -> str:
    """Empty for a pass; else the line that says why it is none."""
    command = [sys.executable, "-m", "fla_verify", "compare", "--op", op, str(dump)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "4"})
    reason = re.search(r"^(FAIL|NOT VERIFIED|error).*", done.stdout + done.stderr, re.MULTILINE)
    return "" if done.returncode == 0 else reason[0][:200] if reason else f"exit status {done.returncode}"


def title(side: str) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return f"{SIDES[side].title} {importlib.metadata.version(SIDES[side].distribution)}"
    return SIDES[side].title


def plan(given: argparse.Namespace) -> list[tuple[str, dict[str, Row]]]:
    """A process for each side, ours first, and for each kind of row that a peer compiles anew for."""
    jobs: dict[tuple[object, ...], dict[str, Row]] = defaultdict(dict)
    installed = [side for side in given.peers if importlib.util.find_spec(SIDES[side].module)]
    if missing := [side for side in given.peers if side not in installed]:
        print(f"not installed, and so left out: {', '.join(missing)}")
    for name, row in ROWS.items():
        for side in ["ours", *(peer for peer in installed if peer in row.peers.split())]:
            kind = (
                ()
                if side in ("ours", "fla")
                else (row.backward, row.in_place, row.drafts, len(row.offsets()) == 2)
            )
            if re.search(given.rows, name):
                jobs[(side, *kind)][name] = row.shrunk() if given.small else row
    if not jobs:
        raise SystemExit(f"error: no row matches '{given.rows}'. The rows are {', '.join(ROWS)}.")
    return [(str(key[0]), rows) for key, rows in jobs.items()]


def race(given: argparse.Namespace, folder: Path, cleanup: contextlib.ExitStack) -> list[Record]:
    context, start, workers = multiprocessing.get_context("spawn"), time.time(), []
    for side, rows in plan(given):
        here, there = context.Pipe()
        process = context.Process(target=serve, args=(side, rows, folder, there))
        process.start()
        cleanup.callback(process.kill)
        there.close()
        workers.append((side, rows, here, process))
    for _, _, here, process in workers:
        if not here.poll(max(0, start + given.patience - time.time())):
            process.kill()
    print(f"compiled in {time.time() - start:.0f} s", flush=True)
    ours: dict[str, float] = {}

    def save(record: Record) -> Record:
        if "error" not in record:
            dump = folder / f"{record['side']}-{record['row']}.pt"
            record["failure"] = "not judged" if given.unverified else verdict(ROWS[record["row"]].op, dump)
        with given.file.open("a") as file:
            file.write(json.dumps(record) + "\n")
        cells = [
            f"{record['row']:22} {record['side']:10}",
            record.get("error") or f"{1e3 * record['ms']:8.1f} us",
        ]
        cells += [f"speed-up {record['ms'] / ours[record['row']]:.2f}"] if record.get("raced") else []
        cells += [f"eager {1e3 * record['eager_ms']:.1f} us"] if "eager_ms" in record else []
        print("  ".join([*cells, record.get("failure", "")]).rstrip() + "\n", end="", flush=True)
        return record

    saved, judges = [], cleanup.enter_context(ThreadPoolExecutor(max(1, CORES // 4)))
    for side, rows, here, process in workers:
        gpu = None
        for name, row in rows.items():
            try:
                if gpu is None:
                    gpu = here.recv()
                    here.send("go")
                if not here.poll(given.patience):
                    process.kill()
                record = here.recv()
            except (EOFError, OSError):
                record = {"error": f"its process died, or took over {given.patience:g} s"}
            if side == "ours" and "ms" in record:
                ours[name] = record["ms"]
            record |= {"run": start, "machine": gpu, "row": name, "shape": row.shape, "side": side}
            record |= {"title": title(side), "raced": side != "ours" and name in ours and "ms" in record}
            record |= {
                "place": list(ROWS).index(name),
                "activated": bool(row.gate) and not takes_raw(side, row),
            }
            saved.append(judges.submit(save, record))
        process.kill()
        process.join()
    return [future.result() for future in saved]


def main() -> int:
    peers = [side for side in SIDES if side != "ours"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help="each result is added to this .jsonl file")
    parser.add_argument("--rows", default="", metavar="REGEX", help=f"some of {', '.join(ROWS)}")
    parser.add_argument("--peers", type=names(peers), default=peers, help=f"some of {', '.join(peers)}")
    parser.add_argument("--alone", dest="peers", action="store_const", const=[], help="time no peer")
    parser.add_argument("--unverified", action="store_true", help="judge nothing; that cannot be published")
    parser.add_argument("--patience", type=float, default=400, help="seconds to compile, or to time one row")
    parser.add_argument("--small", action="store_true", help="shrink every row, for a trial on the CPU")
    given = parser.parse_args()
    try:
        given.file.touch()
    except OSError as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        ours = [record for record in race(given, Path(folder), cleanup) if record["side"] == "ours"]
    return int(any("error" in record or (record["failure"] and not given.unverified) for record in ours))


if __name__ == "__main__":
    sys.exit(main())
