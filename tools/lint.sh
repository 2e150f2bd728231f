#!/usr/bin/env bash
# Runs clang-format, clang-tidy and ruff on all code, and mypy on the Python source. It needs build/ as
# tools/test.sh leaves it. clang-tidy reads the CUDA kernels through their CPU emulation.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source tools/scripts/common.sh

LLVM=22  # releases format differently, so one is pinned
install_packages clang-format-$LLVM clang-tidy-$LLVM libomp-$LLVM-dev
use_python lint

git ls-files -z '*.h' '*.c' '*.cc' '*.cu' '*.cuh' | xargs -0 clang-format-$LLVM --dry-run --Werror
ruff format --check .
ruff check .
PYTHONPATH=build/python python -m nanobind.stubgen -q -m fla_verify._core -o tools/python/fla_verify/_core.pyi
mypy

# Everything in the build's own list that a host compiler reads. Most entries are batches of files.
python - <<'PY' | xargs -P "$(nproc)" -n 1 clang-tidy-$LLVM -p build --quiet --config-file=.clang-tidy \
  --extra-arg={-Wno-unknown-warning-option,-Wno-ignored-optimization-argument,-Qunused-arguments}
import json, os
files = {entry["file"] for entry in json.load(open("build/compile_commands.json"))}
print(*sorted(f for f in files if f.startswith(os.getcwd()) and "/_deps/" not in f and not f.endswith(".cu")))
PY
echo "lint: clean"
