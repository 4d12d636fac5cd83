"""The Open Inference Protocol (KServe v2), for Triton's clients and tools. Each layer is a model."""

from fuseline_server.transports.open_inference.service import SERVICE, OpenInferenceTransport

__all__ = ["SERVICE", "OpenInferenceTransport"]
