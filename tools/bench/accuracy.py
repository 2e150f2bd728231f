"""Prints each result's RMS error against the oracle: ours, flash-linear-attention's, and their ratio.

It exits with 1 if an error of ours is above both 1.5 times the peer's and 0.4%. docs/benchmarks.md lists the
calls.
"""

import argparse
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import fla_verify
import peer_compile
import torch
from sweep_calls import Function, Problem, our_function, peer_functions
from sweep_points import BOTH, ROWS, Point, peer_offers
from torch import Tensor
from torch.nn.functional import normalize

MOST_RATIO, HARMLESS_ERROR = 1.5, 0.004


@dataclass(frozen=True)
class Call:
    """A problem of the sweep, changed in place by `change`. Errors are pooled over the seeds."""

    title: str
    point: Point
    change: Callable[[Problem], None] = lambda problem: None
    seeds: int = 1

    def problem(self, seed: int) -> Problem:
        problem = Problem(self.point, seed)
        self.change(problem)
        return problem


def steep_gates(problem: Problem) -> None:
    """From about -0.05 to about -8."""
    for name in {"g", "gv"} & problem.inputs.keys():
        problem.inputs[name] *= 160


def raw_gates(problem: Problem, new_layer: bool) -> None:
    """A new layer has rates from 1 to 16 and steps from 0.001 to 0.1. Its q and k are not normalised."""
    inputs = problem.inputs
    g = inputs["g"] = torch.randn_like(inputs["g"], dtype=inputs["q"].dtype)
    inputs["k"] = torch.randn_like(inputs["k"])
    A_log, dt_bias = (torch.randn(size, device=g.device) for size in (g.shape[2], g[0, 0].numel()))
    inputs["A_log"] = A_log.uniform_(1, 16).log() if new_layer else A_log
    inputs["dt_bias"] = 1.3 * dt_bias - 4.6 if new_layer else dt_bias
    problem.options |= {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True}


def reflections(problem: Problem, common: float) -> None:
    """Errors could add up over transforms that are nearly reflections, with no gate to hide them."""
    inputs = problem.inputs
    del inputs["g"]
    inputs["beta"].uniform_(1.9, 2)
    inputs["w"] = normalize(torch.add(inputs["w"], inputs["w"][:, :1], alpha=common), dim=-1)


def calls_of(op: str) -> Iterator[Call]:
    row = ROWS[op]
    point = replace(row, batch=1, tokens=1024, heads=2, wide_heads=2 * row.wide_heads // row.heads)
    yield Call(op, point)
    if op not in ("delta_rule", "scaled_dot_kkt", "solve_tril"):
        yield Call(f"{op}, steep gates", point, steep_gates)
    if op in ("gated_delta_rule", "kda"):
        for title, new_layer in (("a new layer's", True), ("faster", False)):
            yield Call(
                f"{op}, {title} raw gates", point, functools.partial(raw_gates, new_layer=new_layer), 8
            )
    if op == "path_attn":
        long = replace(row, batch=1, tokens=8192, heads=1, wide_heads=1, size=128)
        for title, common in (("random", 0), ("parallel", 5)):
            yield Call(f"{op}, {title} w", long, functools.partial(reflections, common=common))


def oracle(op: str, use_gate_in_kernel: bool = False, **arguments: Any) -> Any:
    if use_gate_in_kernel:
        arguments["dt_bias"] = arguments["dt_bias"].view(arguments["g"].shape[2:])
    return fla_verify.oracle(op, **arguments)


def errors(call: Call, functions: list[Function]) -> dict[str, list[float]]:
    backward = peer_offers(call.point, BOTH)
    exact: list[dict[str, Tensor]] = []
    given: list[list[dict[str, Tensor]]] = [[] for _ in functions]
    for seed in range(call.seeds):
        problem = call.problem(seed)
        for results, function in zip(given, functions, strict=True):
            results.append(problem.call(function, backward)())
        problem.inputs = {name: x.double() for name, x in problem.inputs.items()}
        exact.append(problem.call(functools.partial(oracle, call.point.op), backward)())

    def error(results: list[dict[str, Tensor]], name: str) -> float:
        got, wanted = (torch.stack([one[name].double() for one in runs]) for runs in (results, exact))
        return float((got - wanted).norm() / wanted.norm())

    return {name: [error(results, name) for results in given] for name in given[0][0]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="+", choices=[op for op in ROWS if op != "based"])
    parser.add_argument("--small", action="store_true", help="shrink the inputs, for a trial on the CPU")
    given = parser.parse_args()
    calls = [call for op in given.operators for call in calls_of(op)]
    if given.small:
        calls = [replace(call, point=call.point.shrunk()) for call in calls]
    peer_compile.prepare_peer()
    peers = {op: next(iter(peer_functions(op).values())) for op in given.operators}
    if torch.cuda.is_available():
        with peer_compile.listing_kernels():
            for call in calls:
                call.problem(0).call(peers[call.point.op], peer_offers(call.point, BOTH))()
        peer_compile.compile_listed(len(os.sched_getaffinity(0)))

    too_large = 0
    for call in calls:
        op = call.point.op
        for name, (ours, theirs) in errors(call, [our_function(op), peers[op]]).items():
            fine = ours <= HARMLESS_ERROR or ours <= MOST_RATIO * theirs
            too_large += not fine
            ratio = ours / theirs if theirs else math.inf
            line = f"{call.title:42} {name:15} {ours:9.2e} {theirs:9.2e} {ratio:5.2f}"
            print(line if fine else f"{line}  too large", flush=True)
    return 1 if too_large else 0


if __name__ == "__main__":
    sys.exit(main())
