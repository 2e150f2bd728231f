"""Writes each reader's first corpus: seeds.py PROGRAM FOLDER."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

LINES = [
    "gated_delta_rule lengths=1,0,2 H=1 HV=2 K=2 V=3 dtype=fp16 seed=7",
    "based T=2 HQ=1 H=1 K=2 V=2 use_norm=false scale=0.5",
    "kda T=1 H=1 HV=1 K=2 V=2 with=A_log,dt_bias without=beta gate=steep layout=padded",
]


def main(program: str, folder: Path) -> None:
    binary, description, case_line, report = (
        folder / n for n in ("binary", "description", "case-line", "report")
    )
    for corpus in (binary, description, case_line, report):
        corpus.mkdir(exist_ok=True)

    def run(*arguments: str | Path) -> None:
        subprocess.run([program, *arguments], stdout=subprocess.DEVNULL, check=False)

    for index, line in enumerate(LINES):
        (case_line / f"{index}.txt").write_text(line)
    run("export", "--out", binary, *(f"--case={line}" for line in LINES))
    run("export", "--out", binary / "spelled", "--convention", "state=vk,head_first=true", "--case", LINES[0])
    rows = np.asfortranarray(np.full((1, 2, 1, 2), 0.5, ">f4"))
    arrays: dict[str, Any] = {
        "query": rows,
        "k": rows,
        "v": rows,
        "cu_seqlens": np.array([0, 2], "u1"),
        "scale": 1,
    }
    np.save(binary / "rows.npy", rows)
    np.savez(binary / "stored.npz", op="gdn", **arrays)
    np.savez_compressed(binary / "deflated.npz", **arrays)

    entry = {"file": "x.bin", "dtype": "bf16", "shape": [1, 2, 1, 2], "offset": 8, "order": "F"}
    text = json.dumps(
        {"op": "gdn", "cu_seqlens": [0, 2], "head_first": False, "tensors": dict.fromkeys("qkv", entry)}
    )
    (description / "plain.json").write_text(f"// a comment\n{text}")
    (description / "lines.jsonl").write_text(f"# a comment\n{text}\n\n[1, NaN,]\n")

    run("check", "--precision=fp32", "--no-shrink", "--case", LINES[1], "--json", report / "check.json")
    run("diagnose", binary / "gated_delta_rule-000.safetensors", "--json", report / "diagnose.json")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
