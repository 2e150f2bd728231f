"""Decides which configuration each of Triton's autotuners takes, and notes those that it offers.

Tuning compiles every configuration for every shape, which takes ten times as long as one does, and then
judges only the one that won here. verify/check/checker/configurations.h lists the choices.
"""

import contextlib
import importlib
import inspect
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# In place of the verifier's own choices, which are "" and "spread". The worker takes it from the environment.
preferred = ""


def _name(tuner: Any, config: Any) -> str:
    values = ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())
    return f"{tuner.base_fn.__name__}: {values}"


def _key(tuner: Any, arguments: dict[str, Any]) -> str:
    """What the autotuner tunes anew for. Calls that share compiled code therefore share a configuration."""
    given = {name: arguments[name] for name in tuner.arg_names if name in arguments}
    sizes = [value for name, value in given.items() if name in tuner.keys and not hasattr(value, "dtype")]
    types = [value.dtype for value in given.values() if hasattr(value, "dtype")]
    return f"{tuner.base_fn.__name__} {sizes} {types}"


def _cannot_run(error: Exception) -> bool:
    """The errors for which the autotuner passes over a configuration."""
    return type(error).__name__ in ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


class Autotuning:
    """native/python_kernel.cc calls `choose` before each call of a kernel, and then reads the two lists."""

    def __init__(self) -> None:
        self.present = "triton.runtime.autotuner" in sys.modules
        self._choice = ""
        self._taken: dict[str, None] = {}
        self._offered: dict[str, None] = {}
        self._compiled: set[str] = set()
        self._unfit: set[tuple[str, str]] = set()
        if self.present:
            self._class = sys.modules["triton.runtime.autotuner"].Autotuner
            self._tuned_run = self._class.run
            self._class.run = lambda tuner, /, *args, **kwargs: self._run(tuner, args, kwargs)

    def close(self) -> None:
        if self.present:
            self._class.run = self._tuned_run

    def choose(self, choice: str) -> None:
        self._choice = (preferred or choice or "tuned") if choice in ("", "spread") else choice
        self._taken, self._offered = {}, {}

    def taken(self) -> list[str]:
        return list(self._taken)

    def others(self) -> list[str]:
        return [name for name in self._offered if name not in self._taken]

    def _run(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(tuner.configs) < 2:
            return self._tuned_run(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        key = _key(tuner, tuner.nargs | kwargs)
        configs = {_name(tuner, config): config for config in tuner.prune_configs(kwargs)}
        self._offered |= dict.fromkeys(configs)
        if self._choice in ("tuned", "each") and key not in self._compiled:
            self._compiled.add(key)
            _compile_together(tuner, list(configs.values()), args, kwargs)
        if self._choice == "tuned":
            result = self._tuned_run(tuner, *args, **kwargs)
            self._taken[_name(tuner, tuner.best_config)] = None
            return result

        names = list(configs)
        start = zlib.crc32(key.encode()) % len(names) if self._choice == "spread" else 0
        order = sorted(names[start:] + names[:start], key=lambda name: name != self._choice)
        *likelier, last = [name for name in order if (key, name) not in self._unfit]
        for name in likelier:
            try:
                return self._run_with(tuner, configs[name], args, kwargs)
            except Exception as error:
                if not _cannot_run(error):
                    raise
                self._unfit.add((key, name))
        return self._run_with(tuner, configs[last], args, kwargs)

    def _run_with(self, tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        configs, tuner.configs = tuner.configs, [config]
        try:
            result = self._tuned_run(tuner, *args, **kwargs)
        finally:
            tuner.configs = configs
        self._taken[_name(tuner, config)] = None
        return result


def _compile_together(tuner: Any, configs: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """On every core, from Triton 3.6 on. The launches that follow report whatever goes wrong here."""
    mode = getattr(importlib.import_module("triton"), "AsyncCompileMode", None)
    if mode is None or "ignore_errors" not in inspect.signature(mode).parameters:
        return
    with ThreadPoolExecutor() as threads, mode(threads, ignore_errors=True):
        for config in configs:
            with contextlib.suppress(Exception):
                tuner.fn.run(*args, **(kwargs | {"warmup": True}), **config.all_kwargs())
