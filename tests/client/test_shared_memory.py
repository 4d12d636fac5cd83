"""`Client.empty`, the choice of transport, and servers with little room."""

import numpy as np
import pytest

from fuseline import Client
from tests.client.kit import IN, LARGE, OUT, SIZES, W, assert_same, fails, fc, put_fc
from tests.harness import Server, wait_until
from tests.server.stubs import integers

MIB = 1 << 20


def shared_bytes(server):
    return server.metric("fuseline_shared_memory_bytes")


@pytest.fixture(scope="module")
def cramped():
    limits = {"message": "64KiB", "queue": "4MiB", "shared-memory": "8MiB"}
    with Server(*(f"--max-{name}-bytes={size}" for name, size in limits.items())) as server:
        with Client(server.address, transport="grpc") as client:
            put_fc(client)
        yield server


def test_buffers_and_their_slices_work_on_every_transport(client, layer):
    for rows in SIZES:
        x, source, out = integers(rows, IN), client.empty((rows, IN)), client.empty((rows, OUT), "float16")
        source[...] = x
        assert client.dense(layer, source, out=out) is out
        assert_same(out, fc(x).astype(np.float16))
        assert_same(client.dense(layer, source[::-2]), fc(x[::-2]))
        assert_same(client.top_k(layer, source, 1)[0], fc(x).max(1, keepdims=True))
        out[...] = -1
        client.dense(layer, x[1:-1], out=out[1:-1])
        assert_same(out[1:-1], fc(x[1:-1]).astype(np.float16))
        assert (out[[0, -1]] == -1).all()
        assert_same(source, x)


def test_buffers_are_used_in_place_and_freed_with_their_last_view(gated, connect):
    wait_until(lambda: not shared_bytes(gated))
    client, x = connect(gated.address), integers(1 << 15, IN)
    source, out = client.empty(x.shape), client.empty((len(x), OUT))
    source[...] = x
    assert_same(client.dense("fc", source, out=out), fc(x))
    assert shared_bytes(gated) == source.nbytes + out.nbytes, "nothing was staged"
    view, size = out[5], out.nbytes
    del source, out
    wait_until(lambda: shared_bytes(gated) == size, what="the input to be freed")
    assert_same(view, fc(x[5]))
    del view
    wait_until(lambda: not shared_bytes(gated), what="the output to be freed")


def test_a_buffer_outlives_its_client_and_is_an_ordinary_array_to_another(server, connect, layer):
    first, second, x = connect(server.address), connect(server.address), integers(LARGE, IN)
    buffer = first.empty(x.shape)
    first.close()
    buffer[...] = x
    assert_same(second.dense(layer, buffer), fc(x))


def test_a_timed_out_call_cannot_write_into_the_next_result(gated, connect):
    client, x = connect(gated.address, transport="shm"), integers(LARGE, IN)
    with gated.switch("gate"):
        with fails("DEADLINE_EXCEEDED"):
            client.dense("gated", x, out=client.empty((LARGE, OUT)), timeout=0.3)
        fresh = client.empty((LARGE, OUT))
    assert_same(client.dense("gated", -x), fc(-x))
    assert not fresh.any()


def test_auto_takes_shared_memory_only_where_it_can_be_had(server, connect, layer, monkeypatch, tmp_path):
    assert connect(server.address).transport == "shm"
    assert connect(server.address, transport="grpc").transport == "grpc"
    # As on another host, the socket is not where the client looks.
    monkeypatch.setenv("FUSELINE_SOCKET_DIR", str(tmp_path))
    client, x = connect(server.address), integers(LARGE, IN)
    assert_same(client.dense(layer, x, out=client.empty((LARGE, OUT))), fc(x))
    assert client.transport == "grpc"
    strict = connect(server.address, transport="shm")
    for use in (lambda: strict.dense(layer, x), lambda: strict.empty(x.shape), lambda: strict.transport):
        with fails("FAILED_PRECONDITION", "needs the server's socket", str(tmp_path)):
            use()


def test_a_client_that_requires_shared_memory_asks_again_at_each_call(server, connect, layer, tmp_path):
    strict, x = connect(server.address, transport="shm"), integers(IN)
    with pytest.MonkeyPatch.context() as patch, fails("FAILED_PRECONDITION"):
        patch.setenv("FUSELINE_SOCKET_DIR", str(tmp_path))
        strict.dense(layer, x)
    assert_same(strict.dense(layer, x), fc(x))


def test_a_server_may_offer_no_shared_memory(start_server):
    server = start_server("--max-shared-memory-bytes", 0)
    with Client(server.address) as client, Client(server.address, transport="shm") as strict:
        assert client.transport == "grpc"
        with fails("FAILED_PRECONDITION", "does not offer shared memory"):
            strict.dense("fc", W)


def test_a_call_may_be_larger_than_every_limit(cramped, connect, transport):
    x = integers(LARGE, IN)
    assert_same(connect(cramped.address, transport=transport).dense("fc", x), fc(x))


def test_a_row_beyond_the_message_limit_names_it(cramped, connect):
    client, wide = connect(cramped.address, transport="grpc"), integers(1, 20_000)
    client.put_layer("wide", wide, replace=True)
    client.put_layer("tall", wide.T, replace=True)
    for name, x in (("wide", wide), ("tall", [[1]])):
        with fails("RESOURCE_EXHAUSTED", "max-message-bytes"):
            client.dense(name, x)
    assert_same(client.dense("fc", W), fc(W))


def test_a_spent_quota_sends_auto_over_grpc_and_fails_shm(cramped, connect):
    wait_until(lambda: not shared_bytes(cramped))
    hoarder, strict = (connect(cramped.address, transport="shm") for _ in range(2))
    auto, x = connect(cramped.address), integers(LARGE, IN)
    hoard = hoarder.empty(8 * MIB // 4)
    assert_same(auto.dense("fc", x, out=auto.empty((LARGE, OUT))), fc(x))
    for use in (lambda: strict.dense("fc", x), lambda: strict.empty(x.shape)):
        with fails("RESOURCE_EXHAUSTED", "--max-shared-memory-bytes"):
            use()
    del hoard
    wait_until(lambda: not shared_bytes(cramped))
    assert_same(strict.dense("fc", x), fc(x))
