"""Two shortcuts that make a loop over tokens several times faster, and change none of its results.

A dispatch mode costs more than a token's arithmetic, so only a call whose result is too narrow goes through
it. And the backward of x[:, t] fills a tensor as large as x, so one that is indexed often is taken apart.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._modes import WIDER

_OFTEN = 4
_ALL = slice(None)
_BASIC = {int, slice, type(None), type(...)}


@contextlib.contextmanager
def dispatching(enabled: bool) -> Iterator[None]:
    """A mode that is switched off still keeps torch.compile from compiling the reference."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.Python, not enabled), exclude(keys.PythonTLSSnapshot, not enabled):
        yield


@dataclass
class _Indexed:
    tensor: Tensor  # held, so that its id stays its own
    uses: int = 0
    parts: tuple[Tensor, ...] = ()


class Shortcuts(TorchFunctionMode):
    """Use it inside one of the modes of _modes.py."""

    def __init__(self) -> None:
        super().__init__()
        self._indexed: dict[tuple[int, int], _Indexed] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].requires_grad and torch.is_grad_enabled():
            return self._index(args[0], args[1] if type(args[1]) is tuple else args[1:])
        result = func(*args, **kwargs) if kwargs else func(*args)
        if type(result) is Tensor and result.dtype in WIDER:
            with dispatching(True):
                return func(*args, **(kwargs or {}))
        return result

    def _index(self, x: Tensor, index: tuple[Any, ...]) -> Tensor:
        if x._version or not _BASIC.issuperset(map(type, index)):
            return x[index]
        axis = 0
        for position, item in enumerate(index):
            if type(item) is int:
                x = self._select(x, axis, item)
            elif item is ...:
                axis = x.ndim - sum(later is not None for later in index[position + 1 :])
            elif item == _ALL:
                axis += 1
            else:
                return x[(_ALL,) * axis + index[position:]]
        return x

    def _select(self, x: Tensor, axis: int, position: int) -> Tensor:
        if (indexed := self._indexed.get((id(x), axis))) is None:
            indexed = self._indexed[id(x), axis] = _Indexed(x)
        indexed.uses += 1
        if indexed.uses == _OFTEN:
            indexed.parts = x.unbind(axis)
        return indexed.parts[position] if indexed.parts else x.select(axis, position)
