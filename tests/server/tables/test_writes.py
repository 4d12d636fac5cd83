"""Writes that meet each other, a full device, a full disk, and the end of their table or their server."""

import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from fuseline import _codec as codec
from fuseline.v1 import fuseline_pb2 as pb
from tests.harness import run_server, wait_until
from tests.server.faults import FaultyServer
from tests.server.stubs import Stubs, integers, refused
from tests.server.tables.kit import FIELDS, RemoteTable, as_dictionary


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def server(tmp_path_factory, state):
    with FaultyServer(tmp_path_factory.mktemp("faults"), "--state-dir", state, "--front-ends", 2) as running:
        yield running


def folder_of(state, table):
    (folder,) = (state / "tables").glob(f"{table.name}-*")
    return folder


def queued(server, table, starts):
    """Each write waits behind a first one, which is held at the gate."""
    calls = [table.start_upsert([0], integers(1, 2))]
    server.wait_until_held()
    for start in starts:
        calls.append(start())
        server.wait_for_queue(len(calls))
        table.stubs.layers()  # which asks the engine too, so the write has reached it
    return calls[1:]


def test_writes_that_wait_are_merged_and_act_in_order(server, stubs, state):
    table, one = RemoteTable(stubs, fields=FIELDS).create(2), integers(1, 2)
    table.upsert([1, 2, 3], integers(3, 2))
    starts = [
        lambda: table.start_delete([1, 2]),
        lambda: table.start_upsert([2], one, {"n": [5]}),
        lambda: table.start_upsert([4], one, {"text": ["a"]}),
        lambda: table.start_delete([1, 3]),
        lambda: table.start_upsert([5], one),
        lambda: table.start_delete([5, 6]),
    ]
    with server.switch("slow-write"):
        calls = queued(server, table, starts)
        (server.faults / "fuse").write_text("100")
    assert [calls[index].result().deleted for index in (0, 3, 5)] == [2, 1, 1]
    assert int((server.faults / "fuse").read_text()) == 100 - 2 * 3, "three commits for seven writes"
    (server.faults / "fuse").unlink()
    vector = one[0].tolist()
    assert table.contents() == {0: (vector, {}), 2: (vector, {"n": 5}), 4: (vector, {"text": "a"})}
    written = "fuseline_table_written_rows_total"
    assert [server.metric(written, layer=table.name, change=kind) for kind in ("upsert", "delete")] == [7, 4]


def test_a_write_without_room_on_the_device_fails_alone(server, stubs, state):
    table = RemoteTable(stubs).create(2)
    batches = [[1, 2], [3, 4, 5], [6], [7, 8], range(10, 600_000)]
    starts = [lambda ids=ids: table.start_upsert(ids, integers(len(ids), 2)) for ids in batches]
    with server.switch("no-memory"):
        with server.switch("slow-write"):
            calls = queued(server, table, starts)
        for call in (calls[1], calls[4]):
            with refused("RESOURCE_EXHAUSTED", "out of memory", "nothing was changed"):
                call.result()
        assert table.delete([8]) == 1
    assert sorted(table.ids()) == [0, 1, 2, 6, 7]
    assert not list(folder_of(state, table).glob("*.safetensors"))


def test_a_write_whose_caller_has_left_is_whole_or_absent(server, stubs):
    table, vectors = RemoteTable(stubs).create(2), integers(3, 2)
    starts = [
        lambda: table.start_upsert([1, 2, 3], vectors),
        lambda: table.start_upsert([4, 5, 6], vectors, timeout=1),
    ]
    with server.switch("slow-write"):
        cancelled, late = queued(server, table, starts)
        cancelled.cancel()
        with refused("DEADLINE_EXCEEDED"):
            late.result()
        # It would take the memory of the others, were that given back too early.
        other = table.start_upsert([7, 8, 9], -vectors)
        server.wait_for_queue(4)
        time.sleep(0.1)  # the server's deadline is a little later than the caller's
    other.result()
    server.wait_until_empty()
    assert table.get(range(1, 7)) in ({}, as_dictionary([1, 2, 3], vectors))


