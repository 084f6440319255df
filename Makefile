PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= export,cpu,serve,tensorrt-rtx,s3,ja,dev
TORCH ?= 2.13.0
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed

export PATH := $(BIN):$(PATH)
export MLFLOW_DISABLE_TELEMETRY := true
export MLFLOW_MODEL_CATALOG_URI :=
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo setup test test-slow lint

demo: $(INSTALLED)
	@"$(BIN)/python" scripts/demo.py

setup: $(INSTALLED)

test: $(INSTALLED)
	"$(BIN)/python" -m pytest -n 2 --dist loadfile -m "not slow"

test-slow: $(INSTALLED)
	"$(BIN)/python" -m pytest -n 2 --dist loadfile --no-loadscope-reorder -m slow

lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# On Linux the default torch brings gigabytes of CUDA. With no GPU, look for the CPU build: first where pip is
# configured to look, then at PyTorch.
$(INSTALLED): pyproject.toml
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
	    "$(BIN)/python" -m pip install -q "torch==$(TORCH)+cpu" 2>/dev/null || \
	    "$(BIN)/python" -m pip install -q "torch==$(TORCH)+cpu" --index-url $(TORCH_CPU_INDEX) || true; \
	fi
	"$(BIN)/python" -m pip install -q "torch==$(TORCH)" -e ".[$(EXTRAS)]"
	touch $@

PORT ?= 5000
.PHONY: stack stack-stop stack-erase

stack: $(INSTALLED)
	@"$(BIN)/python" scripts/stack.py start --port $(PORT)

stack-stop stack-erase:
	@"$(BIN)/python" scripts/stack.py $(@:stack-%=%)

# The two builds of onnxruntime cannot share an environment, so the GPU gets its own.
.PHONY: setup-gpu test-gpu bench-gpu
setup-gpu:
	$(MAKE) setup VENV="$(VENV)/gpu" EXTRAS=export,gpu,serve,tensorrt,dev

test-gpu: setup-gpu
	"$(VENV)/gpu/bin/python" -m pytest -m gpu

bench-gpu: setup-gpu
	@"$(VENV)/gpu/bin/python" -m scripts.bench.gpu $(BENCH)

# Options belong to one race: make bench BENCH="--calibration sentences.txt --pairs scored.csv" runs the first alone.
.PHONY: bench bench-peers bench-tasks bench-serve bench-memory bench-tablet bench-speech
bench: bench-peers $(if $(BENCH),,bench-tasks)

bench-peers bench-tasks bench-serve bench-memory bench-tablet bench-speech: $(INSTALLED)
	@"$(BIN)/python" -m scripts.bench.$(@:bench-%=%) $(BENCH)

.PHONY: bench-loading
bench-loading: $(INSTALLED)
	@"$(BIN)/python" scripts/bench_loading.py $(BENCH)

# make soak SOAK="--seed 1"
.PHONY: soak
soak: $(INSTALLED)
	@"$(BIN)/python" -m tests.faults.soak $(SOAK)
