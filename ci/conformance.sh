#!/usr/bin/env bash
# Holds the CPU against the reference, the simulated GPU, and each committed record of a GPU.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/.."

mkdir -p build/records
for side in cpu reference cuda-sim; do
  xtensor conformance --device $side --out build/records/$side.xtr
done
xtensor diff build/records/cpu.xtr build/records/reference.xtr
xtensor diff build/records/cpu.xtr build/records/cuda-sim.xtr
for recorded in ci/records/*/conformance.xtr; do
  xtensor diff build/records/cpu.xtr "$recorded" --common
done
