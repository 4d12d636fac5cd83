PYTHON ?= python3
BIN := .venv/bin

# With a GPU, nvcc comes from NVIDIA's wheels unless the host has one. Without, take the torch that CI tests.
ifneq ($(shell command -v nvidia-smi),)
COMMA := ,
CUDA := $(if $(shell command -v nvcc),,cuda$(COMMA))
else
CONSTRAINTS := --constraint .ci/constraints.txt
endif

.PHONY: demo test lint protos

demo: .venv/.has-server
	$(BIN)/python examples/demo.py

test: .venv/.has-dev
	$(BIN)/pytest $(PYTEST_FLAGS)

# Also needs buf.
lint: .venv/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror kernels/fuseline_kernels/csrc/* $(shell find benchmarks -name "*.cu" -o -name "*.h")
	buf lint
	buf breaking --against protos/released.binpb

PROTOC := $(BIN)/python -m grpc_tools.protoc -I protos --python_out=client --pyi_out=client

protos: .venv/.has-dev
	$(PROTOC) --grpc_python_out=client protos/fuseline/v1/fuseline.proto
	$(PROTOC) protos/fuseline/open_inference/v2/open_inference.proto

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra that is installed.
.venv/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(CONSTRAINTS) --editable '.[$(CUDA)server,$*]'
	touch $@
