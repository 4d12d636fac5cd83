"""What a caller is told of a write is what the server has, now and after a restart."""

import resource

import numpy as np
import pytest

from fuseline_server.catalog import StateFolder
from fuseline_server.catalog.state_format import file_name
from tests.harness import run_server, wait_until
from tests.server.faults import FaultyServer
from tests.server.stubs import Stubs, integers, upload_messages

W, X = integers(5, 8), integers(8)


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def server(tmp_path_factory, state):
    with FaultyServer(tmp_path_factory.mktemp("faults"), "--state-dir", state) as running:
        yield running


@pytest.fixture
def stubs(server):
    with Stubs(server.address) as connected:
        yield connected


def files(state):
    return {path.name: path.read_bytes() for path in state.iterdir()}


@pytest.mark.parametrize("step", ["slow-load", "slow-store"])
def test_an_upload_that_is_cancelled_before_its_commit_changes_nothing(server, stubs, state, step):
    name = stubs.new_layer(W)
    before = files(state)
    with server.switch(step):
        upload = stubs.rpc.PutLayer.future(upload_messages(name, -W, replace=True))
        server.wait_until_held()
        upload.cancel()
        wait_until(lambda: server.counted("CANCELLED", method="PutLayer", layer=name))
    stubs.delete(stubs.new_layer(W))  # writes take turns, so the cancelled one has ended
    assert files(state) == before
    np.testing.assert_array_equal(stubs.dense(name, X), W @ X)


def test_a_deletion_needs_no_descriptor(server, stubs, state):
    name, engine = stubs.new_layer(W), server.family()[0]
    limits = engine.rlimit(resource.RLIMIT_NOFILE)
    engine.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        stubs.delete(name)
    finally:
        engine.rlimit(resource.RLIMIT_NOFILE, limits)
    assert name not in {*stubs.layers(), *(layer.name for layer in StateFolder.check(state))}


def test_scalars_are_stored_and_held_as_scalars(stubs, state):
    tall, vectors = integers(4096, 1), {f"v{i}": np.array(i, np.float32) for i in range(30)}
    plain = stubs.put("plain", tall)
    layer = stubs.put("scalars", tall, None, vectors, epilogue="+".join(["y", *vectors]))
    assert layer.resident_bytes == plain.resident_bytes + 4 * len(vectors)
    assert (state / file_name("scalars")).stat().st_size < 1.5 * tall.nbytes
    np.testing.assert_array_equal(stubs.dense("scalars", np.ones(1, np.float32)), tall[:, 0] + sum(range(30)))


@pytest.mark.parametrize("last_bytes", [b"\x00\x41", b"\xff\xff"], ids=["a number", "NaN"])
def test_a_damaged_weight_stops_the_start_and_is_kept(stubs, state, tmp_path, last_bytes):
    name = file_name(stubs.new_layer(W))
    damaged = (state / name).read_bytes()[:-2] + last_bytes
    (tmp_path / name).write_bytes(damaged)
    start = run_server("--state-dir", tmp_path)
    assert start.returncode == 1
    assert f"{tmp_path / name}: is damaged" in start.stderr
    assert (tmp_path / name).read_bytes() == damaged
