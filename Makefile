PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CUDA_SOURCES = $(shell find attn_backend/csrc -name '*.cu' -o -name '*.cuh') \
	$(wildcard tests/emulator/*/*.h tests/emulator/*/*.cpp)

.PHONY: demo test lint releases

demo: $(INSTALLED)
	$(BIN)/attn-backend demo

test: $(INSTALLED) $(BIN)/nvdisasm-12 .venv/nvrtc-12.6.85 .venv/nvrtc-12.8.93
	$(BIN)/python -m pytest -n 2 --dist loadgroup

# The other releases of vLLM that the plugin serves. `make test` runs their tests if they are there.
releases: .releases/vllm-0.34/.installed .releases/vllm-0.19/.installed

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)
	$(BIN)/mypy

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --editable '.[dev]'
	touch $@

# Tests read the code for Pascal and Volta, which nvdisasm 13 has dropped. Triton 3.6 carries 12.
$(BIN)/nvdisasm-12: | $(INSTALLED)
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --target .venv/triton-3.6 'triton==3.6.*'
	cp .venv/triton-3.6/triton/backends/nvidia/bin/nvdisasm $@
	rm -r .venv/triton-3.6

# Tests also compile with the NVRTCs that PyTorch's builds for CUDA 12.6 and 12.8 bring.
.venv/nvrtc-%: | $(INSTALLED)
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --target $@ nvidia-cuda-nvrtc-cu12==$*

# 0.34 has the same torch as 0.35, so it needs only the packages in which the two differ.
.releases/vllm-0.34/.installed: | $(INSTALLED)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(@D) \
		'vllm==0.34.*' 'transformers<5.23' 'compressed-tensors==0.17.0'
	touch $@

# As a V100's owner installs it, less 1.5 GB of kernels for newer cards.
.releases/vllm-0.19/.installed: pyproject.toml | $(INSTALLED)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	printf '%s\n' flashinfer-cubin flashinfer-python nvidia-cutlass-dsl quack-kernels >$(@D)/unused
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --excludes $(@D)/unused \
		--editable '.[volta]' pytest
	touch $@
