"""Is this linear-attention kernel right?

    import fla_verify

    def test_my_kernel():
        fla_verify.check("gated_delta_rule", my_kernel).assert_ok()

docs/python.md is the reference. Importing this package imports no framework.
"""

import sys

# First, so that an environment with a C++ runtime of its own, as conda's are, gets that one and not the
# system's, which may be too old for its PyTorch.
import numpy  # noqa: F401

from ._errors import InputError, Unavailable, Unsupported

try:
    from ._core import version as __version__
except ImportError as error:
    raise ImportError(
        f"fla_verify's compiled part does not load in {sys.executable} (Python {sys.version.split()[0]}): "
        f"{error}. Install the package into this Python with `pip install`, or configure the build with "
        f"-DPython_EXECUTABLE={sys.executable}."
    ) from None

from ._api import Report, check, fuzz, oracle
from ._capture import capture
from ._declared import declare
from ._define import Definition, define
from ._propose import propose
from ._scenarios import scenarios

__all__ = [
    "Definition",
    "InputError",
    "Report",
    "Unavailable",
    "Unsupported",
    "__version__",
    "capture",
    "check",
    "declare",
    "define",
    "fuzz",
    "oracle",
    "propose",
    "scenarios",
]
