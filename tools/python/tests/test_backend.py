"""fla_verify.backend, and the planning by which it decides."""

import gc
import importlib.util
import os
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import fla_verify
import pytest

torch = pytest.importorskip("torch")

from fla_verify import _library, _operators, ops  # noqa: E402

# The module changes flash-linear-attention for good, so it gets a process of its own.
PROGRAM = """
import logging, sys, pytest, torch
from fla.ops.gla import chunk_gla
import fla_verify.backend
from fla.ops import chunk_gdn
from fla_verify import _library, _operators, ops

_operators.host_library, device = sys.argv[1], "cuda" if torch.cuda.is_available() else "cpu"
q = torch.randn(1, 9, 1, 16, device=device).bfloat16()
g = -torch.rand(1, 9, 1, 16, device=device)
calls = [(chunk_gla, ops.chunk_gla, [g]), (chunk_gdn, ops.chunk_gdn, [g[..., 0], -g[..., 1]])]
for theirs, ours, gates in calls:
    with _library.recording() as launches:
        o, _ = theirs(q, q, q, *gates)
    assert len(launches) == 1 and torch.equal(o, ours(q, q, q, *gates)[0])

logging.basicConfig(level=logging.INFO)
with pytest.raises(DeprecationWarning, match="head_first has been removed"):
    chunk_gdn(q, q, q, *gates, head_first=False)
wide = q.repeat(1, 1, 1, 20)
with pytest.raises(AssertionError, match="must have the same shape"):
    chunk_gla(wide, wide, q, g)
"""


@pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="no flash-linear-attention")
def test_one_import_serves_flas_functions_and_leaves_it_the_rest(built):
    library = "cpu" if torch.cuda.is_available() else built("lib/libfla_verify_emulated.so")
    path = os.pathsep.join([str(Path(fla_verify.__file__).parents[1]), *sys.path])
    command = [sys.executable, "-c", PROGRAM, library]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "fla_verify rejected: gla: g has shape" in done.stderr


def test_planning_refuses_what_a_call_would_and_launches_nothing(built, monkeypatch):
    monkeypatch.setattr(_operators, "host_library", str(built("lib/libfla_verify_emulated.so")))
    q, wide = torch.ones(1, 1, 1, 16), torch.ones(1, 1, 1, 300)
    ops.fused_recurrent_gla(q, q, q)  # so that the next call is a repeat
    monkeypatch.setattr(_library._Kernel, "run", run := mock.Mock())
    for k in (q, q.clone().requires_grad_()):
        with _library.planning():
            ops.fused_recurrent_gla(q, k, q)
    with pytest.raises(ValueError, match="K=300"), _library.planning():
        ops.fused_recurrent_gla(wide, wide, q)
    assert not run.called
    ops.fused_recurrent_gla(q, q, q)
    assert run.called


def test_planning_keeps_no_tensor_until_the_collector_runs():
    def layer():
        q = torch.ones(1, 1, 1, 16, requires_grad=True) * 2
        with _library.planning():
            ops.chunk_gla(q, q, q, None)
        return weakref.ref(q)

    layer()
    gc.disable()
    try:
        assert layer()() is None
    finally:
        gc.enable()


def test_channels_that_lie_apart_are_copied_for_the_chunked_kernels():
    q, v = torch.ones(1, 5, 1, 4), torch.ones(1, 1, 4, 5).movedim(3, 1)  # as a convolution leaves it
    with _library.recording() as launches:
        ops.chunk_gla(q, q, v, None)
    _, inputs, _ = launches[0]
    assert inputs["v"].stride(-1) == 1 and inputs["q"] is q
