"""With --front-ends. To run any other test behind them, set FUSELINE_FRONT_ENDS=2."""

import os
import queue
import signal
import time

import numpy as np
import psutil
import pytest

from fuseline import FuselineError, codec, framing
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.settings import Settings
from fuseline_server.transports import port
from fuseline_server.transports.front_ends.arena import ARENA_BYTES
from tests.harness import open_paths, run_server, wait_until
from tests.server import test_bad_days, test_metrics, test_roads, test_unary
from tests.server.faults import FaultyServer
from tests.server.roads import Road
from tests.server.stubs import Stubs, dense_request, integers, refused

MIB = 1 << 20
W, X = integers(4, 8), integers(8)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with FaultyServer(tmp_path_factory.mktemp("faults"), "--front-ends", 2) as running:
        yield running


@pytest.fixture
def tight(server):
    return server


# These hold behind front ends as they do without.
test_same_bits = test_roads.test_an_answer_has_the_same_bits_on_every_road_alone_and_in_a_crowd
test_swap = test_roads.test_a_swap_under_load_fails_no_call_and_mixes_no_weights
test_gone_callers = test_roads.test_work_whose_caller_has_gone_is_not_run
test_stalled_callers = test_bad_days.test_callers_who_never_send_their_request_hold_nobody_up
test_abandoned_upload = test_bad_days.test_an_upload_abandoned_half_way_frees_its_spool
test_counts = test_metrics.test_calls_and_refusals_are_counted_by_method_layer_and_code
test_large_reply = test_unary.test_a_request_larger_than_a_batch_comes_back_whole
test_reflection = test_unary.test_reflection_describes_the_service


def front_ends(server):
    return psutil.Process(server.pid).children()


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_connections_are_shared_out_and_calls_leave_nothing_open(server, stubs):
    name, processes = stubs.new_layer(W), [psutil.Process(server.pid), *front_ends(server)]
    before, used = [process.num_fds() for process in processes], set()
    for _ in range(40):
        with Stubs(server.address) as own:
            np.testing.assert_array_equal(own.dense(name, X), W @ X)
            for process in processes:
                if any(c.laddr.port == server.port and c.raddr for c in process.net_connections()):
                    used.add(process)
    assert used == set(processes[1:])
    wait_until(lambda: all(p.num_fds() <= count for p, count in zip(processes, before, strict=True)))
    assert not any("libtorch" in region.path for p in processes[1:] for region in p.memory_maps())


def placed_messages(server):
    """Each is an `os.pipe` that the engine's process shares with a front end."""
    theirs = {path for helper in front_ends(server) for path in open_paths(helper.pid)}
    return sum(path.startswith("pipe:") for path in theirs.intersection(open_paths(server.pid)))


def test_wide_rows_wait_in_the_arenas_or_beside_them_and_give_their_room_back(server, stubs):
    weight = integers(3, 1 << 20)
    name, count = stubs.put("gated.wide", weight).name, 2 * ARENA_BYTES // weight[0].nbytes + 4
    rows = integers(count, 1 << 20)
    with Road(server, "grpc") as road:
        road.dense(name, rows[0])
        with server.switch("gate"):
            calls = [road.start(name, row) for row in rows]
            server.wait_for_queue(count)
            assert 0 < placed_messages(server) < count
            for call in calls[::3]:
                call.cancel()
        for call, row in zip(calls, rows, strict=True):
            if not call.cancelled():
                np.testing.assert_array_equal(call.result(), weight @ row)
        stubs.delete(name)
        for call in [road.start(name, row) for row in rows[:4]]:
            with pytest.raises(FuselineError, match=name):
                call.result()
        wait_until(lambda: not placed_messages(server), 5, "the arenas to empty")


@pytest.mark.parametrize(
    ("tail", "code"),
    [
        (b"\xff", "INVALID_ARGUMENT"),
        (pb.StreamRequest(pieced_bytes=1 << 30).SerializeToString(), "RESOURCE_EXHAUSTED"),
    ],
)
def test_a_message_that_ends_its_stream_gives_its_room_back(server, stubs, tail, code):
    message = framing.pack(pb.StreamRequest(), [memoryview(bytes(8 * MIB))]) + tail
    with refused(code):
        list(stubs.channel.stream_stream("/fuseline.v1.Fuseline/Stream")(iter([message]), timeout=30))
    wait_until(lambda: not placed_messages(server), 5, "the arenas to empty")


