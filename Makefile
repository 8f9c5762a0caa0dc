PYTHON ?= python3
PYTHON_3_14 ?= python3.14
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
UV := .tools/uv/bin/uv

# Packages are compiled when first used. Without that, every process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest test-python3.14 lint bench

demo: .venv/.base
	$(BIN)/streamdata preview configs/demo.yaml

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

# The suite with every dependency at its lower bound in pyproject.toml.
test-oldest: .venv-oldest/.dev
	.venv-oldest/bin/python -m pytest -n 2 --dist worksteal

# The stored rows and states, the README's example, and workers, which 3.14 no longer forks by default.
test-python3.14: .venv-3.14/.dev
	.venv-3.14/bin/python -m pytest tests/golden 'tests/test_docs.py::test_snippets_run[README.md]' tests/runtime/lanes/test_start_methods.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	PATH="$$PATH:$(CURDIR)/.tools/minio/bin" $(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps torchtitan==0.4.0
	touch $@ .venv/.base

# pip would try hundreds of releases to fit the test tools around old dependencies.
$(UV):
	$(PYTHON) -m pip install --quiet --target .tools/uv uv

.venv-oldest/.dev: pyproject.toml .ci/lower-bounds | $(UV)
	$(PYTHON) -m venv --without-pip .venv-oldest
	$(PYTHON) .ci/lower-bounds >.venv-oldest/constraints.txt
	$(UV) pip install --quiet --exact --python .venv-oldest --constraint .venv-oldest/constraints.txt --editable '.[test]'
	$(UV) pip install --quiet --no-deps --python .venv-oldest --target .venv-oldest/newer 'trl>=1.20'  # for its chat templates
	touch $@

.venv-3.14/.dev: pyproject.toml constraints.txt | $(UV)
	$(PYTHON_3_14) -m venv --without-pip .venv-3.14
	$(UV) pip install --quiet --exact --python .venv-3.14 --constraint constraints.txt --editable '.[test]'
	touch $@

.venv/.bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[bench]'
	$(INSTALL) --no-deps litdata==0.2.76  # it asks for torchvision, which it does not need here
	touch $@ .venv/.base
