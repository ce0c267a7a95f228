PYTHON ?= python3
# The torch to install, as pip arguments. On a machine with no GPU, a CPU build saves gigabytes.
TORCH ?= torch
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo cross test lint

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable '.[compiler,dev]'
	touch $@

demo: install
	$(BIN)/kernelforge build gla_decode --target sm_90a --target cpu --cache cache
	$(BIN)/python examples/decode_loop.py cache

cross: install
	$(BIN)/kernelforge build --cache cache $(addprefix --target ,sm_80 sm_89 sm_90a sm_100a sm_120a)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile
