"""The client's end of a stream, seen by a server that the test scripts."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from fuseline import AsyncClient, Client
from fuseline.v1 import fuseline_pb2 as pb
from fuseline.v1 import fuseline_pb2_grpc
from tests.client.kit import IN, LARGE, assert_same, fails
from tests.server.stubs import integers

LIMITS = {"max_message_bytes": 1 << 20, "max_queue_bytes": 1 << 30, "max_queue_calls": 1000}


class Mirror(fuseline_pb2_grpc.FuselineServicer):
    """Answers each call with its own input, after `meddle(request, response, context)`."""

    def __init__(self):
        self.seen = []
        self.meddle = lambda *_: None

    def Stream(self, requests, context):
        yield pb.StreamResponse(greeting=pb.Greeting(server_id="mirror", **LIMITS))
        for request in requests:
            self.seen.append((context.peer(), request))
            response = pb.StreamResponse(payload=request.payload)
            for call in request.calls:
                response.replies.add(id=call.id, versions=["1"], columns=IN, payload_bytes=call.payload_bytes)
            self.meddle(request, response, context)
            yield response


@pytest.fixture
def mirror():
    server, servicer = grpc.server(ThreadPoolExecutor(32)), Mirror()
    fuseline_pb2_grpc.add_FuselineServicer_to_server(servicer, server)
    servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield servicer
    server.stop(0).wait()


@pytest.fixture
def client(mirror):
    with Client(mirror.address, transport="grpc") as client:
        yield client


def test_waiting_calls_share_a_message(mirror):
    async def run():
        async with AsyncClient(mirror.address, transport="grpc") as client:
            await client.dense("any", x[0])
            return await asyncio.gather(*(client.dense("any", row) for row in x))

    x = integers(500, IN)
    assert_same(np.stack(asyncio.run(run())), x)
    assert max(len(request.calls) for _, request in mirror.seen) > 1


def test_chunks_fit_the_limit_and_use_several_connections(mirror, client):
    assert_same(client.dense("any", x := integers(LARGE, IN)), x)
    chunks = [(peer, call) for peer, request in mirror.seen for call in request.calls if call.rows]
    assert len({peer for peer, _ in chunks}) == 8
    assert max(request.ByteSize() for _, request in mirror.seen) <= LIMITS["max_message_bytes"]
    assert {(call.chunk.total_rows, *call.versions) for _, call in chunks} == {(LARGE, "1")}
    assert sum(call.chunk.last for _, call in chunks) == 1


@pytest.mark.parametrize("mishap", ["retired", "reset", "aborted"])
def test_a_call_survives_what_befalls_its_stream(mirror, client, mishap):
    def meddle(request, response, context):
        if not (request.payload and once.acquire(blocking=False)):
            return
        if mishap == "retired":
            response.retire = True
        elif mishap == "reset":
            context.abort(grpc.StatusCode.INTERNAL, "as a proxy ends a stream")
        else:
            response.replies[0].code = grpc.StatusCode.ABORTED.value[0]

    mirror.meddle = meddle
    for rows in (1, LARGE, 1):
        once = threading.Lock()
        assert_same(client.dense("any", x := integers(rows, IN)), x)
        assert once.locked()


def test_a_waiting_client_keeps_writing_so_that_a_proxy_can_report_a_dead_replica(mirror, client):
    def meddle(request, response, context):
        if request.payload and once.acquire(blocking=False):
            response.Clear()
        elif not request.ByteSize():
            context.abort(grpc.StatusCode.UNAVAILABLE, "the replica died a while ago")

    once, mirror.meddle = threading.Lock(), meddle
    assert_same(client.dense("any", x := integers(IN), timeout=20), x)


def test_a_reply_of_the_wrong_size_is_an_error_and_not_a_result(mirror, client):
    def meddle(_, response, __):
        response.payload = response.payload[:-4]

    mirror.meddle = meddle
    for _known_to_the_client in (False, True):
        with fails("INTERNAL", f"expected a reply of {4 * IN} bytes"):
            client.dense("any", integers(IN))


def test_a_channel_that_tracing_has_wrapped_carries_calls_through_its_interceptor(mirror, monkeypatch):
    class Tracer(grpc.StreamStreamClientInterceptor):
        def intercept_stream_stream(self, continuation, details, requests):
            traced.append(details.method)
            return continuation(details, requests)

    traced, plain = [], grpc.insecure_channel
    monkeypatch.setattr(grpc, "insecure_channel", lambda *a: grpc.intercept_channel(plain(*a), Tracer()))
    with Client(mirror.address, transport="grpc") as client:
        for rows in (1, 1, LARGE):
            assert_same(client.dense("any", x := integers(rows, IN)), x)
    assert set(traced) == {"/fuseline.v1.Fuseline/Stream"}


def test_a_server_of_something_else_is_told_apart_from_none():
    server = grpc.server(ThreadPoolExecutor(1))
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with contextlib.ExitStack() as stack, fails("UNIMPLEMENTED"):
        stack.callback(server.stop, 0)
        stack.enter_context(Client(address)).dense("any", integers(IN))
