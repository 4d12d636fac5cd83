"""`fuseline health`: the standard gRPC health check, on a bare channel so that it starts fast."""

import json
import time
from argparse import Namespace
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fuseline._endpoint import proxy_options
from fuseline.cli.connection import credentials
from fuseline.cli.exits import Exit

_RETRY_SECONDS = 0.2
_LONGEST_CHECK_SECONDS = 3600.0


def health(options: Namespace) -> Exit:
    deadline = time.monotonic() + (options.timeout or (60 if options.wait else 5))
    while True:
        status, cause = _check(options, min(deadline - time.monotonic(), _LONGEST_CHECK_SECONDS))
        if status == "SERVING" or not options.wait or time.monotonic() + 2 * _RETRY_SECONDS > deadline:
            break
        time.sleep(_RETRY_SECONDS)
    if options.json:
        print(json.dumps({"server": options.server, "status": status, "cause": cause}))
    else:
        print(f"{status}: {cause}" if cause else status)
    # Container health checks give a meaning to 0 and 1 only.
    return Exit.OK if status == "SERVING" else Exit.FAILED


def _check(options: Namespace, timeout: float) -> tuple[str, str | None]:
    with _channel(options) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)  # Its published types lack the methods.
        try:
            reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=timeout)
        except grpc.RpcError as error:
            return "UNREACHABLE", " ".join((error.details() or error.code().name).split())
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status), None


def _channel(options: Namespace) -> grpc.Channel:
    # A channel with its own pool does not inherit the back-off of the attempt before it.
    settings: list[tuple[str, int | str]] = [("grpc.use_local_subchannel_pool", 1)]
    settings += proxy_options(options.server)
    if (tls := credentials(options)) is None:
        return grpc.insecure_channel(options.server, settings)
    if options.tls_server_name:
        settings.append(("grpc.ssl_target_name_override", options.tls_server_name))
    return grpc.secure_channel(options.server, tls, settings)
