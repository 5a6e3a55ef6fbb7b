#!/usr/bin/env bash
# Holds the CPU against the reference, the simulated GPU, and each committed record of a GPU.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/.."

# Each of these judges its cells against the reference. The simulator keeps to one core, so two of it run at once.
xtensor conformance --device cpu --out build/records/cpu.xtr
xtensor conformance --device cuda-sim --dtypes float32 --out build/records/cuda-sim-float32.xtr &
xtensor conformance --device cuda-sim --largest 300 --dtypes bool,uint8,int32,bfloat16,float16,float64,complex64,complex128 \
  --out build/records/cuda-sim-small.xtr
wait $!
for recorded in build/records/cuda-sim-*.xtr ci/records/*/conformance*.xtr; do
  xtensor diff build/records/cpu.xtr "$recorded" --common
done
