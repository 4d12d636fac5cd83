"""What only a GPU shows. The other tests of the server use the GPU too, where there is one.

None of these takes more than its own share of the GPU, so they can run side by side.
"""

import numpy as np
import pytest
from safetensors.numpy import load_file

from fuseline_server.catalog import StateFolder
from tests.harness import run_server, wait_until
from tests.server.faults import FaultyServer
from tests.server.stubs import Stubs, integers, refused, upload_messages
from tests.server.tables.kit import RemoteTable
from tests.server.transports import TRANSPORTS, Caller

pytestmark = pytest.mark.gpu

MIB = 1 << 20
W, X = integers(5, 8), integers(8)


def reserved(server):
    return server.metric("fuseline_gpu_memory_reserved_bytes")


def test_the_gpu_is_reported(server, stubs):
    stubs.new_layer(W)
    gauges = {sample.name.removeprefix("fuseline_gpu_"): sample.value for sample in server.samples()}
    assert 0 < gauges["memory_reserved_bytes"] <= gauges["memory_used_bytes"] < gauges["memory_total_bytes"]
    assert 0 <= gauges["utilization_ratio"] <= 1


def test_a_full_gpu_refuses_an_upload_and_runs_calls_in_smaller_batches(tmp_path):
    with FaultyServer(tmp_path) as server, Stubs(server.address) as stubs:
        with server.switch("small-gpu"):
            name = stubs.new_layer(W)
        before = reserved(server)
        # The resident form fits in the 128 MiB, so the failure comes when most of them are taken.
        with refused("RESOURCE_EXHAUSTED", "out of memory"):
            stubs.put(name, np.ones((6144, 4096), np.float32), replace=True)
        wait_until(lambda: reserved(server) <= before + 4 * MIB, what="the upload's memory")
        np.testing.assert_array_equal(stubs.dense(name, X), W @ X)

        # What lies between these two takes 64 MiB for a batch, and as much again once it is split.
        up, down, x = integers(1 << 16, 8), integers(8, 1 << 16), integers(2048, 8)
        chain = [stubs.new_layer(np.sign(up)), stubs.new_layer(np.sign(down))]
        np.testing.assert_array_equal(stubs.dense(chain, x), x @ (np.sign(down) @ np.sign(up)).T)
        assert "a batch ran out of memory" in server.log


def test_a_full_gpu_refuses_a_write_and_leaves_the_table_as_it_was(tmp_path):
    flags, vectors = ("--state-dir", tmp_path / "state"), integers(2048, 1024)

    def start_filling(batch):
        ids = range(batch * len(vectors), (batch + 1) * len(vectors))
        # Row 0 is replaced too, so half a write would show.
        return table.start_upsert([0, *ids[1:]], vectors + batch, {"text": [str(batch)] * len(ids)})

    with FaultyServer(tmp_path, *flags) as server, Stubs(server.address) as stubs:
        with server.switch("small-gpu"):
            stubs.new_layer(W)
        table = RemoteTable(stubs, fields={"text": "str"}).create(1024)
        # Sixteen of these would take all the 128 MiB.
        for batch in range(16):
            if (call := start_filling(batch)).exception():
                break
        with refused("RESOURCE_EXHAUSTED", "out of memory", "nothing was changed"):
            call.result()
        count = 1 + batch * (len(vectors) - 1)
        first = {0: ((vectors[0] + batch - 1).tolist(), {"text": str(batch - 1)})}
        assert (table.count(), table.get([0])) == (count, first)
        freed = table.delete(range(1, 3 * len(vectors)))
        table.upsert(range(1, 1 + len(vectors)), vectors)
    with FaultyServer(tmp_path, *flags) as server, Stubs(server.address) as stubs:
        table.stubs = stubs
        assert (table.count(), table.get([0])) == (count - freed + len(vectors), first)


def test_a_layer_that_fits_is_not_refused_for_memory_that_was_only_borrowed(tmp_path):
    # 576 MiB of the 1,024: there is no room for a second copy, though the GPU reports plenty.
    weight, x = np.tile(integers(1152, 8192), (16, 1)), integers(8192)
    np.save(tmp_path / "fc.npy", weight)
    (tmp_path / "modest-gpu").touch()
    with FaultyServer(tmp_path, tmp_path / "fc.npy") as server, Stubs(server.address) as stubs:
        version = stubs.layers()["fc"].version
        np.testing.assert_array_equal(stubs.matvec("fc", x), weight @ x)
    with FaultyServer(tmp_path) as server, Stubs(server.address) as stubs:
        assert stubs.put("fc", weight).version == version
        np.testing.assert_array_equal(stubs.matvec("fc", x), weight @ x)


def test_an_upload_abandoned_on_the_gpu_frees_what_it_took(tmp_path):
    with FaultyServer(tmp_path) as server, Stubs(server.address) as stubs:
        name = stubs.new_layer(W)
        before = reserved(server)
        with server.switch("slow-load"):
            messages = upload_messages(name, np.ones((4096, 4096), np.float32), replace=True)
            upload = stubs.rpc.PutLayer.future(messages)
            server.wait_until_held()
            assert reserved(server) >= before + 64 * MIB
            upload.cancel()
            wait_until(lambda: server.metric("fuseline_requests_total", code="CANCELLED"))
        wait_until(lambda: reserved(server) <= before + 4 * MIB, what="the upload's memory")
        np.testing.assert_array_equal(stubs.dense(name, X), W @ X)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(6000, 2048, 2048), (40, 1 << 18, 64)])
def test_copies_that_overlap_the_kernels_carry_the_right_rows(server, stubs, rows, inputs, outputs):
    weight = integers(outputs, inputs)
    name, xs = stubs.new_layer(weight), [integers(rows, inputs, seed=seed) for seed in range(2)]
    expected = [x @ weight.T for x in xs]
    for kind in TRANSPORTS:
        with Caller(server, kind) as transport:
            calls = [transport.start(name, x) for x in xs * 2]
            for call, y in zip(calls, expected * 2, strict=True):
                assert np.array_equal(call.result(), y), kind
    stubs.delete(name)


def test_a_large_file_and_a_large_upload_agree_and_leave_no_copy_on_the_gpu(start_server, tmp_path):
    weight, x = integers(4099, 4099, dtype=np.float16), integers(4099)
    np.save(tmp_path / "fc.npy", weight)
    from_file, uploaded = start_server(tmp_path / "fc.npy"), start_server("--state-dir", tmp_path / "state")
    with Stubs(from_file.address) as first, Stubs(uploaded.address) as second:
        layer = second.put("fc", weight)
        assert first.layers()["fc"].version == layer.version
        for server, stubs in ((from_file, first), (uploaded, second)):
            wait_until(lambda server=server: reserved(server) < layer.resident_bytes + 28 * MIB)
            np.testing.assert_array_equal(stubs.matvec("fc", x), weight.astype(np.float32) @ x)
    (stored,) = StateFolder.check(tmp_path / "state")
    assert np.array_equal(load_file(stored.path)["weight"], weight)


def test_a_failed_kernel_build_stops_the_server(tmp_path):
    process = run_server(env={"FUSELINE_KERNEL_CACHE": str(tmp_path), "FUSELINE_KERNEL_BUILD": "never"})
    assert process.returncode == 1
    assert "fuseline_kernels build" in process.stderr.splitlines()[-1]
