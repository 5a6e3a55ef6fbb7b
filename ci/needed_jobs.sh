#!/usr/bin/env bash
# Lists the jobs of ci/run.sh that a change needs, or with `--all`, every job.
#
# The jobs that always run make each assertion once. The others repeat assertions on another jaxlib or another kind of
# install, so they run only when their files have changed since the commit $CI_BASE. By default, that is where the
# branch left its upstream, or else the parent commit. If the base is not in this clone, every job runs.
set -euo pipefail

BUILD="pyproject.toml setup.py MANIFEST.in Makefile ci/run.sh ci/needed_jobs.sh"
OF_JAXLIB="native xtensor/_pjrt xtensor/_from_jax lowering/fast_math.py tests/pjrt tests/from_jax"
OF_XLA="lowering xtensor/_export xtensor/_simulator tests/passes tests/simulator tests/numerics tests/export"

default_base() {
  local fork
  if fork=$(git merge-base HEAD '@{upstream}' 2>/dev/null) && [[ $fork != $(git rev-parse HEAD) ]]; then
    echo "$fork"
  else
    echo HEAD~1
  fi
}

base=${CI_BASE:-$(default_base)}
everything=${1:-}

# Prints the job unless git can show that its paths are as they were. A file that is not yet added counts as a change.
if_changed() {
  local job=$1 paths=("${@:2}" $BUILD)
  if [[ $everything == --all ]] || ! git diff --quiet "$base" -- "${paths[@]}" 2>/dev/null ||
    [[ -n $(git ls-files --others --exclude-standard -- "${paths[@]}") ]]; then
    echo "$job"
  fi
}

if_changed install native xtensor/_pjrt xtensor/__init__.py xtensor/_cli pytest_xtensor.py ci/install_check.sh
printf '%s\n' lint oldest docs demo conformance
if_changed newest $OF_JAXLIB $OF_XLA xtensor/_transforms/watching
if_changed others $OF_JAXLIB
if_changed rehearsal ci/gpu_check benchmarks examples xtensor/_cli tests/gpu
