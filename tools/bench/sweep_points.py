"""The sweep's points. Each differs from a standard row of `fla-verify bench` along one axis.

Head counts and optional arguments stay the row's, since flash-linear-attention compiles anew for each.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

CHUNK = 64
FORWARD, BOTH = "forward", "with backward"

# In the order of running, which puts what the peer has compiled first and what crashes it last.
AXES = ("row", "length", "short", "batch", "packing", "dtype", "size")
ORDERED_AXES = ("length", "short", "batch", "size")  # on the others, a point's neighbour is the row


@dataclass(frozen=True)
class Point:
    op: str
    batch: int
    tokens: int
    heads: int
    wide_heads: int
    size: int  # K and V; V alone for Based, and the chunk for solve_tril
    dtype: str = "bf16"
    packing: str = ""  # how the batch's tokens are dealt out to packed sequences
    layer: bool = False  # whether the call is a model's layer's, and not the bare one

    @property
    def name(self) -> str:
        heads = f"H{self.heads}" + (f"/{self.wide_heads}" if self.wide_heads != self.heads else "")
        shape = f"B{self.batch} T{self.tokens} {heads} D{self.size}"
        return " ".join(filter(None, (self.op, "layer" * self.layer, shape, self.dtype, self.packing)))

    @property
    def row(self) -> "Point":
        return replace(ROWS[self.op], layer=self.layer)

    def lengths(self) -> list[int]:
        total = self.batch * self.tokens
        if self.packing == "ragged":  # from a fifth of the mean to nearly twice it
            shares = [1 + 9 * (n * 0.618 % 1) for n in range(2 * self.batch)]
            lengths = [int(total * share / sum(shares)) for share in shares[1:]]
        elif self.packing == "one-long":
            lengths = [17 + n * 37 % 96 for n in range(total // 2 // CHUNK)]
        elif self.packing == "many-short":
            lengths = [65 + n * 37 % 127 for n in range(total // (2 * CHUNK) - 2)]
        else:
            return [self.tokens] * self.batch
        lengths.insert(len(lengths) // 2, total - sum(lengths))
        return lengths

    def work(self) -> float:
        """What the time should be at most proportional to. Units differ between operators."""
        padded = [CHUNK * math.ceil(length / CHUNK) for length in self.lengths()]
        if self.op == "path_attn":  # a token's own block costs about as much as 1,024 earlier tokens
            return sum(n * (n + 1024) for n in padded) * self.wide_heads * self.size
        if self.op in ("based", "scaled_dot_kkt", "solve_tril"):
            return sum(padded) * self.wide_heads * self.size
        return sum(n + CHUNK for n in padded) * self.wide_heads * self.size**2  # a state counts as a chunk

    def shrunk(self) -> "Point":
        """Small enough for the CPU."""
        return replace(self, tokens=self.tokens // 32, heads=1, wide_heads=self.wide_heads // self.heads)


ROWS = {
    row.op: row
    for row in (
        Point("based", 8, 2048, 16, 16, 64),
        Point("gated_oja_rule", 8, 2048, 16, 16, 128),
        Point("scaled_dot_kkt", 8, 8192, 16, 16, 128),
        Point("solve_tril", 8, 8192, 16, 16, 64, "fp32"),
        Point("gated_delta_rule", 8, 2048, 16, 32, 128),
        Point("kda", 8, 2048, 32, 32, 128),
        Point("gla", 8, 2048, 32, 32, 128),
        Point("simple_gla", 8, 2048, 32, 32, 128),
        Point("delta_rule", 8, 2048, 32, 32, 128),
        Point("path_attn", 4, 4096, 8, 32, 64),
    )
}
_LAYER_ROWS = [replace(ROWS[op], layer=True) for op in ("gated_delta_rule", "kda")]
_SIZES = {"solve_tril": (64, 32, 16), "path_attn": (128, 96, 64, 32)}


def _long_row(row: Point) -> Point:
    long = replace(row, batch=1, tokens=16384)
    return replace(long, heads=4, wide_heads=16, size=128) if row.op == "path_attn" else long


def along(row: Point, axis: str) -> list[Point]:
    lengths = sorted([*(2**n for n in range(6, 17)), 1040, 5008])
    return {
        "row": [row, _long_row(row)],
        "length": [replace(row, batch=1, tokens=tokens) for tokens in lengths],
        "short": [replace(row, tokens=tokens) for tokens in (64, 128, 256, 512, 1024, row.tokens)],
        "batch": [replace(row, batch=batch) for batch in (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64)],
        "packing": [replace(row, packing=p) for p in ("", "equal", "ragged", "one-long", "many-short")],
        "dtype": [replace(row, dtype=dtype) for dtype in dict.fromkeys((row.dtype, "bf16", "fp16"))],
        "size": [replace(row, size=size) for size in _SIZES.get(row.op, (256, 192, 128, 96, 64, 32))],
    }[axis]


def axes_of(point: Point) -> list[str]:
    return [axis for axis in AXES if point in along(point.row, axis)]


def points(operators: list[str], axes: list[str]) -> Iterator[Point]:
    rows = [row for row in (*ROWS.values(), *_LAYER_ROWS) if row.op in operators]
    chosen = (point for axis in AXES if axis in axes for row in rows for point in along(row, axis))
    return iter(dict.fromkeys(chosen))


def peer_offers(point: Point, pass_: str) -> bool:
    if point.op == "based":
        return not point.packing
    if point.op == "path_attn":
        return point.size != 96
    return pass_ == FORWARD or point.op not in ("scaled_dot_kkt", "solve_tril")


def peer_has_compiled(point: Point, pass_: str) -> bool:
    """Whether the standard rows' kernels serve. Only PaTH's backward is compiled for each length."""
    rows = along(point.row, "row")
    if point.op == "path_attn" and pass_ == BOTH:
        return point in rows
    return any(replace(point, tokens=row.tokens) == row for row in rows)
