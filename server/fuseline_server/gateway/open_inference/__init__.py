"""The Open Inference Protocol (KServe v2), for Triton's clients and tools. Each layer is a model."""

from fuseline_server.gateway.open_inference.service import SERVICE, add_open_inference

__all__ = ["SERVICE", "add_open_inference"]
