# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
# The release that the project is developed on. `make versions` tries others.
TORCH ?= torch==2.13.0
# The TPU compiler that belongs to jax 0.10.2.
LIBTPU ?= libtpu==0.0.42
LIBTPU_FOLDER ?= $(VENV)-libtpu
# What XLA's compiler for GPUs needs of CUDA: ptxas and libdevice.
CUDA_PARTS ?= nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88
CUDA_FOLDER ?= $(VENV)-cuda
PLATFORM ?= cuda
SEED ?= 0
BIN := $(VENV)/bin
# Compiling every module of torch and transformers takes longer than installing them, so Python
# compiles those that it imports, and must be allowed to keep them.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile '$(TORCH)'

.PHONY: demo test test-slow test-long lint chains benchmark opinfo databases versions lowering cuda cuda-slice tpu gpu

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: TIER := not slow and not long
test-slow: TIER := slow
test-long: TIER := long
test test-slow test-long: $(VENV)/.dev
	$(BIN)/python -m torch_pjrt build
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal -m '$(TIER)'

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python benchmarks/speed.py -r cpu+malloc inductor xla+auto --chart docs/speed.png
	$(BIN)/python benchmarks/generation.py --weights float32 bfloat16 int8 int4
	$(BIN)/python benchmarks/generation.py --batching
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/shapes.py
	$(BIN)/python benchmarks/small_steps.py
	$(BIN)/python benchmarks/attention.py --rounds 5
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/ranks.py memory
	$(BIN)/python benchmarks/ranks.py step

chains: $(VENV)/.dev
	$(BIN)/python tests/chains --jobs 2 --seed $(SEED)

opinfo: SWEEP := $(BIN)/python tests/opinfo --jobs 2 --seed $(SEED) --results $(VENV)/opinfo.jsonl --programs $(VENV)/opinfo-programs
opinfo: $(VENV)/.dev
	rm -rf $(VENV)/opinfo.jsonl $(VENV)/opinfo-programs
	$(SWEEP)
	$(SWEEP) --as-if-large
	$(SWEEP) --write-docs

databases: $(VENV)/.dev
	$(BIN)/python tests/databases --seed $(SEED)

lowering: $(VENV)/.dev
	$(BIN)/python tests/accelerators tpu --jobs 2
	$(BIN)/python tests/accelerators cuda --jobs 2

# The plugin stays out of .venv, where JAX would load it in every test.
cuda cuda-slice: FOR_GPU := $(BIN)/python tests/accelerators cuda --compiler $(CUDA_FOLDER)
cuda: $(CUDA_FOLDER)/.installed
	$(FOR_GPU) --jobs 2
	$(FOR_GPU) --llama beside-jax
	$(FOR_GPU) --llama 8b
	$(FOR_GPU) --llama 8b-checkpointed
	$(FOR_GPU) --llama fully-shard

cuda-slice: $(CUDA_FOLDER)/.installed
	$(FOR_GPU) --jobs 2 --every 97 --runs '^(values|gradients)-float32$$|^programs-(attention|compiled)$$'
	$(FOR_GPU) --llama beside-jax

# libtpu stays out of .venv, where JAX would load it by itself. tests/accelerators/isolation.py says why.
tpu: FOR_TPU := $(BIN)/python tests/accelerators tpu --compiler $(LIBTPU_FOLDER)
tpu: $(LIBTPU_FOLDER)/libtpu/libtpu.so $(VENV)/.dev
	$(FOR_TPU) --jobs 2
	$(FOR_TPU) --llama beside-jax
	$(FOR_TPU) --llama 8b-checkpointed --topology v5e:4x8

# It installs nothing, and runs on the torch and jax that $(PYTHON) has.
gpu:
	$(PYTHON) tests/accelerators/gpu.py --platform $(PLATFORM) --parts '$(PARTS)'

versions:
	.ci/versions

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	@echo "Installing torch, jax and torch-pjrt into $(VENV)"
	$(INSTALL) --editable .
	$(BIN)/python -m torch_pjrt build > /dev/null
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	@echo "Installing torch, jax, torch-pjrt and the test tools into $(VENV)"
	$(INSTALL) --editable '.[dev]'
	@touch $@

$(CUDA_FOLDER)/.installed: JAX = $(shell $(BIN)/python -c 'import importlib.metadata as m; print(m.version("jax"))')
$(CUDA_FOLDER)/.installed: $(VENV)/.dev
	@echo "Installing XLA's compiler for GPUs into $(CUDA_FOLDER)"
	rm -rf $(CUDA_FOLDER)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target $(CUDA_FOLDER) \
		jax-cuda13-pjrt==$(JAX) jax-cuda13-plugin==$(JAX) $(CUDA_PARTS)
	@touch $@

$(LIBTPU_FOLDER)/libtpu/libtpu.so: | $(BIN)/python
	$(BIN)/python tests/accelerators/isolation.py
	@echo "Installing $(LIBTPU) into $(LIBTPU_FOLDER)"
	@$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(LIBTPU_FOLDER) '$(LIBTPU)' || \
		{ echo "Could not install $(LIBTPU), so nothing was compiled for a TPU. 'make lowering' needs no compiler." >&2; exit 1; }
