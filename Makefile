PYTHON ?= python3
VENV ?= .venv
WORKERS ?= auto
ARGS ?= --quick
BIN := $(VENV)/bin

.PHONY: demo test lint bench wheel-test

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

demo: $(VENV)/installed
	$(BIN)/python examples/coin.py
	$(BIN)/python examples/closure_duration.py

# Compilation is most of the run time, so later runs reuse it from JAX's persistent cache.
test: export JAX_COMPILATION_CACHE_DIR ?= $(abspath $(VENV))/jax-cache
test: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0
# Installs compile no bytecode, so every subprocess would otherwise compile JAX's source again.
test: export PYTHONDONTWRITEBYTECODE =
test: $(VENV)/installed-test
	$(BIN)/python -m pytest --quiet --numprocesses $(WORKERS) --dist worksteal

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-test
	$(BIN)/python -m benchmarks.run $(ARGS)

# The wheel, then the committed tree by its git URL, each run the main job in a bare environment outside the checkout.
wheel-test:
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(PYTHON) -m venv "$$away/env"; cp examples/closure_duration.py "$$away"; cd "$$away"; \
	env/bin/pip wheel --quiet --no-deps "$(CURDIR)"; \
	env/bin/pip install --quiet --no-compile logdens-*.whl; \
	env/bin/python closure_duration.py; \
	env/bin/pip install --quiet --force-reinstall --no-deps "git+file://$(CURDIR)"; \
	env/bin/python closure_duration.py
