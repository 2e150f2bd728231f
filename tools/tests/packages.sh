#!/usr/bin/env bash
# Tests what users install, from outside the source tree. Build into build/ first: it is what `cmake --install`
# installs, and ccache hands its objects to the wheels.
#
#   tools/tests/packages.sh [cmake] [python] [wheel] [git]     all by default; git tests the last commit
#   CUDA=ON tools/tests/packages.sh wheel                      with the CUDA kernels
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH LD_LIBRARY_PATH FLA_VERIFY_PYTHON
export FLA_VERIFY_LARGE=0 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-$(nproc)}

cached() { sed -n "s/^$1:[A-Z]*=//p" "$root/build/CMakeCache.txt"; }
fail() { echo "error: $*" >&2 && exit 1; }
quietly() { "$@" >"$work/log" 2>&1 || { tail -n 100 "$work/log" >&2 && fail "$* failed"; }; }

python=$(cached _Python_EXECUTABLE)
python=${python:-python3}

# With the main build's compilers and flags, in a folder as deep as build/, ccache has seen these compilations.
CC=$(cached CMAKE_C_COMPILER) CXX=$(cached CMAKE_CXX_COMPILER)
export CC CXX
pip_settings=(-C build-dir=build-wheel -C "cmake.define.FLA_VERIFY_CUDA=${CUDA:-OFF}"
  -C "cmake.define.FLA_VERIFY_WERROR=$(cached FLA_VERIFY_WERROR)")

# The program passes a right kernel and fails a wrong one.
check_program() {
  quietly "$1" check --impl cpu --case 'gdn T=70 K=8 V=4'
  local code=0
  "$1" check --impl mutant:carry-decay --no-shrink --case 'gdn T=130 K=8 V=4 gate=weak' >/dev/null 2>&1 || code=$?
  [ $code -eq 1 ] || fail "$1 exits with $code on a mutant"
}

# Nothing needs AVX but the second oracle, and the loader picks by the processor. The CUDA runtime picks for itself.
check_instruction_sets() {
  [ "$(uname -m)" = x86_64 ] || return 0
  local file vectorised=$1/lib/glibc-hwcaps/x86-64-v3/libfla_reference.so
  uses_avx() { [ "$(objdump -d "$1" | grep -c '%ymm')" -gt 0 ]; }
  uses_avx "$vectorised" || fail "$vectorised is not vectorised"
  while read -r file; do
    ! uses_avx "$file" || fail "$file needs AVX"
  done < <(find "$1" -name glibc-hwcaps -prune -o \( -name fla-verify -o -name 'libfla_*.so' -o -name '_core*.so' \) \
    ! -name '*cuda*' -print)
  if grep -qw avx2 /proc/cpuinfo; then
    [[ $(ldd "$1/bin/fla-verify") == *x86-64-v3/libfla_reference* ]] || fail "the vectorised oracle is not loaded"
  fi
  (
    export GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX2
    [[ $(ldd "$1/bin/fla-verify") != *x86-64-v3/libfla_reference* ]] || fail "the baseline oracle is not loaded"
    check_program "$1/bin/fla-verify"
  )
}

# $1 is a virtual environment that has the package.
check_environment() {
  local package outside
  package=$("$1/bin/python" -c 'import fla_verify; print(fla_verify.__path__[0])')
  outside=$(ldd "$package"/{bin/fla-verify,_core*.so,lib/libfla_*.so} | grep '=>' | grep -vF "=> $package/" |
    grep -vE 'lib(c|m|z|bz2|crypto|dl|rt|pthread|stdc\+\+|gcc_s)\.so' || true)
  [ -z "$outside" ] || fail "the wheel depends on: $outside"
  [ "${CUDA:-OFF}" = OFF ] || [ -f "$package/lib/libfla_verify_cuda.so" ] || fail "the wheel has no CUDA kernels"
  check_program "$1/bin/fla-verify"
  check_instruction_sets "$package"

  cat >my_kernel.py <<'PYTHON'
import numpy as np

def attend(q, k, v, scale):
    return np.einsum("bihk,bjhk,ij,bjhv->bihv", q * scale, k, np.tri(q.shape[1], dtype=q.dtype), v)
PYTHON
  local line='simple_gla T=9 K=8 V=4 dtype=fp32 without=g,initial_state,dfinal_state output_final_state=false'
  quietly "$1/bin/fla-verify" check --impl my_kernel.py:attend --forward-only --case "$line"
  quietly "$1/bin/python" -c 'import fla_verify; fla_verify.check("gla", "cpu", T=3, K=4, V=4).assert_ok()'
}

test_cmake() {
  quietly cmake --install "$root/build" --prefix "$work/first"
  mv first prefix
  check_program prefix/bin/fla-verify
  check_instruction_sets "$work/prefix"
  cp -r "$root/tools/tests/consumer" consumer
  cp "$root/verify/plugin/example/gated_delta_rule.c" consumer
  quietly cmake -S consumer -B consumer/build -G Ninja -DCMAKE_PREFIX_PATH="$work/prefix"
  quietly cmake --build consumer/build
  quietly ctest --test-dir consumer/build --output-on-failure --no-tests=error
  if [ -f "$root/build/lib/libfla_kernels.a" ]; then
    [ -x consumer/build/use_kernels ] || fail "fla_verify::kernels was not found"
    ! ldd consumer/build/use_kernels | grep -E 'fla_|python' || fail "the kernel library does not stand alone"
  fi
}

# Configuring again with another Python changes the package's.
test_python() {
  local name
  for name in one another; do
    "$python" -m venv --without-pip "$name"
    PYTHONPATH=$("$python" -c 'import nanobind; print(nanobind.__path__[0])')/.. quietly \
      cmake -S "$root" -B configured -DFLA_VERIFY_{CUDA,TESTS}=OFF -DPython_EXECUTABLE="$work/$name/bin/python"
  done
  ! grep -F "$work/one/" configured/CMakeCache.txt || fail "the first Python is still in use"
}

test_wheel() {
  "$python" -m venv from-wheel
  rm -rf "$root/build-wheel"
  quietly from-wheel/bin/pip wheel --no-deps --wheel-dir dist "${pip_settings[@]}" "$root"
  rm -rf "$root/build-wheel"
  quietly from-wheel/bin/pip install --no-compile dist/*.whl
  check_environment "$work/from-wheel"
}

test_git() {
  "$python" -m venv from-git
  mkdir clone
  TMPDIR=$work/clone CCACHE_BASEDIR=$work/clone \
    quietly from-git/bin/pip install --no-compile "${pip_settings[@]}" "git+file://$root@$(git -C "$root" rev-parse HEAD)"
  check_environment "$work/from-git"
}

[ $# -gt 0 ] || set -- cmake python wheel git
for way in "$@"; do
  [[ $way =~ ^(cmake|python|wheel|git)$ ]] || fail "'$way' is not one of cmake, python, wheel and git"
  start=$SECONDS
  "test_$way"
  echo "$way: passed in $((SECONDS - start)) s"
done
