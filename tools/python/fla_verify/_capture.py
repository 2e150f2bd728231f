"""Saves the first call of a kernel that goes non-finite in a training run, for `fla-verify diagnose`."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def capture(kernel: Callable[P, R], *, op: str, out: str | os.PathLike[str] = "bad_step") -> Callable[P, R]:
    """Wraps a PyTorch kernel so that its first call with a non-finite result or gradient is saved.

        chunk_gated_delta_rule = fla_verify.capture(chunk_gated_delta_rule, op="gated_delta_rule")

    The file goes into the folder `out`. It holds the arguments as they were before the call, the results
    and, if the backward had begun, the upstream gradients and the kernel's own. Training goes on, and later
    calls pass straight through. Until then each call copies its inputs and waits for the device.
    """
    from ._recorder import Recorder  # imports torch

    recorder = Recorder(kernel, op, Path(out))

    @functools.wraps(kernel)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        if recorder.done:
            return kernel(*args, **kwargs)
        result: R = recorder.call(args, kwargs)
        return result

    return wrapped
