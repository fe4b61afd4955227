PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: install demo test test-slow lint lock

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps -e .
	touch $@

# The tests also write .pth files, compare with timm and transformers, and load outputs in movement.
# movement's loaders need only a few of its dependencies.
.venv/installed-for-tests: .venv/installed Makefile
	$(BIN)/python -m pip install --quiet --no-compile -c requirements.txt \
		torch==2.16.0 torchvision==0.29.2 timm==1.1.0 transformers==5.27.1
	$(BIN)/python -m pip install --quiet --no-compile -c requirements.txt loguru orjson xarray
	$(BIN)/python -m pip install --quiet --no-compile --no-deps movement==0.17.0
	touch $@

demo: install
	$(BIN)/crnet demo

test: .venv/installed-for-tests
	$(PYTEST) tests/unit tests/integration

test-slow: .venv/installed-for-tests
	$(PYTEST) tests/slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites requirements.txt from pyproject.toml. Needs uv.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python $(PYTHON) --upgrade --no-annotate \
		--custom-compile-command "make lock" --quiet -o requirements.txt
