"""The processes on which a context-parallel function is judged.

This process starts a launcher, which imports PyTorch once and forks the ranks, again after each crash. The
launcher runs none of the user's code. It ends the ranks when its socket closes, however this process ends.
"""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from . import _core
from ._errors import Crashed, TimedOut, Unavailable

_START_SECONDS = 170  # less than the verifier gives a worker
_GRACE_SECONDS = 0.5  # for the other ranks to report, once one has failed
_MOST_FILES = 250
_START, _END = b"s", b"e"

# This package may have come from a folder that is not on the path, as in a worker.
_LAUNCHER = """
import sys
sys.path.insert(0, sys.argv.pop())
import fla_verify
del sys.path[0]
from fla_verify._rank import main
main()
"""

BUSY = b""  # a rank's message while it compiles. Any other is a pickled result or exception.


def _describe_end(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}"


def _listed(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


class Ranks:
    """Each rank is first given `setup`, and then answers requests: see _rank.py."""

    def __init__(self, count: int, setup: bytes) -> None:
        self._count, self._setup = count, setup
        self._connections: list[Connection] = []
        self._control, theirs = socket.socketpair()
        self._control.setblocking(True)
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the launcher must not start CUDA, which forks cannot use
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        with theirs:
            self._launcher = subprocess.Popen(
                [sys.executable, "-u", "-c", _LAUNCHER, os.path.dirname(os.path.dirname(__file__))],
                stdin=theirs.fileno(),
                env=environment,
                start_new_session=True,  # so that it outlives a worker that is killed, and reaps the ranks
            )

    def close(self) -> None:
        self._control.close()
        self._launcher.wait()
        for connection in self._connections:
            connection.close()

    def start(self) -> None:
        """Does nothing while the ranks run."""
        if self._connections:
            return
        pairs = [socket.socketpair() for _ in range(self._count)]
        for pair in pairs:
            for end in pair:
                end.setblocking(True)
        self._connections = [Connection(ours.detach()) for ours, _ in pairs]
        with contextlib.suppress(OSError):  # the ranks are then found to be gone
            socket.send_fds(self._control, [_START], [theirs.fileno() for _, theirs in pairs])
        for _, theirs in pairs:
            theirs.close()
        try:
            self._ask([self._setup] * self._count, _START_SECONDS, starting=True)
        except BaseException:
            self._end()
            raise

    def ask(self, requests: Sequence[object], seconds: float | None) -> list[Any]:
        """Each rank's answer to its own request. Raises what the first rank to fail raised."""
        self.start()
        return self._ask([pickle.dumps(request) for request in requests], seconds)

    def _end(self) -> list[int]:
        """Returns the ranks' exit codes."""
        connections, self._connections = self._connections, []
        try:
            self._control.sendall(_END)
            codes: list[int] = json.loads(self._control.recv(4096))
        except (OSError, ValueError):
            raise Unavailable(f"the ranks' launcher {_describe_end(self._launcher.wait())}") from None
        finally:
            for connection in connections:
                connection.close()
        return codes

    def _ask(self, messages: list[bytes], seconds: float | None, starting: bool = False) -> list[Any]:
        for connection, message in zip(self._connections, messages, strict=True):
            with contextlib.suppress(OSError):
                connection.send_bytes(message)
        waiting = {connection: rank for rank, connection in enumerate(self._connections)}
        answers: dict[int, Any] = {}
        errors: list[Exception] = []
        deadline = time.monotonic() + (seconds or float("inf"))
        while waiting and (left := deadline - time.monotonic()) > 0:
            if starting:
                _core.report_progress()
            ready: list[Any] = wait(waiting, min(left, 1))
            for connection in ready:
                try:
                    message = connection.recv_bytes()
                except (EOFError, OSError):
                    rank = waiting[connection]
                    raise Crashed(f"rank {rank} {_describe_end(self._end()[rank])}") from None
                if message == BUSY:
                    _core.report_progress()
                    deadline = deadline if errors else time.monotonic() + (seconds or float("inf"))
                    continue
                answer = answers[waiting.pop(connection)] = pickle.loads(message)
                if isinstance(answer, Exception):
                    deadline = deadline if errors else time.monotonic() + _GRACE_SECONDS
                    errors.append(answer)
        if waiting or 0 < len(errors) < self._count:  # some may be in the middle of an exchange
            self._end()
        if errors:
            raise errors[0]
        if waiting:
            raise TimedOut(f"no answer from {_listed(list(waiting.values()))} within {seconds:.3g} s")
        return [answers[rank] for rank in range(self._count)]


Serve = Callable[
    [Connection, int, int, str], None
]  # given its rank, the number of ranks and their file store


def _become_rank(serve: Serve, files: list[int], rank: int, folder: str) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        for other in files[:rank] + files[rank + 1 :]:
            os.close(other)
        os.set_inheritable(files[rank], False)
        serve(Connection(files[rank]), rank, len(files), os.path.join(folder, "store"))
    finally:
        os._exit(1)


def _reap(process: int) -> int:
    """Ends a rank, with whatever it has started."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            kill(process, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def launch(serve: Serve) -> NoReturn:
    """The launcher's whole life."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    control = socket.socket(fileno=sys.stdin.fileno())
    with contextlib.suppress(OSError):
        while (received := socket.recv_fds(control, 1, _MOST_FILES))[0]:
            files, processes = list(received[1]), []
            with tempfile.TemporaryDirectory(prefix="fla-verify-") as folder:
                try:
                    for rank in range(len(files)):
                        processes.append(os.fork() or _become_rank(serve, files, rank, folder))
                    for file in files:
                        os.close(file)
                    if files:
                        control.recv(1)
                finally:
                    codes = [_reap(process) for process in processes]
            control.sendall(json.dumps(codes).encode())
    os._exit(0)
