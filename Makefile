# `make run` and `make test` do all the set-up, in .venv. They need Python 3.10 or later.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More arguments for `everytoken serve` or for pytest, as in: make run ARGS='--port 9000'
ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python
# Without cached bytecode, vLLM takes minutes to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint format

run: .venv/.engine
	@exec $(BIN)/everytoken serve $(MODEL) $(ARGS)

test: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 10) <= sys.version_info < (3, 14) else \
		"vLLM 0.18.1 needs Python 3.10 to 3.13. Name one, as in: make PYTHON=python3.12 run")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'uv>=0.8,<1'

.venv/.engine: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[engine]'
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[engine,otel]' --group dev
	@touch $@ .venv/.engine
