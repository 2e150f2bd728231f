#!/usr/bin/env bash
# What a change under gpu/ must pass, on a GPU. A step that could not use one fails.
set -uo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=${FLA_VERIFY_BUILD:-$root/build}
ptx_plugin=${FLA_VERIFY_PTX_BUILD:-$root/build-ptx}/lib/libfla_verify_cuda.so
program=$build/bin/fla-verify
export FLA_VERIFY_LARGE=0  # only the step `check` draws large cases
STEPS=(check library regressions large fuzz models python portable memcheck racecheck)

usage() {
  [ $# -eq 0 ] || echo "error: $1"
  cat <<EOF
usage: tools/gpu-gate.sh [--steps STEP,...] [--seed N] [--impl I] OUT [CASES [OP...]]

  OUT      the folder for each step's log and report
  CASES    fuzz cases for each operator; 3000 by default
  OP       only these operators, in all steps but library and python
  --seed   of the fuzz run; a fresh one by default
  --impl   cuda by default; any other only tries this script out

  check        the fixed suite
  library      the kernel library's tests, and the verifier's that need a GPU
  regressions  the cases in gpu/testing/regressions.txt
  large        the cases in gpu/testing/large.txt, which fill the GPU
  fuzz         random cases
  models       the fixed suite at the shapes of each --model
  python       fla_verify.ops and the PyTorch adapter, with the python3 on the PATH; it needs pytest
  portable     the fixed suite and random cases on the portable code, through PTX and in 99 KB of shared memory;
               it needs the plugin of a second build, with FLA_VERIFY_CUDA_ARCHITECTURES=ptx
  memcheck, racecheck   compute-sanitizer on the cases in gpu/testing/ragged/, cuts.txt and filling.txt

FLA_VERIFY_BUILD and FLA_VERIFY_PTX_BUILD name the two build folders, which are build and build-ptx by default.
Leave the machine to the gate: most steps use every core.
EOF
}
refuse() { usage "$1" >&2 && exit 2; }
among() { [[ " ${*:2} " == *" $1 "* ]]; }

steps=("${STEPS[@]}") seed=() implementation=cuda
while [[ ${1:-} == -* ]]; do
  among "$1" -h --help && usage && exit 0
  among "$1" --steps --seed --impl || refuse "there is no option $1."
  [ -n "${2:-}" ] || refuse "$1 needs a value."
  case $1 in
    --steps) IFS=, read -ra steps <<<"$2" ;;
    --seed) seed=(--seed "$2") ;;
    --impl) implementation=$2 ;;
  esac
  shift 2
done
[ $# -gt 0 ] || refuse "OUT is missing."
out=$1 cases=${2:-3000} operators=("${@:3}")
[[ $cases =~ ^[0-9]+$ ]] || refuse "CASES is '$cases', not a number. Options go before OUT."
for step in "${steps[@]}"; do among "$step" "${STEPS[@]}" || refuse "there is no step '$step'."; done
known=$(grep -ho '^[a-z_]\+' "$root"/gpu/testing/ragged/*.txt | sort -u | xargs)
for op in "${operators[@]}"; do among "$op" "$known" || refuse "OP is '$op'. Choose from: $known."; done
mkdir -p "$out" || exit 2

failed=()
run() {
  local log=$out/$1.log start=$SECONDS verdict=ok
  if ! "${@:2}" >"$log" 2>&1 || grep -q 'no GPU$' "$log"; then verdict=FAILED && failed+=("$1"); fi
  echo "$verdict  $1 ($((SECONDS - start)) s): $(tail -n 1 "$log")"
}
verify() { run "$1" "$program" "${@:2}" --impl "$implementation" --json "$out/$1.json"; }
wanted() { [ ${#operators[@]} -eq 0 ] || among "$1" "${operators[@]}"; }

# check_lines NAME FLAGS FILE...
check_lines() {
  local line flags lines=()
  read -ra flags <<<"$2"
  while read -r line; do
    ! wanted "${line%% *}" || lines+=(--case "$line")
  done < <(grep -hv '^#\|^$' "${@:3}")
  if [ ${#lines[@]} -gt 0 ]; then verify "$1" check "${flags[@]}" "${lines[@]}"; else echo "none  $1: no case"; fi
}

step_library() {
  run library "$build/tests/gpu_cuda_test"
  run memory "$build/tests/verify_execute_test" --gtest_filter='*Gpu*:-*Timing*'
  run timing "$build/tests/verify_execute_test" --gtest_filter='*Timing*Gpu*'
  run mutants "$build/tests/fuzz_test" --gtest_filter='*Cuda*'
}

# One name for each different set of shapes.
step_models() {
  local models name op
  models=$("$program" list models | sed -nE 's/^ +([^ ,]+)(, [^ ]+)* +([a-z_]+ H=.*)/\1 \3/p' | sort -u -k 2)
  [ -n "$models" ] || run models false
  while read -r name op _; do
    [ -z "$name" ] || ! wanted "$op" || verify "model-$name" check --model "$name" --jobs 0 </dev/null
  done <<<"$models"
}

# The driver takes up to a minute to assemble a kernel's PTX, at its first launch. CUDA_FORCE_PTX_JIT
# would need no second build, but every worker would then assemble everything anew.
step_portable() {
  local -x FLA_VERIFY_SHARED_KB=99
  local implementation=${implementation/#cuda/$ptx_plugin}
  verify portable-check check "${operators[@]}" --jobs 0 --timeout 300s
  verify portable-fuzz fuzz "${operators[@]}" --cases "$cases" "${seed[@]}" --jobs 0 --no-memory --timeout 300s
}

step_sanitizer() {
  local flags="--sanitizer-tool $1 --laws none --no-shrink --jobs 4 --timeout 300s"
  check_lines "$1" "$flags" "$root"/gpu/testing/ragged/*.txt
  implementation=${implementation%%:*}:chunk check_lines "$1-cuts" "$flags" "$root/gpu/testing/cuts.txt"
  FLA_VERIFY_MULTIPROCESSORS=4 check_lines "$1-filling" "$flags" "$root/gpu/testing/filling.txt"
}

step_python() {
  local parallel=()
  ! python3 -c 'import xdist' 2>/dev/null || parallel=(-n 4)
  run python python3 -m pytest -q -p no:cacheprovider -o "pythonpath=$(realpath "$build")/python" "${parallel[@]}" \
    "$root"/tools/python/tests/test_{ops,decode,serve,rules,like_fla,torch,kernel_digits}.py \
    -k 'not emulated and (cuda or not test_torch)'
  if grep -q '^SKIPPED' "$out/python.log" && ! among python "${failed[@]}"; then
    echo "FAILED  python: tests were skipped" && failed+=(python)
  fi
}

for step in "${steps[@]}"; do
  case $step in
    check) verify check check "${operators[@]}" --jobs 0 --large 10s ;;
    regressions) check_lines regressions "" "$root/gpu/testing/regressions.txt" ;;
    large) check_lines large "--jobs 0 --laws none --no-shrink" "$root/gpu/testing/large.txt" ;;
    fuzz) verify fuzz fuzz "${operators[@]}" --cases "$cases" "${seed[@]}" --jobs 0 --no-memory ;;
    *check) step_sanitizer "$step" ;;
    *) "step_$step" ;;
  esac
done
[ ${#failed[@]} -eq 0 ] || { echo "FAILED: ${failed[*]}. The logs are in $out." && exit 1; }
echo "Passed on $implementation: ${steps[*]}."
