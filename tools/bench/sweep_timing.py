"""Times a point, ours and then the peer's, and checks the results of those very calls."""

import functools
import importlib.metadata
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from peer_compile import Tuning, tuned_as
from sweep_calls import DEVICE, Call, Function, Problem, our_function, peer_functions
from torch import Tensor

Record = dict[str, Any]

_BUDGET_MS, _LEAST, _MOST = 12, 3, 15
_CYCLES_PER_MS = 2e6  # no GPU's clock is much faster, so a wait in cycles is not too short
_PIECES = 64


class DeviceLost(Exception):
    """After an illegal access, every CUDA call of the process fails."""


def _synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def machine() -> str:
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    return f"{device}, PyTorch {importlib.metadata.version('torch')}"


@functools.cache
def _flush_buffer() -> Tensor:
    return torch.empty(64 << 20, dtype=torch.int32, device="cuda")


def _wall_ms(call: Callable[[], object]) -> tuple[float, float]:
    """Until the call returns, and until its work is done."""
    _synchronize()
    start = time.perf_counter()
    call()
    returned = time.perf_counter()
    _synchronize()
    return 1e3 * (returned - start), 1e3 * (time.perf_counter() - start)


def _event_ms(call: Call, count: int, head_start_ms: float) -> list[float]:
    """The GPU idles before each call while the host queues it, so that Python's share is left out."""
    cuda: Any = torch.cuda
    pairs = [[cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in pairs:
        cuda._sleep(int(head_start_ms * _CYCLES_PER_MS))
        _flush_buffer().zero_()
        start.record()
        call()
        end.record()
    _synchronize()
    return [start.elapsed_time(end) for start, end in pairs]


def time_call(call: Call) -> Record:
    host_ms, whole_ms = _wall_ms(call)
    if DEVICE == "cpu":
        return {"ms": whole_ms, "host_ms": host_ms}
    if whole_ms < _BUDGET_MS / _LEAST:
        host_ms = min(host_ms, *(_wall_ms(call)[0] for _ in range(2)))
    count = min(max(int(_BUDGET_MS / whole_ms), _LEAST), _MOST)
    return {"ms": statistics.median(_event_ms(call, count, min(2 * host_ms, 10))), "host_ms": host_ms}


def eager_ms(call: Call, count: int = 300) -> float:
    """For each of many calls in a row, where the host sets the pace."""
    return (
        statistics.median(_wall_ms(lambda: [call() and None for _ in range(count)])[1] for _ in range(5))
        / count
    )


def difference(ours: Tensor, theirs: Tensor) -> float:
    """The RMS difference over the peer's RMS, in the worst of 64 pieces, so that a local fault shows."""
    pieces = math.gcd(ours.numel(), _PIECES)
    errors, sizes = (
        torch.linalg.vector_norm(x.reshape(pieces, -1), dim=1, dtype=torch.float32)
        for x in (ours - theirs, theirs)
    )
    return float((errors / sizes.clamp_min(sizes.mean()).clamp_min(1e-30)).max())


def non_finite(results: dict[str, Tensor]) -> list[str]:
    return [name for name, x in results.items() if not bool(torch.stack(x.aminmax()).isfinite().all())]


def _judge_and_time(call: Call, judge: Callable[[dict[str, Tensor]], Record]) -> Record:
    return judge(call()) | time_call(call)


def attempt(step: Callable[..., Record], *arguments: Any) -> Record:
    try:
        return step(*arguments)
    except Exception as error:
        message = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]
    try:
        _synchronize()
    except Exception:
        raise DeviceLost(message) from None
    return {"error": message}


def measure(
    problem: Problem,
    op: str,
    backward: bool,
    tuning: Callable[[], Tuning] | None,
    entering: Callable[[Record], None],
) -> Record:
    """The peer runs only with a `tuning`. Before a side runs, `entering` gets the record with it None."""
    kept: dict[str, Tensor] = {}

    def keep(results: dict[str, Tensor]) -> Record:
        kept.update(results if tuning else {})
        return {"non_finite": non_finite(results)}

    def compare(results: dict[str, Tensor]) -> Record:
        broken = non_finite(results)
        shared = [name for name in results if name in kept and name not in broken]
        return {"non_finite": broken, "difference": {n: difference(kept[n], results[n]) for n in shared}}

    entering({"ours": None})
    record = {"ours": attempt(_judge_and_time, problem.call(our_function(op), backward), keep)}
    if tuning is None:
        return record

    def race(function: Function) -> Record:
        borrowed = tuning()
        with tuned_as(borrowed):
            return _judge_and_time(problem.call(function, backward), compare) | {"borrowed": bool(borrowed)}

    entering(record | {"peer": None})
    forms = [{"form": name} | attempt(race, function) for name, function in peer_functions(op).items()]
    fastest = min(forms, key=lambda form: ("error" in form, bool(form.get("non_finite")), form.get("ms", 0)))
    return record | {"peer": fastest}
