#!/usr/bin/env bash
# Installs the packages that are missing (Debian or Ubuntu), builds into build/, and runs fla-verify with the
# given arguments. The CUDA kernels are built when nvcc is found; the toolkit is not installed here.
#
#   tools/setup.sh fuzz --budget 30s
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$root/tools/scripts/common.sh"

install_packages "${BUILD_PACKAGES[@]}"
(cd "$root" && cmake --preset default >/dev/null && cmake --build build --target programs) >&2
[ $# -eq 0 ] || exec "$root/build/bin/fla-verify" "$@"
