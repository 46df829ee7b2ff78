# Every target sets up what it needs: .venv from requirements/, and servers in .tools/.

PYTHON ?= python3
VENV ?= .venv
# More than two cores can run at once, as many tests wait for timeouts.
WORKERS ?= 3
EXAMPLES ?= 300
# More words for pytest or the benchmark: make test ARGS='-k s3'
ARGS ?=

BIN := $(VENV)/bin
READY := $(VENV)/.installed
LOWEST := build/lowest
# What `test-quick` takes its tests from. It leaves out the slowest files, and one that needs MLServer.
QUICK := $(addprefix tests/,archives cli core discovery formats fs http layout policy project/test_manual.py \
	pipeline/test_fetch.py pipeline/test_fingerprints.py sources/test_registry.py) \
	$(addprefix --ignore=tests/,archives/test_archives.py archives/test_unsafe_content.py fs/test_crashes.py \
	fs/test_live.py layout/formats/test_pickles.py layout/triton/test_config.py)
PYTEST := $(BIN)/python -m pytest -rsfE
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header

# Tests start the command hundreds of times, and each start would compile every import again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help install demo test test-quick test-lowest soak test-servers test-image test-cluster test-node lint bench lock clean

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 15

install: $(READY) ## Create .venv from the locked dependencies

demo: $(READY) ## Push a scikit-learn model to MinIO, fetch it, predict and roll back
	$(BIN)/python -m demo

test: $(READY) ## Run the tests, against real servers on loopback
	$(PYTEST) --numprocesses $(WORKERS) --dist worksteal $(ARGS)

test-quick: $(READY) ## Run the quick tests that need no server, in under two minutes
	$(PYTEST) --numprocesses $(WORKERS) --dist worksteal --no-servers $(QUICK) $(ARGS)

test-lowest: $(READY) ## Run the tests on the lowest versions that pyproject.toml allows
	mkdir -p build
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct pyproject.toml > $(LOWEST).txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --requirements $(LOWEST).txt --requirements requirements/dev.in \
		--editable .
	TEST_FRESH_STARTS=1 $(LOWEST)/bin/python -m pytest -rsfE --numprocesses $(WORKERS) --dist worksteal $(ARGS)

soak: $(READY) ## Cross features at random for longer; EXAMPLES=1000 sets how long
	SOAK_EXAMPLES=$(EXAMPLES) $(PYTEST) --timeout 0 tests/soak $(ARGS)

test-servers: $(READY) ## Load what we publish in real model servers
	$(PYTEST) --numprocesses $(WORKERS) --dist worksteal -o tmp_path_retention_policy=failed -m servers $(ARGS)

test-image: $(READY) ## Build the container image and run it
	$(PYTEST) -m image $(ARGS)

test-cluster: $(READY) ## Check the chart and the webhook against a real API server
	$(PYTEST) -m cluster $(ARGS)

test-node: $(READY) ## Run under Docker, a kubelet and a real kernel, in a QEMU guest
	$(PYTEST) -m node tests/node $(ARGS)

lint: $(READY) ## Check style, format, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: $(READY) ## Race the peers; see ARGS=--help
	$(BIN)/python -m bench $(ARGS)

# The extras need a compiler and system libraries, so only the image's lock has them.
lock: $(BIN)/uv ## Rewrite requirements/*.txt; ARGS=--upgrade moves the pins
	$(COMPILE) $(ARGS) requirements/installer.in --output-file requirements/installer.txt
	$(COMPILE) $(ARGS) pyproject.toml --all-extras --output-file requirements/runtime.txt
	$(COMPILE) $(ARGS) pyproject.toml requirements/dev.in --output-file requirements/dev.txt \
		--constraints requirements/runtime.txt --constraints requirements/installer.txt --no-annotate

clean: ## Remove .venv, the servers and caches
	rm -rf $(VENV) .tools .hypothesis .mypy_cache .pytest_cache .ruff_cache build dist

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --require-hashes --requirement requirements/installer.txt

# A run that has to compile its imports takes more memory, which some tests measure.
$(READY): requirements/dev.txt pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(VENV) --compile-bytecode --require-hashes --requirements requirements/dev.txt
	$(BIN)/uv pip install --quiet --python $(VENV) --no-deps --no-build-isolation --no-cache --reinstall --editable .
	touch $@
