import os
import subprocess
import sys
from pathlib import Path

import fla_verify
import pytest

# Large cases take ten seconds a run, so only the tests that are about them ask for them.
os.environ["FLA_VERIFY_LARGE"] = "0"


@pytest.fixture
def program():
    """Runs the fla-verify command, with this Python for its Python kernels."""

    def run(*words, cwd=None):
        main = f"import sys; sys.path.insert(0, {str(Path(fla_verify.__file__).parents[1])!r}); "
        main += "from fla_verify.__main__ import main; main()"
        return subprocess.run(
            [sys.executable, "-c", main, *map(str, words)], capture_output=True, text=True, cwd=cwd
        )

    return run


@pytest.fixture
def built():
    """The path of a file in the build tree that holds the package."""

    def find(name):
        path = Path(fla_verify.__file__).parents[2] / name
        if not path.exists():
            pytest.skip(f"{path} is not built")
        return path

    return find
