"""The audit's verdicts, and their table."""

import collections
import json
from pathlib import Path
from typing import Any

Verdict = dict[str, Any]  # a case of the JSON report, with its `kernel` and its `line` in the round


def read_verdicts(out: Path, operator: str) -> list[Verdict]:
    path = out / f"{operator}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _results(verdicts: list[Verdict], *statuses: str) -> list[str]:
    tensors = [tensor for verdict in verdicts for tensor in verdict.get("tensors", [])]
    return list(dict.fromkeys(tensor["name"] for tensor in tensors if tensor["status"] in statuses))


def _label(kernel: str, verdicts: list[Verdict]) -> str:
    judged = _results([verdict for verdict in verdicts if verdict["kernel"] == kernel], "pass", "fail")
    return f"`{kernel.rpartition('.')[2]}`" + ("" if any(name.startswith("d") for name in judged) else " †")


def _row(verdicts: list[Verdict]) -> str:
    counts = collections.Counter(verdict["status"] for verdict in verdicts)
    packed = any("lengths=" in v["line"] and v["status"] != "skipped" for v in verdicts)
    cells = [
        ", ".join(_label(kernel, verdicts) for kernel in dict.fromkeys(v["kernel"] for v in verdicts)),
        "yes" if packed else "",
        *(str(n or "") for n in (counts["pass"], counts["inconclusive"], counts["fail"] + counts["crash"])),
        ", ".join(f"`{name}`" for name in _results(verdicts, "fail")),
    ]
    return f"| {' | '.join(cells)} |\n"


def table(by_operator: list[list[Verdict]]) -> str:
    """A dagger marks a kernel whose gradients were not judged."""
    heading = "| An operator's kernels | Packed | Pass | Inconclusive | Fail | Wrong |\n" + "|---" * 6 + "|\n"
    return heading + "".join(_row(verdicts) for verdicts in by_operator if verdicts)
