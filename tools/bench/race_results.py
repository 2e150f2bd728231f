"""The tables of the race, from the files that race.py saves. Both times of a ratio are from one run."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from chart import chart, markdown_table, paragraph, times
from sweep_findings import Record

HEADLINE = {
    "gdn-layer": "Gated delta rule",
    "gdn-layer-backward": "Gated delta rule, with the backward",
    "kda-layer": "KDA",
    "kda-layer-backward": "KDA, with the backward",
    **{f"gdn-in-place-{batch}": f"Gated delta decode, batch {batch}" for batch in (1, 16, 256)},
    **{f"gdn-drafts-{batch}": f"Gated delta rule on 4 drafts, batch {batch}" for batch in (16, 128)},
}
NOTES = {
    "†": "The peer cannot fuse this row's activations. It got their results, which were not timed.",
    "§": "The peer's results did not pass verification.",
}


@dataclass
class Pair:
    ours: Record
    peer: Record

    @property
    def speed_up(self) -> float:
        return float(self.peer["ms"] / self.ours["ms"])

    @property
    def marks(self) -> str:
        return " †" * bool(self.peer["activated"]) + " §" * bool(self.peer.get("failure"))

    def cells(self) -> list[str]:
        timed = [microseconds(self.peer), times(self.speed_up)] if "ms" in self.peer else ["failed", ""]
        ours = [f"`{self.ours['row']}`", self.ours["shape"], microseconds(self.ours)]
        return [*ours, self.peer["title"] + self.marks, *timed]


def microseconds(record: Record, key: str = "ms") -> str:
    return f"{1e3 * record[key]:,.{int(record[key] < 0.1)}f}"


def is_race(path: Path) -> bool:
    return '"side": ' in path.read_text()


def read_pairs(paths: Iterable[Path]) -> list[Pair]:
    """For each row and peer, its last run."""
    try:
        records = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
        ours = {(r["run"], r["row"]): r for r in records if r["side"] == "ours"}
        peers = {
            (r["place"], r["side"]): r
            for r in records
            if r["side"] != "ours" and (r["run"], r["row"]) in ours
        }
    except (ValueError, KeyError, TypeError) as error:
        raise SystemExit(
            f"error: a line of the race's results is no record ({error!r}); remove it."
        ) from None
    pairs = [Pair(ours[peer["run"], peer["row"]], peer) for _, peer in sorted(peers.items())]
    for record in (pair.ours for pair in pairs):
        if reason := record.get("error") or record["failure"]:
            raise SystemExit(f"error: {record['row']} has no verified time of ours: {reason}")
    return pairs


def contests(pairs: list[Pair]) -> dict[str, dict[str, Pair]]:
    """For each row, the pair with its fastest peer and that with FLA."""
    rows: dict[str, dict[str, Pair]] = {pair.ours["row"]: {} for pair in pairs if "ms" in pair.peer}
    for pair in sorted((pair for pair in pairs if "ms" in pair.peer), key=lambda pair: pair.speed_up):
        rows[pair.ours["row"]].setdefault("fastest peer", pair)
        rows[pair.ours["row"]] |= {"FLA": pair} if pair.peer["side"] == "fla" else {}
    return rows


def machines(pairs: list[Pair]) -> str:
    return " or ".join(sorted({pair.ours["machine"] for pair in pairs}))


def race_chart(pairs: list[Pair]) -> str:
    ratios = {
        row: {who: pair.speed_up for who, pair in each.items()} for row, each in contests(pairs).items()
    }
    return chart(ratios, ("fastest peer", "FLA"), f"Speed-up on {machines(pairs)}")


def with_notes(table: str) -> str:
    return "\n\n".join([table, *(f"{mark} {note}" for mark, note in NOTES.items() if mark in table)])


def race_section(pairs: list[Pair], picture: str) -> str:
    columns = ["Row", "Shape", "Our µs", "Peer", "Its µs", "Speed-up"]
    parts = [f"On {machines(pairs)}.", f"![The table's speed-ups as bars]({picture})"]
    parts.append(with_notes(markdown_table(columns, (pair.cells() for pair in pairs))))
    ours = {(pair.ours["run"], pair.ours["row"]): pair.ours for pair in pairs}
    costs = {
        row: f"`{row}` takes {record['ms'] / bare['ms']:.2f} of the time of `{bare['row']}`."
        for (run, row), record in ours.items()
        for word in ("-layer", "-invariant")
        if word in row and (bare := ours.get((run, row.replace(word, ""))))
    }
    eager = [
        [
            f"`{p.ours['row']}`",
            microseconds(p.ours, "eager_ms"),
            p.peer["title"],
            microseconds(p.peer, "eager_ms"),
        ]
        for p in pairs
        if "eager_ms" in p.peer
    ]
    parts += [paragraph(" ".join(costs.values()))] if costs else []
    parts += [markdown_table(["Called eagerly", "Our µs", "Peer", "Its µs"], eager)] if eager else []
    return "\n\n".join(parts)


def race_headline(pairs: list[Pair]) -> str:
    def line(row: str, each: dict[str, Pair]) -> list[str]:
        fastest = each["fastest peer"]
        over = [
            f"{times(p.speed_up)} ({p.peer['title']}){p.marks}" if p else ""
            for p in (fastest, each.get("FLA"))
        ]
        return [HEADLINE[row], microseconds(fastest.ours), *over]

    columns = [f"A layer's call on {machines(pairs)}", "µs", "Over the fastest peer", "Over FLA"]
    return with_notes(
        markdown_table(columns, (line(*row) for row in contests(pairs).items() if row[0] in HEADLINE))
    )
