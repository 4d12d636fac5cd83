"""Stubs generated from protos/fuseline/v1 by `make protos`."""
