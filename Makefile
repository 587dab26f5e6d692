PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FEATURES := demo,images,plot,pandas,wandb,mlflow,safetensors,detection,launch,onnx

.PHONY: demo test test-fast test-cuda lint docs bench bench-all

demo: $(VENV)/.demo
	$(BIN)/python -m torchpipe.demo $(ARGS)

# Tests start many interpreters, and each would compile the package again where Python writes no bytecode.
test: lint
	$(BIN)/python -m compileall -q torchpipe
	$(BIN)/pytest -n 2 $(ARGS)

test-fast: $(VENV)/.test
	$(BIN)/python -m compileall -q torchpipe
	$(BIN)/pytest -n 2 --fast $(ARGS)

test-cuda: $(VENV)/.test
	$(BIN)/pytest -m cuda $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.test
	$(BIN)/sphinx-build -W -q docs docs/_build

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.suite $(ARGS)

bench-all: bench
	for name in whole_update training rewrites overhead feeds checkpoints relaunch soak faults processes sweeps detection lora slices; do $(BIN)/python -m benchmarks.$$name || exit; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each target installs only the extras that it needs, and again when the requirements change.
$(VENV)/.demo: EXTRAS = demo
$(VENV)/.test: EXTRAS = $(FEATURES),test
$(VENV)/.bench: EXTRAS = images,detection,plot,bench
$(VENV)/.demo $(VENV)/.test $(VENV)/.bench: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