def test_writes_that_race_a_replacement_or_a_deletion_meet_one_table(server, each, state):
    table = RemoteTable(each[0]).create(2)
    widths, codes = [2, 3] * 6 + [4], set()

    def keep_writing(stubs, width, count):
        own, vectors = RemoteTable(stubs, table.name), np.full((count, width), width, np.float32)
        while widths:
            codes.add(own.start_upsert(range(count), vectors).code().name)
            codes.add(own.start_delete([0]).code().name)

    with ThreadPoolExecutor(4) as threads:
        sizes = ((2, 3), (3, 3), (2, 3), (3, 400_000))
        writers = [threads.submit(keep_writing, each[n % 2], *size) for n, size in enumerate(sizes)]
        try:
            while widths:
                if len(widths) % 3 == 0:
                    each[1].delete(table.name)
                table.create(width := widths[0], replace=True)
                if width < 4:
                    vector, _ = wait_until(lambda: table.get([1]))[1]
                    assert vector == [width] * width
                del widths[0]
        finally:
            widths.clear()
    assert not any(writer.exception() for writer in writers)
    assert codes - {"NOT_FOUND"} == {"OK", "INVALID_ARGUMENT"}
    assert table.count() == 0
    wait_until(lambda: not list(folder_of(state, table).glob("*.safetensors")), what="the files to go")
    each[0].delete(table.name)
    assert not [path for path in (state / "tables").iterdir() if path.name.startswith(f"{table.name}-")]
    assert "ERROR a" not in server.log


def test_each_search_during_writes_sees_one_state_and_every_acknowledged_write(server, each):
    """State n has the 50 ids from n on, all with the value n."""
    table, written = RemoteTable(each[0]).create(2, metric="dot"), [0]
    queries = codec.encode(np.float32([[1, 0]] * 3))

    def keep_writing():
        for state in range(1, 80):
            table.upsert(range(state + 50), np.full((state + 50, 2), state, np.float32))
            table.delete(range(state))
            written.append(state)

    table.upsert(range(50), np.zeros((50, 2), np.float32))
    with ThreadPoolExecutor(1) as threads:
        writing, seen = threads.submit(keep_writing), set()
        while not writing.done():
            least = written[-1]
            reply = RemoteTable(each[1], table.name).call("Search", queries=queries, k=256)
            for scores, ids in zip(
                codec.decode(reply.scores), np.reshape(reply.ids.ints, (3, -1)), strict=True
            ):
                (state,) = map(int, set(scores[ids >= 0]))
                assert ids[ids >= 0].tolist() in (list(range(state + 50)), list(range(state, state + 50)))
                assert state > least or ids[0] == least
                seen.add(state)
        writing.result()
    assert len(seen) > 1


def test_a_write_outlives_its_gateway_whole(server):
    with Stubs.on(server, gateway := server.gateways()[0]) as stubs, server.switch("slow-write"):
        table, vectors = RemoteTable(stubs).create(2), integers(3, 2)
        call = table.start_upsert([1, 2, 3], vectors)
        server.wait_until_held()
        gateway.kill()
        with refused("UNAVAILABLE"):
            call.result()
    wait_until(lambda: gateway not in server.gateways() and server.metric("fuseline_gateways") == 2)
    with Stubs(server.address) as table.stubs:
        wait_until(table.count)
        assert table.contents() == as_dictionary([1, 2, 3], vectors)


def test_a_listing_that_is_left_unread_is_cut_off(hasty_server):
    with Stubs(hasty_server.address, options=[("grpc.http2.bdp_probe", 0)]) as stubs:
        table = RemoteTable(stubs).create(1, ids="str")
        table.upsert([f"{number:1000}" for number in range(10_000)], np.ones((10_000, 1), np.float32))
        pages = stubs.rpc.ListIds(pb.ListIdsRequest(table=table.name), timeout=30)
        next(pages)
        hasty_server.wait_for_queue(1)
        with hasty_server.switch("hurry"):
            hasty_server.wait_until_empty()
        stubs.delete(table.name)  # gRPC itself keeps a gateway's latest RPC open
        with pytest.raises(grpc.RpcError) as caught:
            list(pages)
        assert caught.value.code().name != "DEADLINE_EXCEEDED"


def test_a_limit_on_the_disk_refuses_a_write_and_leaves_the_table(server, stubs, state):
    table, expected = RemoteTable(stubs).create(256), {}
    limits = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
    for count in (5000, 1000, 50):  # so that the gateway's pool has these sizes
        table.upsert([0] * count, integers(count, 256))
    table.create(256, replace=True)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (600_000, limits[1]))
    try:
        for count in (5000, 1000, 50):
            with refused("RESOURCE_EXHAUSTED", "disk of --state-dir is full", "nothing was changed"):
                while True:
                    rows = range(len(expected), len(expected) + count), integers(count, 256)
                    table.upsert(*rows)
                    expected |= as_dictionary(*rows)
        assert table.count() == len(expected)
    finally:
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, limits)
    assert table.contents() == expected
    table.upsert([10**6], integers(1, 256))
    wait_until(lambda: not list(folder_of(state, table).glob("*.safetensors")), what="the files to go")


