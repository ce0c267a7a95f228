PYTHON ?= python3
# The torch to install, as pip arguments. On a machine with no GPU, a CPU build saves gigabytes.
TORCH ?= torch
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every installed module to bytecode would double the time to install. Python compiles those that are used.
INSTALL := $(BIN)/pip install --quiet --no-compile
# Tests start many processes, which should find bytecode, and torch's threads would spin against the other worker.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo cross generated records test test-slow lint

install: $(VENV)/installed

# The pip that comes with Python may be years old, and take twice as long to resolve these packages.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade pip
	$(INSTALL) $(TORCH)
	$(INSTALL) --editable '.[compiler,ray,s3,signing,dev]'
	touch $@

# TileLang's own cache is off, so that the first run shows the stall of a new server every time.
demo: install
	@echo "== 1. An ordinary TileLang program. Its first call at each width waits for the compiler."
	@rm -rf cache/seen
	TILELANG_DISABLE_CACHE=1 $(BIN)/kernelforge record cache/seen -- $(BIN)/python examples/serve.py
	@echo "== 2. Build the kernels that it asked for, ahead of time."
	$(BIN)/kernelforge build cache/seen --cache cache
	@echo "== 3. The same program, with no compiler on its PATH."
	PATH= $(BIN)/kernelforge run --cache cache -- $(BIN)/python examples/serve.py
	@echo "== 4. A decode loop on a built-in op, checked against torch."
	$(BIN)/kernelforge build gla_decode --target sm_90a --target cpu --cache cache
	$(BIN)/python examples/decode_loop.py cache

cross: install
	$(BIN)/kernelforge build --cache cache $(addprefix --target ,sm_80 sm_86 sm_89 sm_90a sm_100a sm_100f sm_120a sm_120f)

generated: install
	$(BIN)/python tools/stubs.py
	$(BIN)/kernelforge schema > docs/spec.schema.json
	$(BIN)/python tools/plot_step.py

records: install
	$(BIN)/python tools/refresh_records.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow --no-loadscope-reorder
