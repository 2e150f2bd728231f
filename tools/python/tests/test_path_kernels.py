"""PaTH attention's kernels against the oracle, on the CPU emulation."""

import pytest


# Five blocks are the fewest at which a transform above the leaves has a gradient. Small steps and weak
# gates keep distant tokens in view.
@pytest.mark.parametrize(
    ("variant", "line"),
    [
        ("chunk", "lengths=3,0,260 T=270 H=1 HQ=2 K=24 V=8 dtype=fp16 gate=weak beta=small with=dlse"),
        ("chunk", "T=260 K=72 V=40 gate=none beta=small layout=offset"),
        ("chunk", "T=130 K=13 V=7 dtype=fp32 keys=parallel beta=near_two without=g"),
        ("decode", "T=5 B=2 H=1 HQ=9 K=13 V=7"),
        ("decode", "T=132 K=128 V=96 dtype=fp32 gate=weak"),
    ],
)
def test_emulated_kernels_pass(program, built, variant, line):
    plugin = built("lib/libfla_verify_emulated.so")
    flags = ["--laws", "none", *(["--forward-only"] if variant == "decode" else [])]
    result = program("check", "--impl", f"{plugin}:{variant}", "--case", f"path_attn {line}", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
