"""Writes the GPU figures into docs/benchmarks.md, its charts and the README.

They come from saved results: JSON reports of `fla-verify bench`, and .jsonl files of race.py and sweep.py.
Later ones win. With --measure the benchmarks are run first.
"""

import argparse
import re
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from chart import chart, markdown_table, paragraph, times
from figures import TITLES, Pass, Row, read_rows
from race_results import is_race, race_chart, race_headline, race_section, read_pairs
from sweep_findings import Findings, Record, read_records, speed_up
from sweep_points import BOTH, FORWARD

HERE = Path(__file__).resolve().parent
CHART, RACE_CHART = "speed-ups.svg", "race.svg"
HEADLINE = ("based", "oja-chunk", "path", "gdn", "kda", "gla")
NONE = "\N{EN DASH}"


def milliseconds(ms: float | None) -> str:
    return NONE if ms is None else f"{ms:.{3 if ms < 0.9995 else 2 if ms < 9.995 else 1}f}"


def ratio(value: float | None) -> str:
    return NONE if value is None else times(value)


def cells_of(row: Row) -> list[str]:
    def each(show: Callable[[Pass], str]) -> str:
        return " / ".join(map(show, row.passes.values()))

    def hard(pass_: str) -> str:
        worst = row.hard.get(pass_)
        return NONE if pass_ not in row.hard else "not verified" if worst is None else f"{worst:.2f}"

    shares = [row.share_of_floor(pass_) for pass_ in row.passes]
    return [
        f"`{row.name}`",
        row.shape,
        each(lambda timed: milliseconds(timed.ms)),
        each(lambda timed: milliseconds(timed.peer_ms) + ("" if timed.peer_verified else " §")),
        each(lambda timed: ratio(timed.speed_up)),
        each(lambda timed: f"{timed.mib:,}"),
        each(lambda timed: NONE if timed.peer_mib is None else f"{timed.peer_mib:,}"),
        f"{' / '.join(f'{share:.0%}' for share, _ in shares)} {shares[0][1]}".strip(),
        " / ".join(map(hard, row.passes)),
    ]


def rows_section(rows: list[Row]) -> str:
    hardware = []
    for place, (machine, _) in enumerate(Counter(row.machine for row in rows).most_common()):
        names = ", ".join(f"`{row.name}`" for row in rows if row.machine == machine)
        against = f", against {machine.opponent}" if machine.opponent else ""
        where = f"{machine.gpu} ({machine.driver}; a copy moves {machine.copy_bandwidth}){against}."
        hardware.append(f"For {names}: one {where}" if place else f"One {where}")
    columns = ["Row", "Shape", "ms", "FLA ms", "Speed-up", "MiB", "FLA MiB", "Share of floor", "Hard inputs"]
    parts = [paragraph(" ".join(hardware)), f"![The table's speed-ups as bars]({CHART})"]
    parts.append(markdown_table(columns, map(cells_of, rows)))
    if not all(timed.peer_verified for row in rows for timed in row.passes.values()):
        parts.append("§ FLA's results did not pass verification.")
    return "\n\n".join(parts)


def sweep_section(records: list[Record]) -> str:
    def of_operator(op: str) -> list[str]:
        found = Findings.of([record for record in records if record["op"] == op])
        ratios = sorted(map(speed_up, found.raced))
        spread = [ratios[0], statistics.median(ratios), ratios[-1]] if ratios else []
        counts = (found.timed, found.raced, found.slower, found.slower_to_launch, found.cliffs)
        return [f"`{op}`", *(str(len(some)) for some in counts), " / ".join(map(times, spread)) or NONE]

    def losses(op: str) -> str:
        lost = [record for record in found.slower if record["op"] == op]
        points = (f"{r['point'].removeprefix(op + ' ')}, {r['pass']}, {times(speed_up(r))}" for r in lost)
        return "; ".join(points)

    found = Findings.of(records)
    ops = [op for op in TITLES if any(record["op"] == op for record in records)]
    opening = f"{len(found.timed)} calls on {' and '.join(sorted({r['machine'] for r in records}))}."
    if borrowed := sum(bool(record["peer"].get("borrowed")) for record in found.raced):
        opening += f" In {borrowed} of them FLA kept the tile sizes that it had tuned for the standard row."
    columns = ["Operator", "Calls", "Raced", "FLA faster", "FLA launches faster", "Cliffs"]
    parts = [
        paragraph(opening),
        markdown_table([*columns, "Speed-up: least / median / most"], map(of_operator, ops)),
    ]
    if found.slower:
        listed = ([f"`{op}`", losses(op)] for op in ops if losses(op))
        parts.append(markdown_table(["Operator", "Where FLA is faster, with our speed-up"], listed))
    for title, entries in (("Cliffs", found.cliffs), ("Faults", found.faults)):
        parts += [f"{title}:", "\n".join(["```text", *entries, "```"])] if entries else []
    return "\n\n".join(parts)


def replaced(text: str, pattern: str, new: str, where: Path) -> str:
    text, count = re.subn(pattern, lambda _: new, text, flags=re.DOTALL)
    if count != 1:
        raise SystemExit(f"error: {where} must have one place that matches {pattern}, but has {count}.")
    return text


