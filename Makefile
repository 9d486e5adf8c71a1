# `make demo` and `make test` set up .venv by themselves.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint install gpu-check

demo: $(VENV)/.installed
	$(BIN)/sora-det demo $(if $(SOURCE),"$$SOURCE")

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so that it needs no network. Without .venv it uses $(PYTHON).
gpu-check: CHECKER = $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:
	SORA_DET_NEEDS_GPU=1 $(CHECKER) -m pytest -q -rs tests/gpu
	$(CHECKER) benchmarks/run.py gpu

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install $(PIP_ARGS) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install $(PIP_ARGS) --editable ".[dev]"
	touch $@ $(VENV)/.installed
