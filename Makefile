PYTHON ?= python3
BIN := .venv/bin
PINS := etc/constraints.txt

.PHONY: demo test test-fast test-interop lint bench pins pins-interop

demo: .venv/installed
	@$(BIN)/scion-a2a-bridge demo

test: .venv/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-fast:
	$(MAKE) test ARGS="-m 'not slow' $(ARGS)"

test-interop: .venv/installed-test
	$(BIN)/python -m tests.interop -q $(ARGS)

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-test
	$(BIN)/python -m tests.bench $(ARGS)

# After a change to the dependencies in pyproject.toml. Needs uv.
pins:
	uv pip compile -q pyproject.toml --all-extras --universal --no-header --no-annotate -o $(PINS)

pins-interop: .venv/installed-test
	$(BIN)/python -m tests.interop --pin

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or later is needed. Try: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(PINS) | $(BIN)/python
	$(BIN)/pip install -q -c $(PINS) -e .
	@touch $@

.venv/installed-%: pyproject.toml $(PINS) | $(BIN)/python
	$(BIN)/pip install -q -c $(PINS) -e '.[$*]'
	@touch $@
