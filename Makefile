PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

# Packages are compiled when first used. Without that, every process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint bench

demo: .venv/.base
	$(BIN)/streamdata preview configs/demo.yaml

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

# The suite on the releases that torchtitan's pins hold us to, with torchtitan installed as a user would.
test-oldest: .venv-oldest/.dev
	.venv-oldest/bin/python -m pytest -n 2 --dist worksteal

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

.venv-oldest/.dev: pyproject.toml constraints.txt constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	$(subst .venv,.venv-oldest,$(INSTALL)) --constraint constraints-oldest.txt --editable '.[dev,torchtitan]'
	touch $@

.venv/.bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[bench]'
	$(INSTALL) --no-deps litdata==0.2.76  # it asks for torchvision, which it does not need here
	$(INSTALL) --no-deps llama-models==0.3.0  # only for the file of Llama 3's tokenizer
	touch $@ .venv/.base
