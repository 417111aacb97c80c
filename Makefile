# Every target but gpu-check and wheel sets up .venv first, and rebuilds the kernels when their sources change.
PYTHON ?= python3
TORCH ?= torch==2.13.0

export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
# A worker for each core. Their OpenMP threads must sleep, not spin, to share the cores.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist loadfile
CPP := $(shell find csrc -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
TOOL_CPP := $(shell find python_tests bench -name '*.h' -o -name '*.cpp')
BUILD := setup.py CMakeLists.txt $(shell find csrc -name CMakeLists.txt -o -name '*.cmake')

.PHONY: demo test test-slow lint sanitize portability bench gpu-check wheel setup

demo: setup
	$(BIN)/cwt demo

test: setup
	$(PYTEST) -m "not slow and not portability"

test-slow: setup
	$(PYTEST) -m "slow and not portability"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CPP) $(TOOL_CPP)

# The CPU kernels' tests on a build with AddressSanitizer and UBSan. Needs GCC on Linux.
sanitize: setup
	CWT_CUDA=0 CMAKE_ARGS=-DCWT_SANITIZE=ON $(BIN)/python setup.py -q build \
		--build-temp build/sanitized/objects --build-lib build/sanitized/packages
	PYTHONPATH=build/sanitized/packages ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) --dist worksteal --capture=sys python_tests/kernels

portability: setup
	$(BIN)/pytest -q -m portability python_tests/kernels

bench: setup
	$(BIN)/pytest -q bench/test_cpu.py --benchmark-quiet -k "$(or $(ONLY),main)" --chart build/speed-up.png

# Offline, with the Python that the GPU machine already has. See docs/gpu.md.
gpu-check:
	$(PYTHON) python_tests/cuda/gpu_check.py $(STAGES)

wheel:
	PYTHON=$(PYTHON) .ci/wheel

setup: .venv/built

.venv/tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)" "setuptools>=70.1" pybind11 cmake ninja
	touch $@

.venv/built: .venv/tools pyproject.toml $(BUILD) $(CPP)
	@echo "Installing cwt-ext and building its kernels; the first time takes a few minutes."
	$(BIN)/pip install -q --no-build-isolation -e ".[dev]"
	touch $@
