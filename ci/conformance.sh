#!/usr/bin/env bash
# Holds the CPU against the reference, and against each committed record of a GPU.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/.."

mkdir -p build/records
xtensor conformance --device cpu --out build/records/cpu.xtr
xtensor conformance --device reference --out build/records/reference.xtr
xtensor diff build/records/cpu.xtr build/records/reference.xtr
for recorded in ci/records/*/conformance.xtr; do
  xtensor diff build/records/cpu.xtr "$recorded" --common
done
