import shutil
import subprocess
from pathlib import Path

import fla_verify
import pytest

PLUGIN = Path(__file__).parents[3] / "verify/plugin"


def test_the_example_builds_from_the_header_alone_and_passes(tmp_path):
    if not any(Path(root, "dlpack/dlpack.h").exists() for root in ("/usr/include", "/usr/local/include")):
        pytest.skip("DLPack's header is not installed")
    shutil.copy(PLUGIN / "fla_plugin.h", tmp_path)
    shutil.copy(PLUGIN / "example/gated_delta_rule.c", tmp_path)
    command = "cc -std=c99 -O2 -Wall -Werror -shared -fPIC -I . gated_delta_rule.c -o libexample.so -lm"
    subprocess.run(command.split(), cwd=tmp_path, check=True)

    report = fla_verify.check("gated_delta_rule", tmp_path / "libexample.so", K=12, V=20)
    report.assert_ok()
    assert sum(case["status"] == "pass" for case in report.cases) > 20
