"""Workers share Triton's cache on disk. One that needs a kernel which another is compiling waits for that."""

import contextlib
import fcntl
import functools
import importlib
import os
import zlib
from typing import Any


@functools.cache
def _lock_file() -> int:
    folder = importlib.import_module("triton.runtime.cache").FileCacheManager("fla-verify")
    return os.open(folder.lock_path, os.O_CREAT | os.O_WRONLY, 0o666)


def _lock(byte: int, operation: int) -> None:
    """Without the lock, a kernel is merely compiled twice."""
    with contextlib.suppress(OSError):
        fcntl.lockf(_lock_file(), operation, 1, byte)


def compile_each_kernel_once() -> None:
    """Each kernel has a byte of one file as its lock, which ends with its process. Call before any launch."""
    compiler: Any = importlib.import_module("triton.compiler")
    compile_now = compiler.compile

    def compile_in_turn(source: Any, *args: Any, **kwargs: Any) -> Any:
        name = source.hash() if hasattr(source, "hash") else source
        byte = zlib.crc32(f"{name} {kwargs.get('options')}".encode())
        _lock(byte, fcntl.LOCK_EX)
        try:
            return compile_now(source, *args, **kwargs)
        finally:
            _lock(byte, fcntl.LOCK_UN)

    compiler.compile = compile_in_turn
