"""The health service, which needs no token, and the paths of the metrics port."""

import queue

import pytest
from google.protobuf.struct_pb2 import Struct
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from tests.harness import private_bytes, wait_until
from tests.server.stubs import refused

MIB = 1 << 20


def test_list_gives_every_service(stubs):
    # A Struct has the reply's layout: a map in field 1, whose values have an enum in field 1.
    reply = stubs.channel.unary_unary("/grpc.health.v1.Health/List", None, Struct.FromString)(b"", timeout=30)
    services = ("", "fuseline.v1.Fuseline", "inference.GRPCInferenceService")
    statuses = {name: value.null_value for name, value in reply.fields.items()}
    assert statuses == dict.fromkeys(services, HealthCheckResponse.SERVING)


def test_watches_keep_nothing_of_their_requests(server, stubs):
    before, watches = private_bytes(server.gateways()), []
    for number in range(64):
        watches.append(stubs.health_rpc.Watch(HealthCheckRequest(service=str(number).ljust(4 * MIB, "x"))))
        assert next(watches[-1]).status == HealthCheckResponse.SERVICE_UNKNOWN
    assert private_bytes(server.gateways()) - before < 64 * MIB


def test_a_watch_takes_one_request(stubs):
    with refused("INVALID_ARGUMENT", "one HealthCheckRequest"):
        next(stubs.channel.stream_stream("/grpc.health.v1.Health/Watch")(iter([b"", b""]), timeout=30))


def test_a_caller_who_never_sends_its_request_fails_no_probe(stubs):
    nothing = queue.SimpleQueue()
    stalled = stubs.channel.stream_unary("/grpc.health.v1.Health/Check").future(iter(nothing.get, None))
    assert [stubs.health() for _ in range(3)] == ["SERVING"] * 3
    assert stalled.cancel()
    nothing.put(None)


@pytest.mark.parametrize(
    ("path", "status"), [("/", 200), ("/metrics?name[]=x", 200), ("/healthz", 200), ("/ready", 404)]
)
def test_the_metrics_port_answers_only_its_own_paths(server, path, status):
    assert server.http_status(path) == status


def test_healthz_fails_as_soon_as_a_drain_begins(start_server):
    server = start_server("--drain-delay", 60)
    server.terminate()
    wait_until(lambda: server.http_status("/healthz") != 200, what="the drain")
    assert (server.http_status("/healthz"), server.http_status("/metrics")) == (503, 200)
