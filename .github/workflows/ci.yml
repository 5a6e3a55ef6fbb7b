name: CI

on:
  push:
  pull_request:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  # A push or a pull request runs the jobs that its change needs. The nightly run, and one started by hand, run them all.
  plan:
    runs-on: ubuntu-latest
    outputs:
      jobs: ${{ steps.needed.outputs.jobs }}
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - id: needed
        env:
          CI_BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
        run: |
          if [[ -n $CI_BASE ]]; then jobs=$(ci/needed_jobs.sh); else jobs=$(ci/needed_jobs.sh --all); fi
          # The job cpu-record runs conformance.
          echo "jobs=$(jq --raw-input --null-input --compact-output '[inputs] - ["conformance"]' <<<"$jobs")" >>"$GITHUB_OUTPUT"

  cpu:
    needs: plan
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.jobs) }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.11
            3.12
      - run: ci/run.sh ${{ matrix.job }}

  wheels:
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'install')
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install "cibuildwheel>=3,<4" && cibuildwheel
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.runner }}
          path: wheelhouse/*.whl

  cpu-record:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: ci/run.sh conformance
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: cpu-record
          path: build/records/cpu.xtr

  # Set the repository variable GPU_RUNNER to the label of a runner that has a GPU.
  gpu:
    if: vars.GPU_RUNNER != '' && github.event_name != 'pull_request'
    runs-on: ${{ vars.GPU_RUNNER }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install ".[cuda13,test,peers,examples]"
      - run: make gpu-check
        env:
          OUT: build/gpu
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: gpu-record
          path: build/gpu

  diff:
    needs: [cpu-record, gpu]
    if: ${{ !cancelled() && needs.gpu.result != 'skipped' }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v7
        with:
          path: records
      - run: pip install .
      - run: unzip records/gpu-record/evidence.zip -d records/gpu-record
      - run: xtensor diff records/cpu-record/cpu.xtr records/gpu-record/conformance-float32.xtr --common --junit diff.xml --html diff.html
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: diff
          path: diff.*
