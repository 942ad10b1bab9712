# Each target does its own set-up. PYTHON picks the interpreter (3.11 or later); ARGS go to pytest.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# Spark starts its workers with the first Python on the PATH.
RUN := PATH="$(BIN):$$PATH"
# The oldest supported numpy has wheels for no later Python.
FLOOR_PYTHON ?= python3.11
CONNECT := $(abspath $(VENV))-connect
FLOOR := $(abspath $(VENV))-floor
# The tests that need a JVM run beside those that do not.
TWO_WORKERS := -n 2 --dist loadgroup
PIP_INSTALL := install --quiet --disable-pip-version-check

.PHONY: demo test test-deployment test-connect test-floor test-install lint java
# Two runs of pip must not share an environment.
.NOTPARALLEL:

demo: java $(VENV)/installed-spark
	@$(RUN) spark-uplift demo

test: java $(VENV)/installed-test
	$(RUN) pytest $(TWO_WORKERS) -m "not deployment" $(ARGS)

# The tests that start a cluster, a metastore or a JVM of their own.
test-deployment: java $(VENV)/installed-test
	$(RUN) pytest -m deployment $(ARGS)

# The tests that use a session, over Spark Connect.
test-connect: java $(CONNECT)/ready
	PATH="$(CONNECT)/bin:$$PATH" SPARK_UPLIFT_TEST_CONNECT=1 pytest -m spark $(ARGS)

# On the oldest versions, all but the tests that start a JVM of their own. Two versions of numba would keep replacing each other's cache.
test-floor: java $(FLOOR)/ready
	PATH="$(FLOOR)/bin:$$PATH" NUMBA_CACHE_DIR="$(FLOOR)/kernels" pytest $(TWO_WORKERS) -m "spark or not deployment" $(ARGS)

# Installs in clean environments, and models passed between the oldest Spark and the newest.
test-install: java $(VENV)/installed-test $(FLOOR)/ready
	$(RUN) SPARK_UPLIFT_TEST_FLOOR="$(FLOOR)" pytest tests/deployment/installs.py $(ARGS)

lint: $(VENV)/installed-lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

java:
	@sh scripts/ensure_java.sh

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing spark-uplift[$*] in $(VENV)"
	@"$(BIN)/pip" $(PIP_INSTALL) --editable ".[spark,$*]"
	@touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed. Name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV)

$(CONNECT)/ready: pyproject.toml
	$(PYTHON) -m venv "$(CONNECT)"
	"$(CONNECT)/bin/pip" $(PIP_INSTALL) "pyspark[connect]" --editable ".[spark,test]"
	@touch $@

# As on a cluster, the old versions are there first. Installing this package must leave them all in place.
$(FLOOR)/ready: pyproject.toml tests/floor.txt
	$(FLOOR_PYTHON) -m venv "$(FLOOR)"
	"$(FLOOR)/bin/pip" $(PIP_INSTALL) --requirement tests/floor.txt
	"$(FLOOR)/bin/pip" $(PIP_INSTALL) --editable .
	@"$(FLOOR)/bin/pip" freeze > "$(FLOOR)/versions"
	@if grep == tests/floor.txt | grep -ivxFf "$(FLOOR)/versions"; then \
		echo "Installing spark-uplift replaced the versions above." >&2; exit 1; fi
	"$(FLOOR)/bin/pip" $(PIP_INSTALL) --constraint tests/floor.txt --editable ".[test]"
	@touch $@
