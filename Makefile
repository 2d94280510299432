# Every target except gpu-report creates its own virtual environment. PYTHON selects the interpreter.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
BUILD := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*.* csrc/cmake/*)
TORCH ?= torch
OUT ?= profile/gpu

.PHONY: demo test test-slow lint docs test-sm89 test-oldest test-nnunet test-install test-all bench gpu-report

demo: .venv/ready
	$(BIN)/sinbasis train --model sin-cnn --data streaking --samples 6000 --size 64 --width 16 --out $(DEMO)/sin-cnn
	$(BIN)/sinbasis evaluate $(DEMO)/sin-cnn --samples 32
	$(BIN)/sinbasis profile sonic:4,64,12,128 sonic:16,128,32,28 sonic:16,512,32,7 sine:16,1,32,3,1,128 \
		--no-compile --out $(DEMO)/profile

test: .venv/ready
	$(BIN)/python $(PYTEST) -m "not slow"

# Multi-process tests, long runs, large exports, sanitizers, and compilation beyond each workload's first shape.
test-slow: .venv/ready
	$(BIN)/python $(PYTEST) -m slow

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/ready
	rm -rf build/docs
	$(BIN)/python docs/build_reference.py build/docs

# Compiles the kernels without wgmma: for a GPU with 99 KB of shared memory, and for Hopper with ptxas 12.
test-sm89: .venv/ready
	$(BIN)/python $(PYTEST) tests/test_compilation.py --archs 89,90-legacy

# Tests the operators and kernels on the oldest supported versions, torch 2.11 and Triton 3.6.
test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST) --archs 89,90,90-legacy --ignore tests/app --ignore tests/runtime/test_extension.py

# nnU-Net pins its own dependencies, so its environment is layered on top of .venv.
test-nnunet: .venv-nnunet/ready
	.venv-nnunet/bin/python -m pytest -q tests/integration/test_nnunet.py

# Installs an sdist, a wheel and a git URL, each in a new environment. TORCH is the torch to preinstall.
test-install: .venv/ready
	bash tests/install.sh $(PYTHON) "$(TORCH)"

test-all: test test-slow test-oldest test-nnunet test-install
	$(BIN)/python $(PYTEST) tests/test_compilation.py tests/runtime/test_extension.py --thorough

bench: .venv/ready
	$(BIN)/python -m pytest -q bench --benchmark-columns median,iqr,rounds --benchmark-sort name

# Runs offline: uses .venv if another target has created it, and the packages of PYTHON otherwise.
gpu-report:
	$(if $(wildcard .venv/ready),$(BIN)/python,$(PYTHON)) -m bench.gpu_report --out "$(OUT)" --only "$(ONLY)" $(OPTIONS)

.venv/ready: $(BUILD)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[train,medical,export,autoattack,test,zoo,lint,docs]"
	touch $@

.venv-oldest/ready: $(BUILD)
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install "torch==2.11.*" -e ".[test]"
	.venv-oldest/bin/pip install --no-deps "nvidia-cuda-nvcc>=13.3"
	touch $@

.venv-nnunet/ready: .venv/ready
	$(PYTHON) -m venv .venv-nnunet
	echo "import site; site.addsitedir('$$(echo "$$PWD"/.venv/lib/*/site-packages)')" \
		> "$$(echo .venv-nnunet/lib/*/site-packages)/under.pth"
	.venv-nnunet/bin/pip install "nnunetv2==2.8.*"
	touch $@
