PYTHON ?= python3
BIN := .venv/bin
PIN := $(BIN)/uv pip compile --quiet --universal --python-version 3.15 --no-header --no-annotate

.PHONY: run install test test-unit lint generate pin bench

run: install  ## Divide this machine among four real sidecars, and show the wrong total beside the right one.
	@$(BIN)/python scripts/demo.py

install: .venv/registry.installed  ## Put the command in .venv/bin.

# The tests start the command hundreds of times, and where Python may write no bytecode each start would compile it.
test: .venv/dev.installed
	$(BIN)/python -m compileall -q agent
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

test-unit: .venv/dev.installed  ## Run the tests that need no server, fetched binary or capacity-agent process.
	$(BIN)/pytest -n auto --maxprocesses 4 -m unit $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: .venv/dev.installed  ## Rewrite every generated file. Tests fail while one is out of date.
	for script in scripts/generate_*.py; do PYTHONPATH=. $(BIN)/python $$script || exit; done

pin: .venv/dev.installed  ## Rewrite requirements/ from pyproject.toml. ARGS=--upgrade takes newer versions.
	$(PIN) $(ARGS) pyproject.toml --all-extras --group dev -o requirements/dev.txt
	$(PIN) pyproject.toml --all-extras -c requirements/dev.txt -o requirements/registry.txt
	$(PIN) --group sidecar -c requirements/dev.txt -o requirements/sidecar.txt

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ARGS)

.venv/%.installed: requirements/%.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps --requirement $< --editable .
	@touch $@
