"""The tokens, limits and life cycle of the server hold on the Open Inference transport too."""

import threading
import time

import grpc
import numpy as np
import pytest

from fuseline import Client
from tests.harness import wait_until
from tests.interop.triton_calls import Stream, inputs, refused, triton
from tests.server.faults import FaultyServer
from tests.weight_files import random

X = random(2, 4)
READER = {"authorization": "Bearer reader"}


def start(folder, *flags):
    """A server whose layer `gated` gives its input back, once the gate is open."""
    (folder / "readers").write_text("reader")
    (folder / "admins").write_text("admin")
    tokens = ("--token-file", folder / "readers", "--admin-token-file", folder / "admins")
    server = FaultyServer(folder, *tokens, *flags)
    with Client(server.address, token="admin") as client:
        client.put_layer("gated", np.eye(4, dtype=np.float32))
        client.put_layer("wide", random(4096, 4))
    return server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--max-queue-calls", 8, "--max-message-bytes", "1MiB")
    with start(tmp_path_factory.mktemp("guards"), *flags) as running:
        yield running


@pytest.fixture
def nvidia(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


@pytest.mark.parametrize("headers", [None, {"authorization": "Bearer wrong"}])
def test_all_but_the_two_probes_need_a_token(server, nvidia, headers):
    assert (nvidia.is_server_live(headers), nvidia.is_server_ready(headers)) == (True, True)
    for method, arguments in (
        (nvidia.infer, ("gated", inputs(X))),
        (nvidia.is_model_ready, ("gated",)),
        (nvidia.get_model_metadata, ("gated",)),
        (nvidia.get_model_config, ("gated",)),
        (nvidia.get_model_repository_index, ()),
        (nvidia.get_server_metadata, ()),
    ):
        assert method(*arguments, headers=READER)
        with refused("UNAUTHENTICATED", "token"):
            method(*arguments, headers=headers)
    with Stream(server.address, headers=headers) as stream:
        assert stream.receive().status() == "StatusCode.UNAUTHENTICATED"
    assert server.metric("fuseline_requests_total", method="ModelStreamInfer", code="UNAUTHENTICATED")


def test_the_largest_batch_fits_a_message_and_one_more_row_is_refused(server, nvidia):
    rows = nvidia.get_model_config("wide", headers=READER).config.max_batch_size
    with refused("RESOURCE_EXHAUSTED", "--max-message-bytes"):
        nvidia.infer("wide", inputs(random(rows + 1, 4)), headers=READER)
    with Stream(server.address, headers=READER) as stream:
        stream.send("wide", random(rows + 1, 4))
        stream.send("wide", random(rows, 4), request_id="\N{GRINNING FACE}" * 1024)
        assert "--max-message-bytes" in stream.receive().message()
        assert stream.receive().as_numpy("y").shape == (rows, 4096)


def test_a_full_queue_refuses_and_what_it_holds_is_still_answered(server, nvidia):
    with Stream(server.address, headers=READER) as stream:
        with server.switch("gate"):
            for _ in range(9):
                stream.send("gated", X)
            wait_until(
                lambda: server.metric("fuseline_requests_total", layer="gated", code="RESOURCE_EXHAUSTED")
            )
            with refused("RESOURCE_EXHAUSTED", "--max-queue-calls"):
                nvidia.infer("gated", inputs(X), headers=READER)
        for _ in range(8):
            np.testing.assert_allclose(stream.receive().as_numpy("y"), X, rtol=1e-6)
        assert "--max-queue-calls" in stream.receive().message()


def test_a_cancelled_stream_leaves_nothing_in_the_queue(server):
    with server.switch("gate"):
        with Stream(server.address, headers=READER) as stream:
            stream.send("gated", X)
            server.wait_until_held()
            stream.send("wide", X)
            stream.send("gated", X)
            server.wait_for_queue(3)
        # The calls are counted once the runner, which is at the gate, has let go of them.
        time.sleep(0.3)  # for the cancellation to arrive
    server.wait_for_queue(0)
    assert server.metric("fuseline_requests_total", code="CANCELLED") == 3
    assert server.metric("fuseline_queue_bytes") == 0
    assert "ERROR" not in server.log


def test_a_stream_whose_replies_are_not_read_stops_being_read(server):
    request = triton.service_pb2.ModelInferRequest(model_name="wide", raw_input_contents=[bytes(32 * 16)])
    request.inputs.add(name="x", datatype="FP32", shape=(32, 4))
    finished = threading.Event()

    def requests():
        while not finished.wait(0.002):
            yield request

    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        stub = triton.service_pb2_grpc.GRPCInferenceServiceStub(channel)
        call = stub.ModelStreamInfer(requests(), metadata=list(READER.items()))
        wait_until(lambda: server.metric("fuseline_queue_bytes") > 16 << 20)
        assert not finished.wait(0.5)
        # The backlog, and the eight calls that the queue may have held when it was reached.
        assert server.metric("fuseline_queue_bytes") < (16 + 8 * 0.5 + 1) * (1 << 20)
        finished.set()
        call.cancel()
    wait_until(lambda: server.metric("fuseline_queue_bytes") == 0)


def test_a_drain_answers_what_it_has_accepted_and_ends_every_stream(tmp_path):
    with (
        start(tmp_path) as server,
        triton.InferenceServerClient(server.address) as nvidia,
        Stream(server.address, headers=READER) as busy,
        Stream(server.address, headers=READER) as idle,
    ):
        idle.send("gated", X)
        idle.receive()
        with server.switch("gate"):
            busy.send("gated", X)
            server.wait_until_held()
            server.terminate()
            ended = idle.receive()
            assert (ended.status(), ended.message()) == (
                "StatusCode.UNAVAILABLE",
                "the server is shutting down",
            )
            assert (nvidia.is_server_live(), nvidia.is_server_ready()) == (True, False)
            assert not nvidia.is_model_ready("gated", headers=READER)
            with refused("UNAVAILABLE", "shutting down"):
                nvidia.infer("gated", inputs(X), headers=READER)
        np.testing.assert_allclose(busy.receive().as_numpy("y"), X, rtol=1e-6)
        assert busy.receive().status() == "StatusCode.UNAVAILABLE"
        assert server.wait() == 0
    assert "still open" not in server.log
