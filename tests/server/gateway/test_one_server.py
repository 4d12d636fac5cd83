"""Whichever gateway a caller reaches, it meets the same server."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server import port
from fuseline_server.errors import StartupError
from tests.client.kit import IN, W, assert_same
from tests.client.peers import GrpcPeer, SocketPeer, dense
from tests.harness import (
    cpu_seconds,
    descriptors,
    private_bytes,
    resident_bytes,
    run_server,
    stopped,
    wait_until,
)
from tests.server.stubs import Stubs, integers, output, refused, unique_name, upload_messages
from tests.server.tables.kit import RemoteTable, as_dictionary, ids_of

CALLS, MIB = 32, 1 << 20
X = integers(IN)


def test_gateways_load_no_torch(server, each):
    for stubs in each:
        stubs.top_k(stubs.new_layer(W), X, 3)
    loaded = [any("libtorch" in region.path for region in one.memory_maps()) for one in server.family()]
    assert loaded == [True, False, False]


def test_connections_are_shared_out_and_leave_nothing_open(server, each):
    name, family, used = each[0].new_layer(W), server.family(), set()
    for stubs in each:
        stubs.dense(name, X)
    before, known = descriptors(family), {process: server.peers_of(process) for process in family}
    for _ in range(30):
        with Stubs(server.address) as own:
            assert_same(own.dense(name, X), W @ X)
            used |= {process for process in family if server.peers_of(process) - known[process]}
    assert used == set(family[1:])
    wait_until(lambda: descriptors(family) <= before, what="the connections to close")


def test_all_give_the_same_identity_and_limits(server, each):
    assert each[0].info() == each[1].info()
    for stubs in each:
        with GrpcPeer(server, stubs) as peer:
            assert peer.greeting.server_id == each[0].info().server_id
            assert (peer.greeting.max_queue_calls, peer.greeting.max_queue_bytes) == (CALLS, 64 * MIB)


@pytest.mark.parametrize(("rows", "room", "flag"), [(1, CALLS, "--max-queue-calls"), (60_000, 2, "-bytes")])
def test_what_one_gateway_has_accepted_fills_the_queue_for_all(server, each, rows, room, flag):
    name, x = each[0].put(f"gated.{unique_name()}", W).name, integers(rows, IN)
    with server.switch("gate"):
        calls = [each[0].start_dense(name, x) for _ in range(room)]
        server.wait_for_queue(room)
        with refused("RESOURCE_EXHAUSTED", flag):
            each[1].dense(name, x)
    assert all(np.array_equal(output(call), x @ W.T) for call in calls)


def test_a_change_is_served_by_every_gateway_once_it_is_acknowledged(each):
    name = unique_name()
    for turn in range(1, 11):
        writer, reader = each[turn % 2], each[1 - turn % 2]
        for scale in (turn, -turn):
            version = writer.put(name, scale * W, replace=True).version
            assert_same(reader.dense(name, X), scale * W @ X)
            assert reader.layers()[name].version == version
        writer.delete(name)
        with refused("NOT_FOUND"):
            reader.dense(name, X)


def test_a_change_is_not_acknowledged_while_a_gateway_has_not_heard_of_it(server, each):
    name = each[0].new_layer(W)
    with stopped(server.gateways()[1]):
        upload = each[0].rpc.PutLayer.future(upload_messages(name, -W, replace=True))
        time.sleep(0.3)
        assert not upload.done()
    upload.result()
    assert_same(each[1].dense(name, X), -W @ X)


@pytest.mark.parametrize(("second_width", "code"), [(IN, "OK"), (IN // 2, "INVALID_ARGUMENT")])
def test_a_call_whose_chunks_reach_several_gateways_counts_once(server, each, second_width, code):
    name, key = each[0].new_layer(W), int.from_bytes(os.urandom(8))
    for number, width in enumerate((IN, second_width, second_width, IN)):
        chunk = pb.Chunk(key=key, total_rows=4, continues=number > 0, last=number == 3)
        with GrpcPeer(server, each[number % 2]) as peer:
            call = dense(1, layer=name, chunk=chunk, columns=width, payload_bytes=4 * width)
            assert peer.ask(call, X[:width].tobytes())[0] == ("OK" if width == IN else code)
    assert server.counted(code, layer=name, method="DenseLayer") == 1
    assert server.metric("fuseline_requests_total", layer=name, method="DenseLayer") == 1


def test_a_ticket_from_any_gateway_admits_once_to_any(server, each):
    name, request = each[0].new_layer(W), pb.ServerInfoRequest(want_ticket=True)
    for stubs in each:
        offers = [stubs.rpc.ServerInfo(request) for _ in each]
        # Clients of the socket go to the gateway that has the fewest, so these two reach one each.
        with SocketPeer(server, offers[0].ticket) as one, SocketPeer(server, offers[1].ticket) as two:
            for peer in (one, two):
                assert_same(peer.ask(dense(1, layer=name), X.tobytes())[1], W @ X)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as again:
            again.connect(offers[0].socket_path)
            again.send(pb.StreamRequest(ticket=offers[0].ticket).SerializeToString())
            assert again.recv(4096) == b""


def test_a_large_unary_call_holds_up_its_own_gateway_at_most(server, each):
    name, x = each[0].put(f"gated.{unique_name()}", W[:1]).name, np.ones((240_000, IN), np.float32)
    engine, own, _ = server.family()
    each[0].dense(name, x[:70_000])  # the engine's memory for a full batch
    before = private_bytes([engine])
    with server.switch("gate"):
        large = each[0].start_dense(name, x)
        server.wait_until_held()
        assert private_bytes([engine]) - before < x.nbytes / 2
        own.suspend()
    with stopped(own):
        assert_same(each[1].dense(name, x[:70_000]), x[:70_000] @ W[:1].T)
        assert_same(each[1].dense(name, X), W[:1] @ X)
        assert not large.done()
    assert np.array_equal(output(large), x @ W[:1].T)


def test_another_server_cannot_share_the_port(server):
    process = run_server("--port", server.port, "--device", "cpu")
    assert process.returncode == 1
    assert "Address already in use" in process.stderr.splitlines()[-1]


def test_nor_can_one_that_starts_while_no_gateway_listens():
    with (
        port.reserved("127.0.0.1", 0, "--port") as number,
        pytest.raises(StartupError, match="Address already in use"),
        port.reserved("127.0.0.1", number, "--port"),
    ):
        pass


def test_the_process_metrics_cover_every_process(server):
    def agree():
        used = cpu_seconds(family)
        reported = {sample.name: sample.value for sample in server.samples()}
        # Each margin is well below one gateway's share.
        return (
            abs(reported["process_resident_memory_bytes"] - resident_bytes(family)) < 8 * MIB
            and abs(reported["process_open_fds"] - descriptors(family)) < 5
            and reported["process_cpu_seconds_total"] >= used - 0.01
            and abs(reported["process_start_time_seconds"] - family[0].create_time()) < 5
        )

    family = server.family()
    wait_until(agree, 10, "the metrics to agree with /proc")
    assert server.metric("fuseline_gateways") == 2


def test_an_idle_server_uses_next_to_no_cpu_time(server, each):
    family, name = server.family(), each[0].new_layer(W)
    with GrpcPeer(server, each[0]) as remote, SocketPeer(server) as local:
        for peer in (remote, local):
            peer.ask(dense(1, layer=name), X.tobytes())
        before = cpu_seconds(family)
        time.sleep(1.5)
        assert cpu_seconds(family) - before < 0.1


def test_an_announced_call_gets_one_reply_and_one_that_never_comes_leaves_the_server_idle(server, each):
    def is_idle():
        before = cpu_seconds(family)
        time.sleep(0.5)
        return cpu_seconds(family) - before < 0.1

    family, name = server.family(), each[0].new_layer(W)
    with SocketPeer(server) as peer:
        peer.send(expect_call=True)
        code, y = peer.ask(dense(1, layer=name), X.tobytes())
        assert (code, y.tolist()) == ("OK", (W @ X).tolist())
        peer.send(expect_call=True)
        wait_until(is_idle, what="the server to stop polling")


def test_table_calls_and_uploads_fail_too_when_the_engine_is_silent(server, each):
    table, rows = RemoteTable(each[0]).create(256), integers(3000, 256)
    table.upsert([0], rows[:1])
    with stopped(server.family()[0]), ThreadPoolExecutor(1) as pool:
        calls = [
            table.start_upsert([1], rows[1:2]),
            table.start_upsert(range(3000), rows),  # for which the pool may have to grow
            table.start("GetRows", ids=ids_of([0])),
            pool.submit(table.ids),
            each[0].rpc.PutLayer.future(upload_messages(unique_name(), W), timeout=120),
        ]
        for call in calls:
            with refused("UNAVAILABLE", "may or may not"):
                call.result()
    wait_until(lambda: all(stubs.health() == "SERVING" for stubs in each) and table.count() > 1)
    assert table.get([0, 1]) == as_dictionary([0, 1], rows[:2])
    each[0].delete(table.name)
    server.wait_until_empty()


def test_gateways_whose_engine_is_silent_refuse_calls_until_it_is_back(server, each):
    name = each[0].new_layer(W)
    each[0].dense(name, X)
    with stopped(server.family()[0]):
        waiting = [stubs.start_dense(name, X) for stubs in each]
        for stubs, call in zip(each, waiting, strict=True):
            with refused("UNAVAILABLE", "engine"):
                call.result()
            assert stubs.health() == "NOT_SERVING"
            with refused("UNAVAILABLE", "engine"):
                stubs.dense(name, X)
    for stubs in each:
        wait_until(lambda stubs=stubs: stubs.health() == "SERVING")
        assert_same(stubs.dense(name, -X), -W @ X)
    server.wait_until_empty()
