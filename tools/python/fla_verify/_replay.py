"""Repeats a decode step's launch without the Python that led to it, which takes longer than the kernel runs.

A call is recorded the first time that its options and layouts are seen, and so passes every check. If all it
did was launch one kernel on the caller's own memory, the next such call only allocates and launches. The
recurrences' kernels serve any alignment with one plan, so addresses need not be compared.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from . import _library, _operators

P = ParamSpec("P")
Result = tuple[Tensor, Tensor | None]
Replay = Callable[[tuple[Any, ...]], Result]

_TENSORS = (Tensor, torch.nn.Parameter)
_SCALARS = (bool, type(None), float, int)


def _replay_of(launch: _library.Launch, given: dict[str, Any], result: Result) -> Replay | None:
    """`given` has the arguments by name, in the order in which the replay gets their values."""
    kernel, inputs, outputs = launch
    names = ["gk" if name == "g" and given.get("g") is None else name for name in inputs]
    returned = [x for x in result if x is not None]
    pairs = zip([*map(given.get, names), *returned], [*inputs.values(), *outputs.values()], strict=True)
    if (
        kernel.keeps
        or kernel.copies
        or any(x is None or x.data_ptr() != used.data_ptr() for x, used in pairs)
    ):
        return None
    places = [list(given).index(name) for name in names]
    overwritten = list(given).index("initial_state") if given.get("inplace_final_state") else None
    o_layout, *state_layout = [(x.shape, x.stride(), x.dtype) for x in returned]

    def replay(values: tuple[Any, ...]) -> Result:
        tensors = [values[place] for place in places]
        empty, state = tensors[0].new_empty_strided, None
        o = empty(o_layout[0], o_layout[1], dtype=o_layout[2])
        if overwritten is not None:
            torch.autograd.graph.increment_version(state := values[overwritten])
        elif state_layout:
            shape, strides, dtype = state_layout[0]
            state = empty(shape, strides, dtype=dtype)
        kernel.launch([*tensors, o] if state is None else [*tensors, o, state], None)
        return o, state

    return replay


def replayed(function: Callable[P, Result]) -> Callable[P, Result]:
    parameters = list(inspect.signature(function).parameters)
    replays: dict[Hashable, Replay | None] = {}

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        if _operators.is_watched():
            return function(*args, **kwargs)
        values = (*args, *kwargs.values())
        seen: list[object] = [
            _operators.host_library,
            _operators.forced_variant,
            torch.is_grad_enabled(),
            *kwargs,
        ]
        x: Any
        for x in values:
            if (kind := type(x)) in _TENSORS:
                seen += x.dtype, x.shape, x.stride(), x.device, x.requires_grad, x.is_neg()
            elif kind in _SCALARS:
                seen += kind, x
            else:
                return function(*args, **kwargs)
        if replay := replays.get(key := tuple(seen)):
            _library.stop_if_planning()
            return replay(values)
        with _library.recording() as launches:
            result = function(*args, **kwargs)
        if len(replays) >= _library.MOST_PLANS:
            replays.clear()
        if len(launches) == 1 and key not in replays:
            replays[key] = _replay_of(launches[0], dict(zip(parameters, args, strict=False)) | kwargs, result)
        return result

    return call
