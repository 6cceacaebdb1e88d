# Each target makes the environments that it needs, in .venv*. They need Python 3.10 or later.
PYTHON ?= python3
SMALL_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
MODEL ?= $(SMALL_MODEL)
# The vLLM of `make run`: 0.18, which a DCU has, or 0.35.
VLLM ?= 0.18
# More arguments for `everytoken serve` or for pytest, as in: make run ARGS='--port 9000'
ARGS ?=
# How many processes run tests at once. 0 runs them in pytest's own.
WORKERS ?= 2

VENV_0.18 := .venv
VENV_0.18.1 := .venv
VENV_0.35 := .venv-latest
VENV_0.35.0 := .venv-latest
VENV := $(or $(VENV_$(VLLM)),$(error VLLM must be 0.18 or 0.35, not $(VLLM)))

# What each environment holds, and the Python versions that it takes. .venv-plain has no torch.
.venv/%: ENGINE := engine,
.venv-latest/%: ENGINE := engine-latest,
.venv/%: PYTHONS := 10 13
.venv-latest/%: PYTHONS := 11 14
.venv-plain/%: PYTHONS := 10 99

INSTALL = $(@D)/bin/uv pip install --python $(@D)/bin/python
PYTEST = PATH="$(CURDIR)/$(<D)/bin:$$PATH" OMP_NUM_THREADS=1 \
	pytest -n $(WORKERS) --dist loadgroup --no-loadscope-reorder
# Without cached bytecode, vLLM takes minutes to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run check test test-0.18 test-0.35 lint lint-plain format
.PRECIOUS: %/bin/uv

run: $(VENV)/.engine $(if $(filter .venv-latest$(SMALL_MODEL),$(VENV)$(MODEL)),$(VENV)/.model)
	@exec $(VENV)/bin/everytoken serve $(MODEL) $(ARGS)

check: .venv-plain/.dev lint-plain
	$(PYTEST) -m 'not engine and not slow' $(ARGS)

test: test-0.18 test-0.35

test-0.18: .venv/.dev
	$(PYTEST) $(ARGS)

# Status 5 says that no test was chosen, as happens when ARGS names others.
test-0.35: .venv-latest/.dev
	$(PYTEST) -m both_vllms $(ARGS) $(if $(ARGS),|| [ $$? = 5 ])

# The types of the plugin and the kernels can be checked only beside torch.
lint: .venv/.dev lint-plain
	.venv/bin/mypy

lint-plain: .venv-plain/.dev
	.venv-plain/bin/ruff check
	.venv-plain/bin/ruff format --check
	.venv-plain/bin/mypy --cache-dir .mypy_cache/plain proxy
	.venv-plain/bin/lint-imports

format: .venv-plain/.dev
	.venv-plain/bin/ruff check --fix
	.venv-plain/bin/ruff format

%/bin/uv:
	@$(PYTHON) -c 'import sys; low, high = map(int, sys.argv[1:]); \
		sys.exit(0 if (3, low) <= sys.version_info[:2] <= (3, high) else \
		f"$* needs a Python from 3.{low} to 3.{high}. Name one, as in: make PYTHON=python3.12")' \
		$(PYTHONS)
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet 'uv>=0.8,<1'

%/.engine: pyproject.toml | %/bin/uv
	$(INSTALL) --editable '.[$(ENGINE:,=)]'
	@touch $@

# vLLM 0.35 lists a model's files by commit, which some mirrors of Hugging Face do only by branch.
# With the files already in the cache, it needs no list.
.venv-latest/.model: | .venv-latest/.engine
	$(@D)/bin/python -c 'import huggingface_hub as hub; model = "$(SMALL_MODEL)"; \
		commit = hub.model_info(model).sha; \
		[hub.hf_hub_download(model, name, revision=commit) for name in hub.list_repo_files(model) \
			if "/" not in name and name.endswith((".json", ".txt", ".safetensors"))]'
	@touch $@

%/.dev: pyproject.toml | %/bin/uv
	$(INSTALL) --editable '.[$(ENGINE)otel]' --group dev
	@touch $@ $*/.engine
