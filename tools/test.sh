#!/usr/bin/env bash
# Installs what the tests need, builds everything and runs them. Tests that need a GPU show as skipped without
# one. With --all it also installs PyTorch, JAX, transformers, Ray and Chromium, whose tests otherwise skip.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source tools/scripts/common.sh

install_packages "${BUILD_PACKAGES[@]}"
use_python test
case "${1:-}" in
  "") ;;
  --all)
    install_packages chromium
    use_python frameworks
    ;;
  *) echo "usage: tools/test.sh [--all]" >&2 && exit 2 ;;
esac

cmake --preset default -DPython_EXECUTABLE="$VENV/bin/python" >/dev/null
cmake --build build -j "$(nproc)"

# Tests run side by side, so each keeps to one thread unless it asks for more.
cores=$(nproc)  # which the next line would lower
export OMP_NUM_THREADS=1
ctest --preset default -j "$cores"
python -m pytest -q -n "$cores"
