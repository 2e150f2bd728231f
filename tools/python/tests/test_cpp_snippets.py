"""The manual's C++ blocks must get through the compiler's front end, with the flags of the build."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
KERNEL_PAGES = [ROOT / "docs/kernels.md", *sorted((ROOT / "docs/kernels").glob("*.md"))]

# What the kernel pages' fragments take for granted.
HEADERS = re.findall(r"^\| `(gpu/\S+?/)(\S+\.h)`(?:, `(\S+\.h)`)?", KERNEL_PAGES[0].read_text(), re.MULTILINE)
TENSORS = """q, k, v, w, w1, w2, g, beta, o, z, L, M, o_new, L_new, lse, A, A_inv, raw_gates, logits, pool,
    A_log, dt_bias, slots, k_cache, v_cache, g_cache, lengths, d_o, dq, dk, dv, dw, dg, dbeta, dA_inv,
    offsets, accepted"""
SURROUNDINGS = f"""
fla_verify::gpu::Workspace workspace, states, scratch;
fla_verify::gpu::Stream stream;
int64_t B, T, H, HV, K, V;
void* my_allocator(size_t);
Given {TENSORS};
"""


def blocks(page):
    return re.findall(r"^```cpp *(?:file=(\S+))?\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def compiles(built, tmp_path):
    entries = json.loads(built("compile_commands.json").read_text())

    def check(source, like):
        entry = next((entry for entry in entries if entry["file"].endswith(like)), None)
        if entry is None:
            pytest.skip(f"this build has no {like}")
        words = shlex.split(entry["command"])
        command = [*words[: words.index("-o")], "-fsyntax-only", "-w", f"-I{tmp_path}", "-xc++", "-"]
        finished = subprocess.run(
            command, input=source, cwd=entry["directory"], capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stderr

    return check


@pytest.mark.parametrize("page", [page for page in KERNEL_PAGES if blocks(page)], ids=lambda page: page.stem)
def test_the_kernel_pages(compiles, page):
    body = "\n".join(text for _, text in blocks(page))
    includes = re.findall(r"^#include.*\n", body, re.MULTILINE) or [
        f'#include "{folder}{name}"\n' for folder, *names in HEADERS for name in names if name
    ]
    given = "void*" if "are void* to device memory" in body else "fla_verify::gpu::Output"
    body = re.sub(r"^#include.*\n", "", body, flags=re.MULTILINE)
    source = f"{''.join(includes)}using Given = {given};{SURROUNDINGS}void example() {{\n{body}}}\n"
    compiles(source, like="gpu/core/check.cc")


def test_the_example_operator(compiles, tmp_path):
    (_, own), *files = blocks(ROOT / "docs/adding-an-operator.md")
    compiles(own, like="fuzz/own_operators_test.cc")
    for name, text in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert len(files) == 4
    compiles("".join(f'#include "{name}"\n' for name, _ in files), like="reference/registry.cc")


def test_the_googletest_example(compiles):
    ((_, text),) = blocks(ROOT / "docs/install.md")
    compiles(text, like="fuzz/generators/stream_test.cc")
