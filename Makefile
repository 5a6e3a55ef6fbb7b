# Each target makes the virtual environment that it needs. `XT_DEVICE=cuda make test` runs the suite on a GPU.
PYTHON ?= python3
VENV ?= .venv
# More to install there: extras, each after a comma, and requirements such as a version of jaxlib.
EXTRAS ?=
PINS ?=
PYTEST_ARGS ?=
BENCH_ARGS ?=

# Many tests start a process, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
# One worker more than there are cores, since some tests mostly wait.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() + 1, 8))')
PYTEST = $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal
SLOW = long or cuda_compile or jax or torch
# The extra that suits the NVIDIA driver and the oldest card, if there is one. CUDA 13 needs 580 and 7.5.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
  awk -F, '$$1 + 0 >= 525 { found = 1; old += $$1 + 0 < 580 || $$2 + 0 < 7.5 } END { if (found) print ",cuda" (old ? 12 : 13) }')

.PHONY: demo test test-long lint bench accuracy check-rounding array-api-tests gpu-check docs clean
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/installed-test
	$(PYTEST) -m "not ($(SLOW))" $(PYTEST_ARGS)

test-long: $(VENV)/installed-test
	$(PYTEST) -m "$(SLOW)" $(PYTEST_ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-peers
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

accuracy: $(VENV)/installed-test
	$(BIN)/python benchmarks/accuracy.py

check-rounding: $(VENV)/installed-test
	$(BIN)/python tools/check_rounding.py --hardest tests/reproducible/hardest.json

# SUITE is the path of a checkout of data-apis/array-api-tests, with its submodule.
array-api-tests: $(VENV)/installed-test
	$(BIN)/python -m pip install --quiet --requirement "$(SUITE)/requirements.txt"
	PATH="$(abspath $(BIN)):$$PATH" ci/array_api_tests.sh "$(SUITE)"

# Any warning fails the build, such as a broken link or anchor. Every page is read afresh, so that none is missed.
docs: $(VENV)/installed-docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs build/site

# GPU machines often have no network, so this uses $(PYTHON) as it is. STEPS picks steps, and PART a part of the suite.
gpu-check:
	$(PYTHON) -m ci.gpu_check $(STEPS) --part $(or $(PART),1/1)

clean:
	rm -rf $(VENV) .cache build dist *.egg-info xtensor/_pjrt/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml setup.py $(wildcard native/*) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*$(CUDA)$(EXTRAS)]" $(PINS)
	touch $@
