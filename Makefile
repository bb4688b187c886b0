PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint bench suite samples

# Trains a small model into a NaN while the dashboard follows it.
demo: $(VENV)/.tf
	$(BIN)/gradwatch demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-all:
	$(MAKE) test ARGS="-m '' $(ARGS)"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The figures in docs/performance.md. Run it on an idle machine.
bench: $(VENV)/.dev
	$(BIN)/python -m bench.recording
	$(BIN)/python -m bench.reading
	$(BIN)/python -m bench.viewing

# The scores in docs/findings.md.
suite: $(VENV)/.dev
	$(BIN)/python -m suite

samples: $(VENV)/.dev
	$(BIN)/python sample_runs/train.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gradwatch needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# A file for each extra marks it as installed.
$(VENV)/.tf $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
