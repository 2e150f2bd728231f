"""The `fla-verify` command: the compiled program, with this Python for its Python kernels."""

import os
import sys

from . import _core


def main() -> None:
    os.environ.setdefault("FLA_VERIFY_PYTHON", sys.executable)
    os.execv(_core.program(), ["fla-verify", *sys.argv[1:]])


if __name__ == "__main__":
    main()
