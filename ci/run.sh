#!/usr/bin/env bash
# Everything that CI checks without a GPU. Arguments pick some of the jobs.
set -euo pipefail
cd "$(dirname "$0")/.."

OLDEST=.venv-oldest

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

# With every peer, and the CUDA compiler.
job_oldest() {
  PEERS="jax==0.10.2 torch==2.13.0 jax-cuda13-plugin==0.10.2" REQUIRE_MARKS=jax,torch,cuda_compile \
    in_oldest test test-long EXTRAS=,peers,cuda-compile
}

# Less the two slowest files, which test rules of the front end and not jaxlib.
job_newest() {
  local version=${JAXLIB:-0.12.1}
  REQUIRE_MARKS=jax make test VENV=".venv-$version" PYTHON="$(python_of 3.12)" PINS="jaxlib==$version jax==$version" \
    PYTEST_ARGS="--ignore tests/transforms/test_every_op.py --ignore tests/core/test_promotion.py"
}

job_demo() {
  in_oldest demo
}

job_conformance() {
  in_oldest $OLDEST/installed-demo
  PATH="$PWD/$OLDEST/bin:$PATH" ci/conformance.sh
}

job_install() {
  ci/install_check.sh "$(python_of 3.11)" "$(python_of 3.12)"
}

if (($# == 0)); then
  job_install &  # beside the other installs, each of which keeps one core busy
  installing=$!
fi
for job in ${@:-lint oldest newest demo conformance}; do
  echo "== $job, at $SECONDS s"
  "job_$job"
done
[[ -z ${installing:-} ]] || wait "$installing"
echo "== passed, in $SECONDS s"
