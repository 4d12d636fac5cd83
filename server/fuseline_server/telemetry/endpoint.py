"""The HTTP endpoint that Prometheus scrapes."""

import logging
import sys
from collections.abc import Callable, Iterable
from typing import cast
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import make_wsgi_app, start_http_server

from fuseline_server.errors import StartupError
from fuseline_server.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)


def serve_metrics(metrics: Metrics, host: str, port: int, healthy: Callable[[], bool]) -> int:
    """Serve from a thread of its own, so that a busy event loop can still be watched. Returns the port."""
    scrape = make_wsgi_app(metrics.registry)

    def answer(request: WSGIEnvironment, begin: StartResponse) -> Iterable[bytes]:
        if request["PATH_INFO"] in ("/", "/metrics"):
            return cast(Iterable[bytes], scrape(request, begin))
        if request["PATH_INFO"] != "/healthz":
            status = "404 Not Found"
        else:
            status = "200 OK" if healthy() else "503 Service Unavailable"
        begin(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    try:
        server, _ = start_http_server(port, host, metrics.registry)
    except OSError as error:
        raise StartupError(
            f"cannot serve metrics on {host}:{port}: {error.strerror}; choose another with --metrics-port"
        ) from None
    server.set_app(answer)
    server.handle_error = _log_failure  # type: ignore[method-assign,assignment]
    return server.server_port


def _log_failure(*_: object) -> None:
    """The default prints a traceback, even for a probe that resets its connection."""
    if not isinstance(sys.exception(), ConnectionError):
        logger.exception("a scrape failed")
