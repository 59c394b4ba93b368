PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CUDA_SOURCES = $(shell find attn_backend/csrc -name '*.cu' -o -name '*.cuh')

.PHONY: demo test lint

demo: $(INSTALLED)
	$(BIN)/attn-backend demo

test: $(INSTALLED)
	$(BIN)/python -m pytest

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
