"""The standard rows' figures, joined from JSON reports of `fla-verify bench`."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweep_points import BOTH

# In the order of the table.
TITLES = {
    "based": "Based",
    "gated_oja_rule": "Gated Oja",
    "path_attn": "PaTH",
    "path_fwd_stage": "PaTH's stage",
    "scaled_dot_kkt": "kkt",
    "solve_tril": "solve_tril",
    "gated_delta_rule": "Gated delta rule",
    "kda": "KDA",
    "gla": "GLA",
    "simple_gla": "Simple GLA",
    "delta_rule": "Delta rule",
}

# Of an H100 or H200: 132 multiprocessors of 128 lanes at 1.98 GHz, and a large bf16 product as measured.
FP32_INSTRUCTIONS_PER_MS = 132 * 128 * 1.98e6
TENSOR_FLOP_PER_MS = 790e9


@dataclass(frozen=True)
class Machine:
    gpu: str
    driver: str
    opponent: str  # its versions
    copy_bandwidth: str = field(compare=False)


@dataclass
class Pass:
    """Both times are from one run."""

    ms: float
    mib: int
    of_copy: float
    peer_ms: float | None
    peer_mib: int | None
    peer_verified: bool

    @property
    def speed_up(self) -> float | None:
        return None if self.peer_ms is None else self.peer_ms / self.ms


@dataclass
class Row:
    name: str
    case: str
    kernel: str
    machine: Machine
    passes: dict[str, Pass] = field(default_factory=dict)
    hard: dict[str, float | None] = field(default_factory=dict)  # the worst ratio; None if one is unverified

    @property
    def op(self) -> str:
        return self.case.split()[0]

    @property
    def keys(self) -> dict[str, str]:
        return {"B": "1"} | dict(word.split("=") for word in self.case.split()[1:])

    @property
    def shape(self) -> str:
        keys = self.keys
        if "K" in keys and keys["K"] == keys.get("V"):
            keys["D"] = keys.pop("K")
            del keys["V"]
        sizes = [
            f"{key}{keys[key]}" for key in ("B", "T", "HQ", "H", "HV", "D", "K", "V", "C") if key in keys
        ]
        return " ".join(sizes) + (f", {keys['dtype']}" if "dtype" in keys else "")

    def share_of_floor(self, pass_: str) -> tuple[float, str]:
        """With the mark of its footnote, unless the floor is a copy."""
        size = {key: int(text) for key, text in self.keys.items() if key.isupper()}
        rows = size["B"] * size["T"] * size.get("HQ", size.get("HV", size["H"]))
        timed = self.passes[pass_]
        if self.op in ("path_attn", "path_fwd_stage"):
            products = 4 if self.op == "path_fwd_stage" else 7 if pass_ == BOTH else 2
            return products * rows * size["T"] * size["K"] / TENSOR_FLOP_PER_MS / timed.ms, "‡"
        if self.kernel == "recurrent" and size["T"] > 1:
            return rows * 4 * size["K"] * size["V"] / FP32_INSTRUCTIONS_PER_MS / timed.ms, "†"
        return timed.of_copy, ""


def _table(report: Any, title: str) -> Iterator[dict[str, str]]:
    for table in report["tables"]:
        if table["title"] == title:
            yield from (dict(zip(table["columns"], cells, strict=True)) for cells in table["rows"])


def _number(cell: str) -> float | None:
    found = re.match(r"[0-9][0-9.e+-]*", cell)
    return float(found[0]) if found else None


def _machine(report: Any) -> Machine:
    environment, against = report["environment"], report["settings"].get("against", "")
    if (report["command"], report["implementation"]) != ("bench", "cuda") or against[:4] not in ("", "fla "):
        raise ValueError("it is not from `bench --impl cuda`, alone or with `--against fla`")
    driver = environment["versions"].rpartition(", ")[2]
    opponent = against.partition("(")[2].removesuffix(")").removesuffix(f", {driver}")
    return Machine(environment["device"], driver, opponent, environment["copy bandwidth"])


def _rows_of(report: Any) -> Iterable[Row]:
    machine, rows = _machine(report), dict[str, Row]()
    cases = {cells["row"]: cells["case"] for cells in _table(report, "Cases")}
    for cells in _table(report, "Times"):
        name, ms, peer_ms = cells["row"], _number(cells["ms"]), cells.get("its ms", "")
        if name.startswith("case "):
            continue
        if ms is None:
            raise ValueError(f"{name}, {cells['pass']}, has no verified time: it is '{cells['ms']}'")
        rows.setdefault(name, Row(name, cases[name], cells["kernel"], machine)).passes[cells["pass"]] = Pass(
            ms,
            int(cells["MiB"]),
            float(cells["of copy"].removesuffix("%")) / 100,
            _number(peer_ms),
            int(cells["its MiB"]) if _number(peer_ms) else None,
            "(" not in peer_ms,
        )
    for cells in _table(report, "Hard inputs"):
        if row := rows.get(cells["row"]):
            ratio, worst = _number(cells["over the row"]), row.hard.get(cells["pass"], 0)
            row.hard[cells["pass"]] = None if ratio is None or worst is None else max(ratio, worst)
    return rows.values()


def read_rows(paths: Iterable[Path]) -> list[Row]:
    """A row's times are from the last report that raced it; its hard ratios, from the last with any."""
    found: dict[str, list[Row]] = {}
    for path in paths:
        try:
            for row in _rows_of(json.loads(path.read_text())):
                found.setdefault(row.name, []).append(row)
        except (KeyError, TypeError) as error:
            raise SystemExit(f"error: {path} is no report of `bench` on a GPU: it lacks {error}.") from None
        except ValueError as error:
            raise SystemExit(f"error: {path} cannot be published: {error}.") from None
    rows = []
    for runs in found.values():
        row = max(reversed(runs), key=lambda run: (bool(run.machine.opponent), len(run.passes)))
        row.hard = {pass_: ratio for run in runs for pass_, ratio in run.hard.items()}
        rows.append(row)
    order = {op: place for place, op in enumerate(TITLES)}
    return sorted(rows, key=lambda row: (order.get(row.op, len(order)), row.name))
