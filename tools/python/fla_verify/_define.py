"""An operator from a PyTorch function. docs/define.md is the reference."""

import contextlib
import dataclasses
import json
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _core
from ._description import describe

_BUILT_IN = _core.operators()


class Definition:
    """What `define` returns. It stands for an operator's name in `check`, `fuzz` and `declare`."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        returns: object,
        backward: bool,
        keywords: dict[str, Any],
    ) -> None:
        from ._noise import Runs  # these import torch
        from ._probe import complete
        from ._reference import Reference

        self.name = name
        self._description = describe(function, name, returns, backward, keywords)
        with self.registered():  # which checks the names
            self._reference = Reference(function, self._description)
        complete(self._reference)
        self._runs = Runs(self._reference)
        self.evaluate = self._runs.evaluate

    def exact(self, arguments: dict[str, Any]) -> Any:
        """What `oracle` returns. The operator must be registered."""
        return self._reference.in_float64(arguments)

    @property
    def spec(self) -> str:
        return json.dumps(dataclasses.asdict(self._description))

    def __repr__(self) -> str:
        return f"<fla_verify.Definition: {self.name}>"

    @contextlib.contextmanager
    def registered(self) -> Iterator[None]:
        """Only for a while, so that a name can be defined again, or be a built-in operator's."""
        earlier = _core.operators()
        try:
            _core.add_defined_operator(self.spec)
            yield
        finally:
            _core.restore_operators(earlier)

    @contextlib.contextmanager
    def served(self) -> Iterator[dict[str, str]]:
        """Evaluates calls for the processes that have the environment which this yields."""
        threads: list[threading.Thread] = []

        def start(work: Callable[..., None], *args: Any) -> None:
            threads.append(thread := threading.Thread(target=work, args=args, daemon=True))
            thread.start()

        def answer(connection: socket.socket) -> None:
            with connection:
                connection.setblocking(True)
                _core.serve_reference(connection.fileno(), lambda: self)

        def accept() -> None:
            with contextlib.suppress(OSError):  # the listener was shut down
                while True:
                    start(answer, listener.accept()[0])

        # A socket's path has at most 107 bytes, which one under $TMPDIR might exceed.
        with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.setblocking(True)
            listener.bind(f"{folder}/reference")
            listener.listen()
            start(accept)
            try:
                _core.keep_freed_memory(True)
                with self.registered():
                    yield {"FLA_VERIFY_DEFINED": json.dumps([[self.spec, f"socket:{folder}/reference"]])}
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                self._runs.forget()
                _core.keep_freed_memory(False)
        for thread in threads:
            thread.join()


def _name_of(reference: Callable[..., Any]) -> str:
    name = str(getattr(getattr(reference, "func", reference), "__name__", ""))
    taken = any(name in (op.name, *op.aliases) for op in _BUILT_IN)
    return "unnamed" if not (name.isidentifier() and name.isascii()) else f"my_{name}" if taken else name


def define(
    reference: Callable[..., Any],
    /,
    *,
    returns: str | Mapping[str, str],
    name: str | None = None,
    backward: bool = True,
    **described: Any,
) -> Definition:
    """Makes a naive PyTorch function the definition of an operator.

        op = fla_verify.define(rms_norm, x="B T D", weight="D", eps=[1e-6, 1e-3], returns="B T D")

    Each keyword gives a tensor's axes and role, an option's values, or the sizes that an axis may have.
    """
    return Definition(reference, name or _name_of(reference), returns, backward, described)
