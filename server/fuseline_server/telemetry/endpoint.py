"""The HTTP endpoint that Prometheus scrapes."""

import logging
import sys

from prometheus_client import start_http_server

from fuseline_server.errors import StartupError
from fuseline_server.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)


def serve_metrics(metrics: Metrics, host: str, port: int) -> int:
    """Serve from a thread of its own, so that a busy event loop can still be watched. Returns the port."""
    try:
        server, _ = start_http_server(port, host, metrics.registry)
    except OSError as error:
        raise StartupError(
            f"cannot serve metrics on {host}:{port}: {error.strerror}; choose another with --metrics-port"
        ) from None
    server.handle_error = _log_failure  # type: ignore[method-assign,assignment]
    return server.server_port


def _log_failure(*_: object) -> None:
    """The default prints a traceback, even for a probe that resets its connection."""
    if not isinstance(sys.exception(), ConnectionError):
        logger.exception("a scrape failed")
