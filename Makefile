.PHONY: protos
protos:
	.venv/bin/python -m grpc_tools.protoc -I protos --python_out=client --pyi_out=client --grpc_python_out=client protos/fuseline/v1/fuseline.proto
