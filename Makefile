# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
# The release that the project is developed on. `make versions` tries others.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
# Compiling every module of torch and transformers takes longer than installing them, so Python
# compiles those that it imports, and must be allowed to keep them.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile '$(TORCH)'

.PHONY: demo test lint benchmark opinfo databases versions

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m torch_pjrt build
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python benchmarks/speed.py --chart docs/speed.png
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/memory.py

opinfo: SWEEP := $(BIN)/python tests/opinfo --jobs 2 --results $(VENV)/opinfo.jsonl --programs $(VENV)/opinfo-programs
opinfo: $(VENV)/.dev
	rm -rf $(VENV)/opinfo.jsonl $(VENV)/opinfo-programs
	$(SWEEP)
	$(SWEEP) --as-if-large
	$(SWEEP) --write-docs

databases: $(VENV)/.dev
	$(BIN)/python tests/databases

versions:
	.ci/versions

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	@echo "Installing torch, jax and torch-pjrt into $(VENV)"
	$(INSTALL) --editable . tqdm
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	@echo "Installing torch, jax, torch-pjrt and the test tools into $(VENV)"
	$(INSTALL) --editable '.[dev]'
	@touch $@