def test_room_comes_back_in_the_background(server, stubs, state):
    table, vectors = RemoteTable(stubs).create(256), integers(6000, 256)

    def sizes():
        names = ("fuseline_table_disk_bytes", "fuseline_resident_bytes")
        return [server.metric(name, layer=table.name) for name in names]

    table.upsert(range(6000), vectors)
    on_disk, on_device = sizes()
    assert min(on_disk, on_device) >= vectors.nbytes
    for _ in range(4):
        table.upsert(range(6000), vectors)
    wait_until(lambda: sizes()[0] < 1.5 * on_disk, what="a compaction")
    assert sizes()[1] == on_device
    table.delete(range(10, 6000))
    wait_until(lambda: sizes()[0] < on_disk / 10, what="a compaction")
    assert sum(file.stat().st_size for file in folder_of(state, table).iterdir()) < on_disk / 10
    assert table.contents() == as_dictionary(range(10), vectors[:10])


def test_a_table_replaced_while_it_is_tidied_leaves_the_metrics_to_its_successor(server, stubs):
    table = RemoteTable(stubs).create(2)
    with ThreadPoolExecutor(1) as thread, server.switch("slow-switch"):
        with server.switch("slow-tidy"):
            table.upsert([1, 2, 3], integers(3, 2))
            server.wait_until_held()
            replaced = thread.submit(table.create, 2, replace=True)
            wait_until(lambda: server.metric("fuseline_table_rows", layer=table.name) == 0)
        time.sleep(0.2)  # the tidying ends, with nothing to show for it
    replaced.result()
    assert server.metric("fuseline_table_rows", layer=table.name) == 0


@pytest.mark.parametrize("change", ["delete", "replace"])
def test_the_room_of_a_few_long_strings_comes_back(server, stubs, change):
    table, vectors = RemoteTable(stubs, fields={"text": "str"}).create(2), integers(1000, 2)
    table.upsert(range(1000), vectors, {"text": ["x" * (1 << 20)] * 6 + ["y"] * 994})
    assert server.metric("fuseline_table_disk_bytes", layer=table.name) > 6 << 20
    if change == "delete":
        table.delete(range(6))
    else:
        table.upsert(range(6), vectors[:6], {"text": ["y"] * 6})
    wait_until(
        lambda: server.metric("fuseline_table_disk_bytes", layer=table.name) < 1 << 20, what="a compaction"
    )
    kept = range(6 if change == "delete" else 0, 1000)
    assert table.contents() == as_dictionary(kept, vectors[kept], {"text": ["y"] * len(kept)})


def test_a_backup_under_writes_serves_one_moment_and_a_drain_finishes_its_write(tmp_path, start_server):
    state, backup = tmp_path / "state", tmp_path / "backup"
    with (
        FaultyServer(tmp_path, "--state-dir", state, switches=["small-files"]) as server,
        Stubs(server.address) as stubs,
        ThreadPoolExecutor(1) as threads,
    ):
        layer, table = stubs.new_layer(integers(2, 2)), RemoteTable(stubs).create(2)
        copying, value = threads.submit(run_server, "--state-dir", state, "--backup", backup), 0
        while not copying.done():
            table.upsert(range(100), np.full((100, 2), value := value + 1, np.float32))
        assert copying.result().returncode == 0, copying.result().stderr
        with server.switch("slow-write"):
            last = table.start_upsert([100], integers(1, 2))
            server.wait_until_held()
            server.terminate()
            wait_until(lambda: stubs.health() == "NOT_SERVING")
            with refused("UNAVAILABLE"):
                table.upsert([101], integers(1, 2))
        last.result()
        assert server.wait() == 0
    assert f"{table.name}   101" in run_server("--state-dir", state, "--check").stdout
    shutil.rmtree(state)
    with Stubs(start_server("--state-dir", backup).address) as table.stubs:
        assert table.stubs.layers().keys() == {layer, table.name}
        vectors = [vector for vector, _ in table.contents().values()]
        assert vectors == [vectors[0]] * 100
        table.upsert([100], integers(1, 2))


def test_a_damaged_table_stops_the_start(tmp_path, server, stubs, state):
    table = RemoteTable(stubs).create(256)
    table.upsert(range(1000), integers(1000, 256))
    folder = shutil.copytree(folder_of(state, table), tmp_path / "tables" / folder_of(state, table).name)
    (file,) = folder.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    result = run_server("--state-dir", tmp_path)
    assert result.returncode == 1
    assert f"{folder}: is damaged (the bytes of {file.name}" in result.stderr.splitlines()[-1]
