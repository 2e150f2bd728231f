"""Times one rank's work under context parallelism, against a plain call on as many tokens.

    python tools/bench/one_rank.py [OPERATOR ...]

The rank is the third of four, in the middle of one sequence, so it does all that a rank can have to do. No
other rank runs: each exchange is a copy of the rank's own message to every place, and its bytes are counted.
The first times are the GPU's. The eager ones are by the wall clock, for calls in a row, and include Python.
"""

import argparse
import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from chart import markdown_table
from fla_verify import ops
from sweep_calls import DEVICE
from sweep_timing import eager_ms, machine, time_call
from torch import Tensor

RANK, RANKS, HEAD_SIZE, EAGER_CALLS = 2, 4, 128, 5

# Key heads, value heads, the gate's name and its axes after the heads, and whether there is a beta.
OPERATORS = {
    "gated_delta_rule": (16, 32, "g", (), True),
    "kda": (32, 32, "g", (HEAD_SIZE,), True),
    "delta_rule": (32, 32, "", (), True),
    "simple_gla": (32, 32, "g", (), False),
    "gla": (32, 32, "g", (HEAD_SIZE,), False),
    "gated_oja_rule": (16, 16, "gv", (HEAD_SIZE,), True),
}


@contextlib.contextmanager
def alone() -> Iterator[list[int]]:
    """Lists the bytes of each message."""
    sent: list[int] = []

    def all_gather(gathered: list[Tensor], own: Tensor, group: object) -> None:
        sent.append(own.nbytes)
        torch._foreach_copy_(gathered, [own] * len(gathered))

    stand_ins: dict[str, Any] = {"get_rank": lambda group: RANK, "get_world_size": lambda group: RANKS}
    with mock.patch.multiple(torch.distributed, all_gather=all_gather, **stand_ins):
        yield sent


def inputs_of(op: str, tokens: int) -> dict[str, Tensor]:
    key_heads, heads, gate, channels, has_beta = OPERATORS[op]

    def unit(count: int) -> Tensor:
        return torch.nn.functional.normalize(torch.randn(1, tokens, count, HEAD_SIZE), dim=-1).bfloat16()

    with torch.device(DEVICE):
        given = {"q": unit(key_heads), "k": unit(key_heads), "v": unit(heads)}
        given |= {gate: -torch.rand(1, tokens, heads, *channels) / 16} if gate else {}
        given |= {"beta": torch.rand(1, tokens, heads)} if has_beta else {}
    return {name: x.requires_grad_() for name, x in given.items()}


def run(op: str, given: dict[str, Tensor], backward: bool, context: object) -> Any:
    with torch.set_grad_enabled(backward):
        o, _ = getattr(ops, f"chunk_{op}")(**given, cp_context=context)
    return torch.autograd.grad(o, list(given.values()), given["v"].detach()) if backward else (o,)


def row(op: str, tokens: int) -> list[str]:
    given = inputs_of(op, tokens)
    with alone() as sent:
        context = ops.build_cp_context(torch.tensor([0, RANKS * tokens], device=DEVICE), "ranks")
        run(op, given, True, context)
        sent_bytes, timings = list(sent), []
        for own in (None, context):
            calls = [functools.partial(run, op, given, backward, own) for backward in (False, True)]
            paced = [eager_ms(call, EAGER_CALLS) for call in calls]
            timings += [[time_call(call)["ms"] for call in calls], paced]
    plain, plain_paced, rank, rank_paced = timings
    pairs = plain, rank, [b / a for a, b in zip(plain, rank, strict=True)], plain_paced, rank_paced
    cells = [" / ".join(f"{x:.2f}" for x in pair) for pair in pairs]
    return [f"`{op}`", *cells, " + ".join(f"{size / 2**20:g}" for size in sent_bytes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("operators", nargs="*", default=list(OPERATORS), help="all six by default")
    parser.add_argument("--tokens", type=int, default=16384, help="of the one rank")
    arguments = parser.parse_args()
    if unknown := set(arguments.operators) - OPERATORS.keys():
        parser.error(f"{unknown.pop()} is none of {', '.join(OPERATORS)}")
    columns = [
        "Operator",
        "Plain call, ms",
        "One rank, ms",
        "Ratio",
        "Eager: plain",
        "Eager: rank",
        "MiB sent",
    ]
    print(f"{machine()}; forward / forward and backward\n")
    print(markdown_table(columns, (row(op, arguments.tokens) for op in arguments.operators)))


if __name__ == "__main__":
    main()
