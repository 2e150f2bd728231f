import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fla_verify"


def import_order(sources):
    """Raises CycleError for a circle. Imports inside functions count too."""
    graph = {name: set() for name in sources}
    for name, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.level:
                named = [node.module] if node.module else [alias.name for alias in node.names]
                graph[name] |= {n if n in sources or n == "_core" else "__init__" for n in named}
            elif isinstance(node, ast.Import | ast.ImportFrom):
                assert "fla_verify" not in ast.unparse(node), f"{name} must import its package relatively"
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_no_two_modules_import_each_other():
    order = import_order({path.stem: path.read_text() for path in PACKAGE.glob("*.py")})
    assert order.index("_errors") < order.index("_kernel") < order.index("__init__")


@pytest.mark.parametrize(
    "hidden", ["def f():\n    from .a import x", "from . import a", "from . import check"]
)
def test_a_circle_is_found_wherever_it_is_written(hidden):
    with pytest.raises(graphlib.CycleError):
        import_order({"__init__": "from .a import check", "a": "from .b import f", "b": hidden})
