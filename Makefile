# Each target makes the environments that it needs, in .venv*. They need Python 3.10 or later.
PYTHON ?= python3
SMALL_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
MODEL ?= $(SMALL_MODEL)
# The vLLM of `make run`: one of those below. The contest's DCU has 0.18.
VLLM ?= 0.18
# More arguments for `everytoken serve` or for pytest, as in: make run ARGS='--port 9000'
ARGS ?=
# How many processes run tests at once. 0 runs them in pytest's own.
WORKERS ?= 2

# The vLLMs that we support. Each of those between has an extra, such as engine-0-35.
OLDEST := 0.18
BETWEEN := 0.21 0.35
NEWEST := 0.36

venv = .venv$(if $(filter $(OLDEST),$1),,-$(if $(filter $(NEWEST),$1),latest,$1))
SERIES := $(filter $(VLLM) $(basename $(VLLM)),$(OLDEST) $(BETWEEN) $(NEWEST))
VENV := $(call venv,$(or $(SERIES),$(error VLLM must be one of $(OLDEST) $(BETWEEN) $(NEWEST))))

# What each environment holds, and the Python versions that it takes. .venv-plain has no torch.
ENGINE = $(subst .,-,$(@D:.venv%=engine%)),
.venv-plain/%: ENGINE :=
PYTHONS := 11 14
.venv/%: PYTHONS := 10 13
.venv-0.21/%: PYTHONS := 10 14
.venv-plain/%: PYTHONS := 10 99

INSTALL = $(@D)/bin/uv pip install --python $(@D)/bin/python
PYTEST = PATH="$(CURDIR)/$(<D)/bin:$$PATH" OMP_NUM_THREADS=1 \
	pytest -n $(WORKERS) --dist loadgroup --no-loadscope-reorder
# Without cached bytecode, vLLM takes minutes to start.
unexport PYTHONDONTWRITEBYTECODE

LATER_TESTS := $(addprefix test-,$(BETWEEN) $(NEWEST))
.PHONY: run check test test-all test-$(OLDEST) $(LATER_TESTS) lint lint-plain format
.PRECIOUS: %/bin/uv %/.engine
.SECONDEXPANSION:

run: $(VENV)/.engine $(if $(filter $(SMALL_MODEL),$(MODEL)),$(filter-out .venv/%,$(VENV)/.model))
	@exec $(VENV)/bin/everytoken serve $(MODEL) $(ARGS)

# These tests often wait, and their tables are too small to gain from threads.
check: WORKERS := 3
check: .venv-plain/.dev lint-plain
	POLARS_MAX_THREADS=1 $(PYTEST) -m 'not engine and not slow' $(ARGS)

test: test-$(OLDEST) test-$(NEWEST)

test-all: test $(LATER_TESTS)

test-$(OLDEST): .venv/.dev
	$(PYTEST) $(ARGS)

# Status 5 says that no test was chosen, as happens when ARGS names others.
$(LATER_TESTS): test-%: $$(call venv,$$*)/.dev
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

# From 0.35, vLLM lists a model's files by commit, which some mirrors of Hugging Face do only by
# branch. With the files already in the cache, it needs no list.
%/.model: | %/.engine
	$(@D)/bin/python -c 'import huggingface_hub as hub; model = "$(SMALL_MODEL)"; \
		commit = hub.model_info(model).sha; \
		[hub.hf_hub_download(model, name, revision=commit) for name in hub.list_repo_files(model) \
			if "/" not in name and name.endswith((".json", ".txt", ".safetensors"))]'
	@touch $@

%/.dev: pyproject.toml | %/bin/uv
	$(INSTALL) --editable '.[$(ENGINE)otel]' --group dev
	@touch $@ $*/.engine
