"""Prints each result's RMS error against the oracle: ours, flash-linear-attention's, and their ratio.

The inputs are the sweep's, at batch 1 and 512 tokens, so that the peer's compiled kernels serve.
"""

import argparse
import functools
from dataclasses import replace

import fla_verify
import peer_compile
from sweep_calls import Function, Problem, our_function, peer_functions
from sweep_points import BOTH, ROWS, peer_offers
from torch import Tensor


def relative_error(result: Tensor, exact: Tensor) -> float:
    return float((result.double() - exact).norm() / exact.norm())


def errors(op: str, functions: list[Function], tokens: int) -> dict[str, list[float]]:
    point = replace(ROWS[op], batch=1, tokens=tokens)
    problem, backward = Problem(point), peer_offers(point, BOTH)
    results = [problem.call(function, backward)() for function in functions]
    problem.inputs = {name: x.double() for name, x in problem.inputs.items()}
    exact = problem.call(functools.partial(fla_verify.oracle, op), backward)()
    return {name: [relative_error(own[name], exact[name]) for own in results] for name in results[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "operators", nargs="+", choices=[op for op in ROWS if op not in ("based", "path_attn")]
    )
    operators = parser.parse_args().operators
    peer_compile.prepare_peer()
    for op in operators:
        peer = next(iter(peer_functions(op).values()))
        for name, (ours, theirs) in errors(op, [our_function(op), peer], 512).items():
            print(f"{op:18} {name:15} {ours:9.2e} {theirs:9.2e} {ours / theirs:5.2f}")


if __name__ == "__main__":
    main()
