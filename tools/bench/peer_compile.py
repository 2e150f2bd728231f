"""Fills Triton's cache on every core. Triton itself compiles one kernel at a time, at its first launch.

The calls first run with every launch left out, which lists the kernels and all their autotuning
configurations. Forked processes, which never touch the GPU, then compile that list.
"""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

Tuning = dict[Any, Any]  # a configuration for each autotuned kernel

# Each kernel's source, target and options. The forked processes inherit it.
_wanted: dict[tuple[int, str], tuple[Any, Any, Any]] = {}


def _triton(module: str) -> Any:
    return importlib.import_module(f"triton.{module}")


def prepare_peer() -> None:
    """Lets its gated backward run on any Triton, as `bench` does, and autotunes in 10 ms a configuration."""
    vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True
    if "triton" in sys.modules:
        testing = _triton("testing")
        testing.do_bench = functools.partial(testing.do_bench, warmup=1, rep=10)


@contextlib.contextmanager
def listing_kernels() -> Iterator[None]:
    """Inside, a Triton launch notes its kernel and computes nothing."""

    def note(function: Any, key: str, signature: Any, device: int, constants: Any, *rest: Any) -> None:
        options, attributes, _ = rest
        source = function.ASTSource(function, signature, constants, attributes)
        _wanted[id(function), key] = source, function.device_caches[device][2], options

    def each_configuration(tuner: Any, /, *args: Any, **kwargs: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        for config in tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs:
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    with (
        mock.patch.object(_triton("runtime.jit").JITFunction, "_do_compile", note),
        mock.patch.object(_triton("runtime.autotuner").Autotuner, "run", each_configuration),
    ):
        yield


def tuning_of(call: Callable[[], object]) -> Tuning:
    """Runs the call, and returns what the autotuner chose for it."""
    tuning: Tuning = {}
    autotuner = _triton("runtime.autotuner").Autotuner
    run = autotuner.run

    def watch(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = run(tuner, *args, **kwargs)
        tuning[tuner] = tuner.best_config
        return result

    with mock.patch.object(autotuner, "run", watch):
        call()
    return tuning


def tuned_as(tuning: Tuning) -> contextlib.ExitStack:
    """Inside, those kernels have that one configuration, and so compile no other."""
    stack = contextlib.ExitStack()
    for tuner, config in tuning.items():
        stack.enter_context(mock.patch.object(tuner, "configs", [config]))
    return stack


def _compile(key: tuple[int, str]) -> bool:
    source, target, options = _wanted[key]
    try:
        kernel = _triton("compiler").compile(source, target=target, options=options.__dict__)
        _triton("runtime").driver.active.launcher_cls(source, kernel.metadata)  # a C file for each signature
    except Exception:  # the autotuner passes over such a configuration, or the timed run reports it
        return False
    return True


def compile_listed(jobs: int) -> None:
    if not _wanted:
        return
    print(f"compiling {len(_wanted)} kernels in {jobs} processes", flush=True)
    _triton("runtime.cache").triton_key()  # hashes Triton's own library, here and not in every process
    gc.freeze()  # a forked process must not free what is on the GPU
    compiled = 0
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        for done, ok in enumerate(pool.map(_compile, list(_wanted)), 1):
            compiled += ok
            if done % 100 == 0 or done == len(_wanted):
                print(f"{compiled} of {len(_wanted)} are compiled; {done - compiled} cannot be", flush=True)
    _wanted.clear()
