PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The CUDA release that the driver supports, or nothing if there is no GPU.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
CUDA_EXTRA ?= $(if $(filter 12,$(DRIVER)),cu12,cu13)

# By default, the folder of a clone named tcjit would hide the package from a script beside it.
EDITABLE := --config-settings editable_mode=compat -e

.PHONY: demo test lint benchmark

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

# Many tests start a process, which would compile tcjit again where Python is told to write no bytecode.
test: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q tcjit
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/installed-dev
	$(BIN)/pip install -q torch matplotlib
	PYTHON=$(abspath $(BIN))/python benchmarks/all.sh

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -q $(EDITABLE) '.$(if $(DRIVER),[$(CUDA_EXTRA)])'
	touch $@

# The tests compile GPU code even where there is no GPU.
$(VENV)/installed-dev: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -q $(EDITABLE) '.[dev,$(CUDA_EXTRA)]'
	touch $@
