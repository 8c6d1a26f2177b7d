MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --timeout 600 --durations 10

.PHONY: serve test test-slow lint format docs

serve: $(VENV)/.runtime
	$(BIN)/samewise serve --model-path $(MODEL) $(ARGS)

test: lint
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev-slow
	$(PYTEST) -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(VENV)/.runtime
	$(BIN)/python -m samewise.cli.reference > docs/arguments.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing samewise into $(VENV)"
	$(INSTALL) --editable .
	@touch $@

# The tests bind calls against FlashInfer without a GPU, so its CUDA toolchain is left out.
$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing the test tools into $(VENV)"
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps flashinfer-python==0.6.12
	@touch $@ $(VENV)/.runtime

$(VENV)/.dev-slow: $(VENV)/.dev
	$(INSTALL) --editable ".[dev-slow]"
	@touch $@
