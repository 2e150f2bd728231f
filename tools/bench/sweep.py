"""Times our kernels over many shapes, alone or beside flash-linear-attention (the peer).

It reports cliffs and the points where the peer is faster. It exits with 1 if a call of ours fails, is not
finite or disagrees with the peer, and with 3 if points are left. docs/benchmarking.md has the method.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import peer_compile
from sweep_findings import Findings, Record, describe, read_records
from sweep_points import AXES, BOTH, FORWARD, ROWS, Point, axes_of, peer_has_compiled, peer_offers, points


class Task(NamedTuple):
    point: Point  # as it is run
    pass_: str
    axes: list[str]
    race: bool
    tuned_at: Point | None = None  # where the peer's tile sizes are chosen, if not here

    def heading(self) -> Record:
        point = self.point
        return {
            "op": point.op,
            "layer": point.layer,
            "point": point.name,
            "pass": self.pass_,
            "axes": self.axes,
            "work": point.work(),
        }


def plan(given: argparse.Namespace) -> list[Task]:
    def races(point: Point, pass_: str) -> bool:
        cheap = peer_has_compiled(point, pass_)
        wanted = {"none": False, "rows": cheap, "forward": cheap or pass_ == FORWARD, "all": True}
        return wanted[given.peer] and peer_offers(point, pass_)

    def task(point: Point, pass_: str) -> Task:
        scaled = Point.shrunk if given.small else lambda point: point
        race = races(point, pass_)
        borrows = race and not given.tune and not peer_has_compiled(point, pass_)
        return Task(scaled(point), pass_, axes_of(point), race, scaled(point.row) if borrows else None)

    passes = [FORWARD] if given.forward_only else [FORWARD, BOTH]
    tasks = [task(point, pass_) for point in points(given.ops, given.axes) for pass_ in passes]
    return [task for task in tasks if given.match in f"{task.point.name}, {task.pass_}"]


def tuning_for(task: Task) -> peer_compile.Tuning:
    from sweep_calls import peer_tuning

    return peer_tuning(task.tuned_at, task.pass_ == BOTH) if task.tuned_at else {}


def warm(tasks: list[Task], jobs: int) -> None:
    """First what is to be autotuned, then what borrows from that."""
    from sweep_calls import Problem, peer_functions

    peer_compile.prepare_peer()
    borrowers = [task for task in tasks if task.tuned_at]
    lenders = {(t.tuned_at, t.pass_): Task(t.tuned_at, t.pass_, [], True) for t in tasks if t.tuned_at}
    for stage in ([*(t for t in tasks if t.race and not t.tuned_at), *lenders.values()], borrowers):
        for task in stage:
            try:
                with peer_compile.tuned_as(tuning_for(task)), peer_compile.listing_kernels():
                    problem = Problem(task.point)
                    for function in peer_functions(task.point.op).values():
                        problem.call(function, task.pass_ == BOTH)()
            except Exception as error:  # the timed run will meet it too, and record it
                print(f"{task.point.name}, {task.pass_}: {error!r:.200}", file=sys.stderr)
        peer_compile.compile_listed(jobs)


def work(tasks: list[Task], parent: Connection) -> None:
    """Sends the machine, then each record as it grows. A side that is about to run is None in it."""
    from sweep_calls import Problem
    from sweep_timing import DeviceLost, machine, measure

    if any(task.race for task in tasks):
        peer_compile.prepare_peer()
    parent.send(machine())
    done = parent.recv()
    for point, group in itertools.groupby(remaining(tasks, done), lambda task: task.point):
        problem = None
        for task in group:
            heading = task.heading()

            def send(record: Record, heading: Record = heading) -> None:
                parent.send(heading | record)

            try:
                send({"ours": None})
                problem = problem or Problem(point)
                tuning = functools.partial(tuning_for, task) if task.race else None
                send(measure(problem, point.op, task.pass_ == BOTH, tuning, send))
            except DeviceLost as error:
                parent.send(str(error))
                os._exit(1)


def remaining(tasks: list[Task], records: list[Record]) -> list[Task]:
    """A point that is to be raced is timed afresh, so that each ratio comes from one run."""
    raced = {(r["point"], r["pass"]): "peer" in r or "error" in r["ours"] for r in records}
    return [task for task in tasks if raced.get((task.point.name, task.pass_), -1) < task.race]


def supervise(tasks: list[Task], path: Path, deadline: float, patience: float) -> int:
    """Runs one process until it ends, and blames an early end on the side that ran. Returns what is left."""
    here, there = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=work, args=(tasks, there), daemon=True)
    process.start()
    there.close()
    try:
        machine = here.recv()
    except EOFError:
        raise SystemExit(
            "error: the sweep cannot start. Put fla_verify and any peer on PYTHONPATH."
        ) from None

    def saved() -> list[Record]:
        return [record for record in read_records([path]) if record["machine"] == machine]

    def save(record: Record) -> None:
        with path.open("a") as file:
            file.write(json.dumps({"machine": machine} | record) + "\n")
        print(describe(record), file=sys.stderr, flush=True)

    here.send(saved())
    record: Record = {}
    ending = f"no answer in {patience:g} s"
    try:
        while here.poll(max(0, min(patience, deadline - time.monotonic()))) and time.monotonic() < deadline:
            if isinstance(message := here.recv(), str):
                ending = message
                break
            if None not in (record := message).values():
                save(record)
    except EOFError:
        process.join()
        ending = f"the process ended with status {process.exitcode}"
    process.kill()
    process.join()
    if None in record.values() and time.monotonic() < deadline:
        save({key: {"error": ending} if value is None else value for key, value in record.items()})
    return len(remaining(tasks, saved()))


def names(choices: list[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"there is no '{unknown[0]}'; choose from {', '.join(choices)}")
        return text.split(",")

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="time the points that FILE does not yet hold, and add them to it")
    compile_ = commands.add_parser("warm", help="compile the peer's kernels for those points, on every core")
    report = commands.add_parser("report", help="join saved runs and report on them")
    report.add_argument("files", type=Path, nargs="+", metavar="FILE")
    run.add_argument("file", type=Path, metavar="FILE")
    run.add_argument("--budget", type=float, default=float("inf"), help="stop after this many seconds")
    run.add_argument("--patience", type=float, default=600, help="seconds after which a call counts as hung")
    compile_.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    for command, peer in ((run, "none"), (compile_, "rows")):
        for flag, choices in (("--ops", list(ROWS)), ("--axes", list(AXES))):
            command.add_argument(flag, type=names(choices), default=choices, help=f"of {', '.join(choices)}")
        command.add_argument("--match", default="", help="only calls whose name in the report has this text")
        command.add_argument(
            "--peer",
            choices=["none", "rows", "forward", "all"],
            default=peer,
            help="where to race it: nowhere; where the standard rows' compiled kernels serve; there and on "
            f"every forward; or everywhere ({peer} by default)",
        )
        command.add_argument(
            "--tune",
            action="store_true",
            help="autotune the peer's new kernels; by default they keep the standard row's tile sizes",
        )
        command.add_argument("--forward-only", action="store_true")
        command.add_argument(
            "--small", action="store_true", help="shrink every point, for a trial on the CPU"
        )
    return parser.parse_args()


def main() -> int:
    given, left = parse_arguments(), 0
    if given.command != "report" and not (tasks := plan(given)):
        raise SystemExit(
            f"error: no call has '{given.match}' in its name, which reads like '{ROWS['kda'].name}'."
        )
    if given.command == "warm":
        warm(tasks, given.jobs)
        return 0
    if given.command == "run":
        given.files, deadline, left = [given.file], time.monotonic() + given.budget, len(tasks)
        given.file.touch()
        for _ in tasks:  # each process settles one at the least
            left = supervise(tasks, given.file, deadline, given.patience)
            if not left or time.monotonic() > deadline:
                break
    findings = Findings.of(read_records(given.files))
    print(findings.text() + (f"\n{left} calls are left; the same command goes on with them" if left else ""))
    return 1 if findings.faults else 3 if left else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"error: {error}")
