"""What a sweep's records show: faults, cliffs, and the points where the peer is faster."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweep_points import ORDERED_AXES

Record = dict[str, Any]

CLIFF = 1.5  # in time per unit of work, over a smaller neighbour
INVERSION = 1.2  # in time, over a larger neighbour
AGREEMENT = 0.05  # two correct 16-bit kernels differ by about 0.01


def key_of(record: Record) -> tuple[str, str, str]:
    return record["machine"], record["point"], record["pass"]


def read_records(paths: Iterable[Path]) -> list[Record]:
    """A later record of a point replaces an earlier one, but never a raced one with an unraced one."""
    records: dict[tuple[str, str, str], Record] = {}
    for path in paths:
        for number, line in enumerate(path.read_text().splitlines(), 1):
            try:
                record = json.loads(line)
                if "peer" in record or "peer" not in records.get(key_of(record), {}):
                    records[key_of(record)] = record
            except (ValueError, KeyError, TypeError):
                raise SystemExit(
                    f"error: {path}:{number} is no record of a sweep; remove that line."
                ) from None
    return list(records.values())


def _good(side: Record | None) -> bool:
    return side is not None and "ms" in side and not side["non_finite"]


def _title(record: Record) -> str:
    return f"{record['point']}, {record['pass']}"


def _trouble(side: Record) -> str:
    return str(side.get("error") or f"{', '.join(side['non_finite'])} not finite")


def _faults(record: Record) -> Iterator[str]:
    if not _good(record["ours"]):
        yield f"{_title(record)}: {_trouble(record['ours'])}"
        return
    for name, size in record.get("peer", {}).get("difference", {}).items():
        if not size <= AGREEMENT:
            yield f"{_title(record)}: {name} differs from the peer's by {size:.2g} of its size"


def _neighbours(records: list[Record]) -> Iterator[tuple[Record, Record]]:
    """Pairs of a point and the one that it is held to."""
    lines = defaultdict(list)
    for record in records:
        for axis in set(record["axes"]) - {"row"}:
            form = record["op"], record.get("layer", False)
            lines[record["machine"], form, record["pass"], axis].append(record)
    for (*_, axis), line in sorted(lines.items()):
        if axis in ORDERED_AXES:
            for smaller, larger in itertools.pairwise(sorted(line, key=lambda record: record["work"])):
                yield from ((larger, smaller), (smaller, larger))
        else:
            rows = [record for record in line if "row" in record["axes"]]
            yield from ((record, row) for row in rows for record in line if record is not row)


def _cliffs(records: list[Record]) -> Iterator[str]:
    """Small calls are bound by latency, so less work may take as long as more, but not longer."""
    for record, other in _neighbours([record for record in records if _good(record["ours"])]):
        time, work = record["ours"]["ms"] / other["ours"]["ms"], record["work"] / other["work"]
        ordered = bool(set(record["axes"]) & set(ORDERED_AXES))
        if time > (INVERSION if ordered and work < 1 else CLIFF * max(work, 1)):
            against = other["point"].removeprefix(other["op"] + " ")
            yield f"{_title(record)}: {time:.2f} times the time of {against}, for {work:.2f} times the work"


def _eager_ms(side: Record) -> float:
    return float(max(side["ms"], side["host_ms"]))


@dataclass
class Findings:
    timed: list[Record]
    raced: list[Record]
    faults: list[str]  # ours failed, or the two disagree
    cliffs: list[str]
    slower: list[Record]  # in GPU time
    slower_to_launch: list[Record]  # only once the host's time counts
    peer_faults: list[str]

    @staticmethod
    def of(records: list[Record]) -> "Findings":
        timed = [record for record in records if _good(record["ours"])]
        raced = [record for record in timed if _good(record.get("peer"))]
        slower = [record for record in raced if speed_up(record) < 1]
        return Findings(
            timed,
            raced,
            [fault for record in records for fault in _faults(record)],
            list(dict.fromkeys(_cliffs(records))),
            sorted(slower, key=speed_up),
            [r for r in raced if speed_up(r) >= 1 and _eager_ms(r["peer"]) < _eager_ms(r["ours"])],
            [f"{_title(r)}: {_trouble(r['peer'])}" for r in records if "peer" in r and not _good(r["peer"])],
        )

    def text(self) -> str:
        sections = {
            "Faults": self.faults,
            "Cliffs": self.cliffs,
            "The peer is faster": list(map(describe, self.slower)),
            "The peer is faster where the host sets the pace": list(map(describe, self.slower_to_launch)),
            "The peer failed": self.peer_faults,
        }
        lines = [f"{len(self.timed)} calls timed, {len(self.raced)} of them beside the peer"]
        for title, entries in sections.items():
            lines += [f"{title}: {len(entries) or 'none'}", *(f"  {entry}" for entry in entries)]
        return "\n".join(lines)


def speed_up(record: Record) -> float:
    return float(record["peer"]["ms"] / record["ours"]["ms"])


def describe(record: Record) -> str:
    def side(name: str) -> str:
        given = record[name]
        return f"{given['ms']:.3g} ms (host {given['host_ms']:.2g})" if _good(given) else _trouble(given)

    line = f"{_title(record)}: {side('ours')}" + (f"; peer {side('peer')}" if "peer" in record else "")
    return line + (
        f"; speed-up {speed_up(record):.2f}" if _good(record["ours"]) and _good(record.get("peer")) else ""
    )
