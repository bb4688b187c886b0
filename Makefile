PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)/oldest

.PHONY: demo test test-oldest test-gpu lint bench bench-gpu suite samples

# Trains a small model into a NaN while the dashboard follows it.
demo: $(VENV)/.tf
	$(BIN)/gradwatch demo

# A third worker keeps two cores busy while a test waits for a server.
test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

# On the lowest version of each dependency that pyproject.toml allows. An old Keras cannot load a
# new one's saved models, and `make test` has tried the recorder alone.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest tests/test_versions.py tests/release \
		-k 'not saved_schedules and not recorder_alone' $(ARGS)

# With this machine's own Python and packages, so it needs no network and no TensorFlow.
test-gpu:
	@$(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "PyTorch sees no GPU here. To run these tests on the CPU: make test")'
	XLA_PYTHON_CLIENT_PREALLOCATE=false HF_HUB_OFFLINE=1 PYTHONPATH=$(CURDIR):$$PYTHONPATH \
		$(PYTHON) -m pytest tests/backends/torch tests/backends/jax $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The figures in docs/performance.md. Run it on an idle machine.
bench: $(VENV)/.dev
	$(BIN)/python -m bench $(ARGS)

# Like test-gpu, with this machine's own Python. For one part: make bench-gpu ARGS=gpt2_eager
bench-gpu:
	PYTHONPATH=$(CURDIR):$$PYTHONPATH $(PYTHON) -m bench.gpu $(ARGS)

# The scores in docs/findings.md.
suite: $(VENV)/.dev
	$(BIN)/python -m suite

samples: $(VENV)/.dev
	$(BIN)/python sample_runs/train.py
	$(BIN)/python sample_runs/train_pytorch.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gradwatch needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# With pip, so that a CPU build that pip.conf offers is taken.
$(VENV)/.torch: | $(BIN)/uv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile torch==2.13.0
	@touch $@

$(VENV)/.dev: | $(VENV)/.torch

# A file for each extra marks it as installed. uv is many times faster, but only pip reads pip.conf.
$(VENV)/.tf $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$*]' \
		|| $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

$(OLDEST)/.ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct --editable '.[tf]' \
		tensorflow==2.18.1 'playwright>=1.50' 'pytest>=8' 'pytest-xdist>=3.6'
	@touch $@
