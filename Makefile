PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CUDA_SOURCES = $(shell find attn_backend/csrc -name '*.cu' -o -name '*.cuh') \
	$(wildcard tests/emulator/*/*.h tests/emulator/*/*.cpp)

.PHONY: demo test lint

demo: $(INSTALLED)
	$(BIN)/attn-backend demo

test: $(INSTALLED) $(BIN)/nvdisasm-12 .venv/nvrtc-12.6.85 .venv/nvrtc-12.8.93
	$(BIN)/python -m pytest -n 2 --dist loadgroup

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
