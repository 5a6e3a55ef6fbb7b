#!/usr/bin/env bash
# What CI checks without a GPU. With no argument, it runs the jobs that ci/needed_jobs.sh lists for this change.
# `all` runs every job, and other arguments name jobs.
set -euo pipefail
cd "$(dirname "$0")/.."

# Most of what is installed is never imported, so bytecode is written on first use.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE

OLDEST=.venv-oldest
OLDEST_PEERS="jax==0.10.2 torch==2.13.0 jax-cuda13-plugin==0.10.2"

python_of() {
  if command -v pyenv >/dev/null; then
    echo "$(pyenv prefix "$(pyenv latest "$1")")/bin/python"
  else
    echo "python$1"
  fi
}

in_oldest() {
  make VENV=$OLDEST PYTHON="$(python_of 3.11)" PINS="jaxlib==0.10.2 ${PEERS:-}" "$@"
}

job_lint() {
  in_oldest lint
}

# With every peer, and the CUDA compiler. The conformance job stands in for the two tests left out here: it holds every
# sample to the reference on the CPU, and compiles and runs it for CUDA in each float dtype, though without its checks.
job_oldest() {
  local repeated="test_every_sample_agrees or (sampled_ops and (float or complex))"
  PEERS="$OLDEST_PEERS" REQUIRE_MARKS=jax,jax_libraries,torch,cuda_compile,types \
    in_oldest test test-long EXTRAS=,peers,jax-libraries,cuda-compile,lint PYTEST_ARGS="-k 'not ($repeated)'"
}

in_version() {
  make VENV=".venv-$1" PYTHON="$(python_of 3.12)" "${@:2}"
}

# JAX's primitives change between its releases. What is left out here does not depend on them.
from_jax_in() {
  local left_out="tools or simulator or geometries or saves_memory or from_outside or container or compare_names"
  left_out+=" or rounds_a_sum"
  REQUIRE_MARKS=jax,jax_libraries in_version "$1" test-long PYTEST_ARGS="tests/from_jax -k 'not ($left_out)'"
}

# The newest jaxlib that has a CUDA plugin: the tests of what XLA compiles and runs, and a tenth of the rest.
job_newest() {
  local pins="PINS=jaxlib==0.12.1 jax==0.12.1 jax-cuda13-plugin==0.12.1"
  local of_xla="tests/pjrt tests/passes tests/simulator tests/numerics/test_cases.py tests/numerics/test_right_values.py"
  of_xla+=" tests/numerics/test_xla_faults.py tests/numerics/test_gpu_fusions.py tests/transforms/test_watching.py"
  REQUIRE_MARKS=jax,cuda_compile in_version 0.12.1 test "$pins" EXTRAS=,jax-libraries,cuda-compile \
    PYTEST_ARGS="-m '' -k 'not gpt2 and not saves_memory' $of_xla tests/sharding/test_exactness.py tests/export"
  in_version 0.12.1 test PYTEST_ARGS="--part 1/10"
  from_jax_in 0.12.1
  .venv-0.12.1/bin/xtensor conformance --dtypes float32,bfloat16 --out build/records/newest.xtr
  .venv-0.12.1/bin/python tests/reproducible/training.py
}

# The other versions that the package allows: what depends on jaxlib, and the promise.
job_others() {
  local of_the_promise="tests/numerics/test_cases.py tests/numerics/test_xla_faults.py tests/debug/test_checks.py"
  for version in 0.11.2 0.12.2; do
    in_version $version test "PINS=jaxlib==$version jax==$version" EXTRAS=,jax-libraries \
      PYTEST_ARGS="tests/pjrt $of_the_promise tests/core/test_dispatch.py tests/export"
    from_jax_in $version
    .venv-$version/bin/xtensor doctor
    .venv-$version/bin/python tests/reproducible/training.py
  done
  # This version's LLVM never finishes the step if its dropout keys are not stored. The example defers SIGTERM.
  timeout --signal KILL 300 .venv-0.11.2/bin/python -m examples.gpt2 finetune README.md --model random --bfloat16 --steps 1 \
    --out "$(mktemp -d)"
}

job_docs() {
  in_oldest docs
}

job_demo() {
  in_oldest demo
}

job_conformance() {
  PEERS=jax-cuda13-plugin==0.10.2 in_oldest $OLDEST/installed-cuda-compile
  PATH="$PWD/$OLDEST/bin:$PATH" ci/conformance.sh
}

# So that `make gpu-check` is never first tried on a GPU.
job_rehearsal() {
  PEERS="$OLDEST_PEERS" in_oldest $OLDEST/installed-test EXTRAS=,peers,jax-libraries,cuda-compile,lint
  for steps in "" "suite --part 2/2"; do
    $OLDEST/bin/python -m ci.gpu_check $steps --device cpu --small --patience 5 --out build/rehearsal
  done
}

job_install() {
  ci/install_check.sh "$(python_of 3.11)" "$(python_of 3.12)"
}

case "$*" in
  "") jobs=$(ci/needed_jobs.sh) ;;
  all) jobs=$(ci/needed_jobs.sh --all) ;;
  *) jobs=$* ;;
esac
echo "== jobs:" $jobs

for job in $jobs; do
  echo "== $job, at $SECONDS s"
  if [[ $job == install ]]; then
    job_install &  # beside the other jobs' installs, each of which keeps one core busy
    installing=$!
  else
    "job_$job"
  fi
done
[[ -z ${installing:-} ]] || wait "$installing"
echo "== passed, in $SECONDS s"