def with_section(text: str, name: str, section: str, where: Path) -> str:
    start, end = f"<!-- publish.py: {name} -->", "<!-- end -->"
    return replaced(text, f"{start}.*?{end}", f"{start}\n{section}\n{end}", where)


def with_headline(text: str, rows: list[Row], where: Path) -> str:
    complete = {row.name: row for row in rows if BOTH in row.passes and row.machine.opponent}
    if missing := [name for name in HEADLINE if name not in complete]:
        raise SystemExit(
            f"error: the README shows {', '.join(missing)}, which no report has with the backward against "
            f"FLA. Add one from `fla-verify bench --against fla --rows {','.join(missing)} --json FILE`."
        )
    shown = [complete[name] for name in HEADLINE]
    lines = (
        [title, *(ratio(row.passes[pass_].speed_up) for row in shown)]
        for title, pass_ in (("Forward", FORWARD), ("With the backward", BOTH))
    )
    table = markdown_table(["", *(TITLES[row.op] for row in shown)], lines)
    text = replaced(text, r"\| \| Based \|[^\n]*(\n\|[^\n]*)*", table, where)
    return replaced(text, r"over flash-linear-attention\s+[\d.]+\s+on\s+an\s[^,]+", contest(shown), where)


def contest(rows: list[Row]) -> str:
    """Reads "over flash-linear-attention 0.5.2 on an H200"."""
    machines = [row.machine for row in rows if row.machine.opponent]
    versions = sorted({machine.opponent.partition(",")[0] for machine in machines})
    gpus = sorted({machine.gpu.removeprefix("NVIDIA ").split()[0] for machine in machines})
    return f"over {' or '.join(versions)} on an {' or '.join(gpus)}"


def publish(paths: list[Path], root: Path) -> list[Path]:
    """Writes nothing unless it can write all."""
    page, readme = root / "docs/benchmarks.md", root / "README.md"
    rows = read_rows(path for path in paths if path.suffix != ".jsonl")
    races = [path for path in paths if path.suffix == ".jsonl" and is_race(path)]
    records = read_records(path for path in paths if path.suffix == ".jsonl" and path not in races)
    pairs = read_pairs(races)
    if not rows and not records and not pairs:
        raise SystemExit("error: these files hold no standard row, no sweep and no race with a peer.")
    texts = {page: page.read_text(), readme: readme.read_text()}
    if pairs:
        texts[page] = with_section(texts[page], "race", race_section(pairs, RACE_CHART), page)
        texts[readme] = with_section(texts[readme], "race", race_headline(pairs), readme)
        texts[page.with_name(RACE_CHART)] = race_chart(pairs)
    if rows:
        texts[page] = with_section(texts[page], "rows", rows_section(rows), page)
        texts[readme] = with_headline(texts[readme], rows, readme)
        ratios = {row.name: {p: t.speed_up for p, t in row.passes.items() if t.speed_up} for row in rows}
        raced = {name: each for name, each in ratios.items() if each}
        texts[page.with_name(CHART)] = chart(raced, (FORWARD, BOTH), f"Speed-up {contest(rows)}")
    if records:
        texts[page] = with_section(texts[page], "sweep", sweep_section(records), page)
    for path, text in texts.items():
        path.write_text(text)
    return list(texts)


def measure(folder: Path, race_only: bool) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    raced, report, swept = folder / "race.jsonl", folder / "bench.json", folder / "sweep.jsonl"
    if not race_only:
        swept.unlink(missing_ok=True)
    sweep = [sys.executable, str(HERE / "sweep.py")]
    bench = [sys.executable, "-m", "fla_verify", "bench", "--impl", "cuda", "--against", "fla", "--hard"]
    for command, accepted in (
        ([sys.executable, str(HERE / "race.py"), str(raced)], {0}),
        ([*sweep, "warm", "--peer", "all"], {0}),
        ([*sweep, "run", str(swept), "--peer", "all"], {0, 1}),  # the page lists its faults
        ([*bench, "--json", str(report)], {0}),
    )[: 1 if race_only else None]:
        if (status := subprocess.run(command).returncode) not in accepted:
            raise SystemExit(
                f"error: `{' '.join(command)}` ended with {status}. What ran is saved in {folder}."
            )
    return [raced] if race_only else [raced, report, swept]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE")
    parser.add_argument("--measure", type=Path, metavar="FOLDER", help="run everything, and save it here")
    parser.add_argument("--race-only", action="store_true", help="with --measure, run only the race")
    parser.add_argument("--root", type=Path, default=HERE.parents[1], help="the checkout to write into")
    given = parser.parse_args()
    if not given.files and not given.measure:
        parser.error("give saved results, or --measure FOLDER")
    try:
        written = publish(
            given.files + (measure(given.measure, given.race_only) if given.measure else []), given.root
        )
    except OSError as error:
        raise SystemExit(f"error: {error}") from None
    print("wrote", *written)


if __name__ == "__main__":
    main()
