# Each target makes the environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

# The tests start many processes, and without bytecode each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-long test-intel test-torch decoders lint docs clean

demo: .venv/.has-product
	$(BIN)/nnplug demo

test: .venv/.has-tools
	$(PYTEST) -m "not slow and not long"

test-slow: .venv/.has-tools
	$(PYTEST) -m "slow and not long"

test-long: .venv/.has-tools
	$(PYTEST) -m long

# The OpenCL backend on a second driver: Intel's runtime for x86-64 CPUs, in an environment of its own.
INTEL := $(CURDIR)/.venv/intel
test-intel: .venv/.has-tools $(INTEL)/vendors/intel.icd
	OCL_ICD_VENDORS=$(INTEL)/vendors LD_LIBRARY_PATH=$(INTEL)/lib OPENCL_TEST_DEVICE="Intel(R) OpenCL" \
		$(PYTEST) -m "not slow and not long" $(addprefix tests/plugins/opencl/test_,kernels.py arithmetic.py handles.py programs.py)

# The PyTorch front end, in an environment of its own, so that the other tests stay without torch.
TORCH := .venv/torch
test-torch: $(TORCH)/.has-torch
	$(subst $(BIN),$(TORCH)/bin,$(PYTEST)) tests/registry/pytorch

# Tiny decoders of many families, for the slow tests, which find them by NNPLUG_DECODERS. The builder
# of onnxruntime-genai needs a later transformers than Optimum does, so it has a folder of its own.
decoders: export NNPLUG_DECODERS ?= $(CURDIR)/.venv/decoders
decoders: $(TORCH)/.has-exporters
	$(TORCH)/bin/python -P tests/support/exports.py optimum torch
	PYTHONPATH=$(TORCH)/genai $(TORCH)/bin/python -P tests/support/exports.py genai

lint: .venv/.has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=plugins/sample_npu $(BIN)/lint-imports

docs: .venv/.has-tools
	$(BIN)/zensical build --strict

clean:
	rm -rf .venv site .cache .pytest_cache .mypy_cache .ruff_cache .import_linter_cache .hypothesis

.venv/.has-product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[pocl]"
	touch $@

.venv/.has-tools: .venv/.has-product
	$(BIN)/pip install --quiet --editable ".[pocl,onnxruntime,test,lint,docs]"
	touch $@

$(TORCH)/.has-exporters: $(TORCH)/.has-torch
	$(TORCH)/bin/pip install --quiet --no-compile optimum-onnx==0.1.0 "transformers==4.57.*" onnxruntime
	$(TORCH)/bin/pip install --quiet --no-compile --no-warn-conflicts --upgrade --target $(TORCH)/genai \
		onnxruntime-genai==0.18.0 "transformers==5.*"
	touch $@

$(TORCH)/.has-torch: pyproject.toml | .venv/.has-product
	$(PYTHON) -m venv $(TORCH)
	$(TORCH)/bin/pip install --quiet --no-compile torch==2.13.0 --editable ".[pocl,torch]" pytest pytest-xdist
	touch $@

$(INTEL)/vendors/intel.icd: | .venv/.has-product
	$(PYTHON) -m venv $(INTEL)
	$(INTEL)/bin/pip install --quiet intel-opencl-rt==2026.2.1 intel-cmplr-lib-rt==2026.2.1
	mkdir -p $(@D)
	echo $(INTEL)/lib/libintelocl.so > $@
