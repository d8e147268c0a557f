PYTHON ?= python3
VENV ?= .venv
# What gets installed: this checkout, or a wheel.
PACKAGE ?= .

# With an NVIDIA GPU, the CUDA extra that suits: CUDA 13 needs driver 580, and sm_75 in every GPU.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { found = 1; old += ($$1 + 0 < 580 || $$2 + 0 < 7.5) } \
		END { if (found) print old ? "cuda12" : "cuda13" }')

SOURCES := pyproject.toml CMakeLists.txt $(wildcard ffi_src/*) \
	$(wildcard jax_sbgemm/*.py jax_sbgemm/*/*.py jax_sbgemm/_cuda/kernels/*)

.PHONY: demo test

demo: $(VENV)/installed
	$(VENV)/bin/sbgemm demo

test: $(VENV)/installed-for-tests
	$(VENV)/bin/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(SOURCES) | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet '$(PACKAGE)$(if $(CUDA),[$(CUDA)])'
	touch $@

$(VENV)/installed-for-tests: $(SOURCES) | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet '$(PACKAGE)[test,$(or $(CUDA),test-no-gpu)]'
	touch $@ $(VENV)/installed
