# Each target does its own set-up. PYTHON picks the interpreter (3.11 or later); ARGS go to pytest.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# Spark starts its workers with the first Python on the PATH.
RUN := PATH="$(BIN):$$PATH"

.PHONY: demo test lint java
# Two runs of pip must not share an environment.
.NOTPARALLEL:

demo: java $(VENV)/installed-spark
	@$(RUN) spark-uplift demo

test: java $(VENV)/installed-test
	$(RUN) pytest $(ARGS)

lint: $(VENV)/installed-lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

java:
	@sh scripts/ensure_java.sh

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing spark-uplift[$*] in $(VENV)"
	@"$(BIN)/pip" install --quiet --disable-pip-version-check --editable ".[spark,$*]"
	@touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed. Name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV)
