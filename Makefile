PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench torch

demo: .venv/base
	$(BIN)/homebody demo

test: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench
	@set -e; for name in $(filter-out %/common.py,$(wildcard benchmarks/*.py)); do \
		echo "== $$name"; $(BIN)/python $$name; done

# Optional and large, so it is outside the pinned set. Without it, its tests skip.
torch: .venv/dev
	$(BIN)/pip install --quiet torch==2.13.0

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Homebody needs Python 3.11 or newer. Name one: make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/dev .venv/bench: .venv/%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[all,$*]'
	@touch $@
