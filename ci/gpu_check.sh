#!/usr/bin/env bash
# Runs on a GPU what CI can only compile. Arguments pick some of the steps. It installs nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
out=${OUT:-ci/records}
export PYTHONPATH="$PWD" XT_CACHE_DIR="${XT_CACHE_DIR-$PWD/.cache/executables}"
# Tests start processes of their own, which must find free GPU memory.
export XLA_PYTHON_CLIENT_PREALLOCATE=false

"$python" setup.py --quiet build_ext --inplace
"$python" -m xtensor doctor --require cuda
card=$("$python" -c 'import re, xtensor as xt; print(re.sub(r"\W+", "-", xt.devices("cuda")[0].name).lower())')
mkdir -p "$out" build

step_conformance() {
  "$python" -m xtensor conformance --device cpu --out build/cpu.xtr 2>build/cpu.log &
  "$python" -m xtensor conformance --device cuda --out "$out/$card.xtr" && wait $! &&
    "$python" -m xtensor diff build/cpu.xtr "$out/$card.xtr"
}

step_test() {
  XT_DEVICE=cuda REQUIRE_MARKS=gpu "$python" -m pytest -q -n auto --maxprocesses 16 --dist worksteal \
    -m "not cuda_compile" ${PYTEST_ARGS:-}
}

step_examples() (
  export XT_DEVICE=cuda
  rm -rf build/gpt2-run
  "$python" examples/digits.py &&
    "$python" examples/digits_cnn.py &&
    "$python" -m examples.gpt2 check --model "${GPT2:-random}" &&
    "$python" -m examples.gpt2 generate --model "${GPT2:-random}" &&
    "$python" -m examples.gpt2 finetune README.md --model "${GPT2:-random}" --bfloat16 --steps 30 --out build/gpt2-run
)

step_bench() {
  "$python" -m benchmarks --device cuda --rounds "${ROUNDS:-1}" --out "$out/$card.json" --chart "$out/$card.svg" \
    ${BENCH_ARGS:-}
}

failed=()
for step in ${@:-conformance test examples bench}; do
  echo "== $step on $card, at $SECONDS s"
  "step_$step" || failed+=("$step")
done
if ((${#failed[@]})); then
  echo "== failed: ${failed[*]}"
  exit 1
fi