def test_a_row_in_an_arena_is_charged_to_the_queue(start_server):
    server = start_server("--front-ends", 1, "--max-queue-bytes", 2 * MIB)
    with Stubs(server.address) as stubs, Road(server, "grpc") as road:
        name = stubs.new_layer(integers(1, 1 << 20))
        for call in [road.start(name, integers(1 << 20)) for _ in range(4)]:
            with pytest.raises(FuselineError, match="--max-queue-bytes"):
                call.result()


def test_odd_calls_get_their_status(stubs):
    with refused("UNIMPLEMENTED"):
        stubs.channel.unary_unary("/fuseline.v1.Fuseline/Absent")(b"", timeout=30)
    with refused("INVALID_ARGUMENT"):
        stubs.channel.unary_unary("/grpc.health.v1.Health/Check")(b"\xff", timeout=30)
    with refused("INVALID_ARGUMENT", "got none"):
        stubs.channel.stream_unary("/fuseline.v1.Fuseline/DenseLayer")(iter(()), timeout=30)
    stubs.options["metadata"] = [("trace-bin", b"\xff")]
    assert stubs.info().writable


def test_a_reply_that_is_not_read_stays_charged_to_the_queue(server, stubs):
    request, never = dense_request(stubs.new_layer(integers(4096, 1)), integers(4096, 1)), queue.SimpleQueue()
    never.put(request.SerializeToString())
    call = stubs.channel.stream_stream("/fuseline.v1.Fuseline/DenseLayer")(iter(never.get, None))
    wait_until(lambda: server.metric("fuseline_requests_total", layer=request.layer, method="DenseLayer"))
    time.sleep(0.5)
    assert server.metric("fuseline_queue_bytes") >= 64 * MIB
    call.cancel()
    never.put(None)
    wait_until(lambda: server.metric("fuseline_queue_bytes") == 0)


def test_another_server_cannot_share_the_port(server):
    process = run_server("--port", server.port, "--front-ends", 1)
    assert process.returncode == 1
    assert "Address already in use" in process.stderr.splitlines()[-1]


def test_nor_can_one_that_starts_before_the_first_has_begun_to_listen():
    with port.reserve(Settings(port=0)) as reservation, port.claim(Settings(), reservation):
        process = run_server("--port", reservation.getsockname()[1], "--front-ends", 1)
    assert process.returncode == 1
    assert "Address already in use" in process.stderr.splitlines()[-1]


def test_tokens_hold_and_a_signal_to_every_process_is_one_drain(tmp_path):
    (tmp_path / "token").write_text("secret")
    tokens = ("--token-file", tmp_path / "token", "--admin-token-file", tmp_path / "token")
    with (
        FaultyServer(tmp_path, "--front-ends", 2, *tokens) as server,
        Stubs(server.address, "secret") as stubs,
    ):
        stubs.put("gated", W)
        with Stubs(server.address, "wrong") as stranger, refused("UNAUTHENTICATED"):
            stranger.dense("gated", X)
        helpers = front_ends(server)
        with server.switch("gate"):
            call = stubs.start_dense("gated", X)
            server.wait_until_held()
            for pid in (*(helper.pid for helper in helpers), server.pid):
                os.kill(pid, signal.SIGTERM)
            wait_until(lambda: stubs.health() == "NOT_SERVING")
        np.testing.assert_array_equal(codec.decode(call.result().output), W @ X)
        assert server.wait() == 0
        assert all(map(gone, helpers))
        assert " ERROR " not in server.log


@pytest.mark.parametrize("victim", ["front end", "engine"])
def test_when_one_process_is_killed_all_end(start_server, victim):
    server = start_server("--front-ends", 2)
    helpers = front_ends(server)
    if victim == "engine":
        server.kill()
    else:
        helpers[0].kill()
        assert server.wait() == 1
        assert "a front end has died" in server.log
    wait_until(lambda: all(map(gone, helpers)), what="the front ends to exit")
