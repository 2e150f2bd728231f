"""Tells compiling from hanging."""

import sys
import time
import traceback
from collections.abc import Callable

_COMPILERS = (
    "/fla_verify/_compile_once.py",
    "/triton/compiler/",
    "/triton/runtime/build.py",
    "/triton/runtime/cache.py",
    "/jax/_src/compiler.py",
    "/torch/_inductor/compile_fx.py",
    "/torch/_dynamo/convert_frame.py",
    "/torch/utils/cpp_extension.py",
    "/tilelang/engine/",
    "/cutlass/base_dsl/compiler.py",
)


def excuse_compile_time(report_progress: Callable[[], None]) -> None:
    """Restarts the hang clock while a compiler is on some thread's stack, for an hour on end at most."""
    seconds = 0
    while True:
        time.sleep(1)
        stacks = sys._current_frames().values()
        files = {frame.f_code.co_filename for top in stacks for frame, _ in traceback.walk_stack(top)}
        del stacks  # frames keep their tensors alive
        seconds = seconds + 1 if any(mark in file for file in files for mark in _COMPILERS) else 0
        if 0 < seconds < 3600:
            report_progress()
