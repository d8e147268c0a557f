PYTHON ?= python3
VENV ?= .venv
# What gets installed: this checkout, or a wheel.
PACKAGE ?= .

# With an NVIDIA GPU, the CUDA extra that suits: CUDA 13 needs driver 580, and sm_75 in every GPU.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { found = 1; old += ($$1 + 0 < 580 || $$2 + 0 < 7.5) } \
		END { if (found) print old ? "cuda12" : "cuda13" }')

# An editable install sees changes to the rest as they are made.
NATIVE_SOURCES := pyproject.toml CMakeLists.txt $(wildcard ffi_src/*)
CXX_FILES = $(shell find ffi_src jax_sbgemm tests -name '*.cuh' -o -name '*.cc' -o -name '*.h')
INSTALL = $(VENV)/bin/pip install --quiet $(if $(filter .,$(PACKAGE)),--editable)
PYTEST = $(VENV)/bin/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

.PHONY: demo test quick lint format wheel

demo: $(VENV)/installed
	$(VENV)/bin/sbgemm demo

test: $(VENV)/installed-for-tests
	$(PYTEST)

quick: $(VENV)/installed-for-tests
	$(PYTEST) -m "not slow"

lint: $(VENV)/installed-for-lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/installed-for-lint
	$(VENV)/bin/ruff check --fix-only
	$(VENV)/bin/ruff format
	@$(VENV)/bin/clang-format -i $(CXX_FILES)

wheel:
	.ci/wheel . dist

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(NATIVE_SOURCES) | $(VENV)/bin/pip
	$(INSTALL) '$(PACKAGE)$(if $(CUDA),[$(CUDA)])'
	touch $@

$(VENV)/installed-for-tests: $(NATIVE_SOURCES) | $(VENV)/bin/pip
	$(INSTALL) '$(PACKAGE)[test,$(or $(CUDA),test-no-gpu)]'
	touch $@ $(VENV)/installed

$(VENV)/installed-for-lint: pyproject.toml | $(VENV)/bin/pip
	$(INSTALL) '$(PACKAGE)[lint]'
	touch $@
