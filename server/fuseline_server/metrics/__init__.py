"""What the server tells Prometheus."""

from fuseline_server.metrics.endpoint import serve_metrics
from fuseline_server.metrics.metrics import Metrics

__all__ = ["Metrics", "serve_metrics"]
