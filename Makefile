PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/testing.installed
	$(BIN)/python examples/quickstart.py

test: $(VENV)/dev.installed
	$(BIN)/pytest -q -n auto --dist worksteal

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/testing.installed
	$(BIN)/python examples/benchmarks/run.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One marker file for each extra that is installed.
$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@
