"""Prints each result's RMS error against the oracle: ours, flash-linear-attention's, and their ratio.

The inputs are the sweep's, at batch 1 and 512 tokens, so that the peer's compiled kernels serve. PaTH's error
could grow with length, so it gets one long head whose transforms are nearly reflections.
"""

import argparse
import functools
from collections.abc import Iterator
from dataclasses import replace

import fla_verify
import peer_compile
import torch
from sweep_calls import Function, Problem, our_function, peer_functions
from sweep_points import BOTH, ROWS, Point, peer_offers
from torch import Tensor
from torch.nn.functional import normalize


def point_of(op: str) -> Point:
    if op == "path_attn":
        return replace(ROWS[op], batch=1, tokens=8192, heads=1, wide_heads=1, size=128)
    return replace(ROWS[op], batch=1, tokens=512)


def problems(point: Point) -> Iterator[tuple[str, Problem]]:
    if point.op != "path_attn":
        yield point.op, Problem(point)
        return
    for name, common in (("random", 0), ("parallel", 5)):
        problem = Problem(point)
        inputs = problem.inputs
        del inputs["g"]  # a gate would hide the distant tokens
        inputs["beta"].uniform_(1.9, 2)
        inputs["w"] = normalize(torch.add(inputs["w"], inputs["w"][:, :1], alpha=common), dim=-1)
        yield f"{point.op}, {name} w", problem


def relative_error(result: Tensor, exact: Tensor) -> float:
    return float((result.double() - exact).norm() / exact.norm())


def errors(point: Point, problem: Problem, functions: list[Function]) -> dict[str, list[float]]:
    backward = peer_offers(point, BOTH)
    results = [problem.call(function, backward)() for function in functions]
    problem.inputs = {name: x.double() for name, x in problem.inputs.items()}
    exact = problem.call(functools.partial(fla_verify.oracle, point.op), backward)()
    return {name: [relative_error(own[name], exact[name]) for own in results] for name in results[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="+", choices=[op for op in ROWS if op != "based"])
    parser.add_argument("--small", action="store_true", help="shrink the inputs, for a trial on the CPU")
    given = parser.parse_args()
    peer_compile.prepare_peer()
    for op in given.operators:
        point = point_of(op).shrunk() if given.small else point_of(op)
        functions = [our_function(op), next(iter(peer_functions(op).values()))]
        for title, problem in problems(point):
            for name, (ours, theirs) in errors(point, problem, functions).items():
                print(f"{title:22} {name:15} {ours:9.2e} {theirs:9.2e} {ours / theirs:5.2f}", flush=True)


if __name__ == "__main__":
    main()
