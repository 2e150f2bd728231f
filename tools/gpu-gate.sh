#!/usr/bin/env bash
# What a change under gpu/ must pass, on a GPU: the library's own tests, the fixed suite, fuzzing, and
# compute-sanitizer on small ragged cases. Reports go to the folder OUT.
#
#   tools/gpu-gate.sh OUT [CASES [OP...]]        CASES for each operator, 3000 by default
set -uo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=${FLA_VERIFY_BUILD:-$root/build}
out=${1:?usage: tools/gpu-gate.sh OUT [CASES [OP...]]}
cases=${2:-3000}
operators=("${@:3}")
mkdir -p "$out"

failed=0
step() {
  echo "== $1"
  "${@:2}" >"$out/$1.log" 2>&1 || { failed=1 && echo "FAILED: see $out/$1.log"; }
  tail -n 1 "$out/$1.log"
}
verify() { step "$1" "$build/bin/fla-verify" "${@:2}" --impl cuda --json "$out/$1.json"; }

verify check check "${operators[@]}" --jobs 0
step library "$build/tests/gpu_cuda_test"
verify fuzz fuzz "${operators[@]}" --cases "$cases" --jobs 0 --no-memory

ragged=()
while read -r line; do
  [ ${#operators[@]} -eq 0 ] || [[ " ${operators[*]} " == *" ${line%% *} "* ]] || continue
  ragged+=(--case "$line")
done < <(grep -hv '^#\|^$' "$root"/gpu/testing/ragged/*.txt)
for tool in memcheck racecheck; do
  verify $tool check --sanitizer-tool $tool --laws none --no-shrink "${ragged[@]}"
done
exit $failed
