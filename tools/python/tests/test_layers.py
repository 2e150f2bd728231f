"""CMake keeps the layers apart. This covers the folders inside a layer too."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_no_folders_include_each_other():
    includes = defaultdict(set)
    for top in ("reference", "verify", "fuzz", "tools"):
        for file in [*(ROOT / top).rglob("*.h"), *(ROOT / top).rglob("*.cc")]:
            folder = file.parent.relative_to(ROOT)
            if file.name.endswith("_test.cc") or {"testing", "tests"} & set(folder.parts):
                continue
            includes[str(folder)] |= set(re.findall(r'#include "(.+)/', file.read_text())) - {str(folder)}
    order = list(graphlib.TopologicalSorter(includes).static_order())  # raises CycleError, naming the folders
    assert order.index("reference/tensor") < order.index("verify/check") < order.index("fuzz")
