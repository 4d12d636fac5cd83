"""Gateways that die or hang are replaced, and none outlives the engine."""

import contextlib
import itertools
import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from fuseline import Client
from fuseline.v1 import fuseline_pb2 as pb
from tests.client.kit import IN, LARGE, OUT, SMALL, TRANSPORTS, W, assert_same
from tests.client.peers import GrpcPeer, SocketPeer, dense
from tests.harness import has_ended, open_paths, stopped, wait_until
from tests.server.faults import FaultyServer
from tests.server.stubs import Stubs, header, integers, output, refused, unique_name, upload_messages

X = integers(IN)
UPLOAD_PLACES = 8


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with FaultyServer(tmp_path_factory.mktemp("faults"), "--front-ends", 2) as running:
        yield running


def wait_for_replacement(server, *dead):
    wait_until(lambda: not set(dead) & set(server.gateways()), what="the gateway to end")
    wait_until(lambda: server.metric("fuseline_gateways") == 2, what="a new gateway to listen")


def regions(process):
    return {path for path in process.memory_maps(grouped=False) if "memfd:pool" in path.path}


def counters(server):
    samples = (each for each in server.samples() if each.name.endswith(("_total", "_count", "_bucket")))
    return {(each.name, *sorted(each.labels.items())): each.value for each in samples}


def test_a_killed_gateway_harms_only_its_own_calls_and_its_replacement_serves_everything(server, each):
    name, victim = each[0].put(f"gated.{unique_name()}", W).name, server.gateways()[0]
    survivor = server.gateways()[1]
    for stubs in each:
        stubs.dense(name, X)
    before = counters(server)
    with server.switch("gate"):
        lost = [each[0].start_dense(name, X)]
        server.wait_until_held()
        lost, kept = [*lost, each[0].start_dense(name, X)], each[1].start_dense(name, -X)
        server.wait_for_queue(3)
        victim.kill()
        assert [call.code().name for call in lost] == ["UNAVAILABLE"] * 2
        meanwhile = each[1].new_layer(2 * W)
        during = counters(server)
    assert_same(output(kept), -W @ X)
    wait_for_replacement(server, victim)
    server.wait_until_empty()

    (replacement,) = set(server.gateways()) - {survivor}
    with Stubs.on(server, replacement) as stubs:
        assert (stubs.info(), stubs.layers()) == (each[1].info(), each[1].layers())
        assert_same(stubs.dense(meanwhile, X), 2 * W @ X)
    for earlier, later in itertools.pairwise([before, during, counters(server)]):
        assert not [key for key, value in earlier.items() if later[key] < value]
    assert "a gateway has died" in server.log


def test_killed_gateways_leave_no_charge_region_or_upload_place(server, each):
    name, (engine, *victims) = each[0].put(f"gated.{unique_name()}", W).name, server.family()
    never = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        for number in range(UPLOAD_PLACES + 2):
            messages = itertools.chain([header(unique_name(), W)], iter(never.get, None))
            stack.callback(each[number % 2].rpc.PutLayer.future(messages).cancel)
            stack.callback(never.put, None)
        wait_until(lambda: each[0].rpc.PutLayer.future(iter(()), timeout=0.2).code().name.startswith("DEAD"))
        peers = [stack.enter_context(SocketPeer(server)) for _ in victims]
        for peer in peers:
            peer.allocate(1, 1 << 20)
        with server.switch("gate"):
            calls = [stubs.start_dense(name, integers(LARGE, IN)) for stubs in each]
            server.wait_until_held()
            server.wait_for_queue(len(calls))
            for victim in victims:
                victim.kill()
        assert [peer.socket.recv(4096) for peer in peers] == [b"", b""]
        wait_for_replacement(server, *victims)
        server.wait_until_empty()
        wait_until(lambda: not server.metric("fuseline_shared_memory_bytes"), what="the clients' regions")
        wait_until(lambda: not regions(engine), what="the gateways' regions")
        assert not [path for path in open_paths(engine.pid) if "memfd:pool" in path or "memfd:fuse" in path]

        # Each of these keeps its place until all have one.
        def messages():
            yield from upload_messages(unique_name(), W)
            go.get()

        go, stubs = queue.SimpleQueue(), stack.enter_context(Stubs(server.address))
        uploads = [stubs.rpc.PutLayer.future(messages()) for _ in range(UPLOAD_PLACES - 1)]
        stubs.options["timeout"] = 20
        stubs.new_layer(W)
        for _ in uploads:
            go.put(None)
        assert {upload.code().name for upload in uploads} == {"OK"}


def test_a_chunk_that_was_lost_with_its_gateway_does_not_keep_a_deleted_layer(server, each):
    def chunk(**fields):
        return dense(1, layer=old.name, versions=[old.version], chunk=pb.Chunk(total_rows=2, **fields))

    old, victim = each[0].put(f"gated.{unique_name()}", W), server.gateways()[0]
    with GrpcPeer(server, each[0]) as lost, GrpcPeer(server, each[1]) as other:
        with server.switch("gate"):
            lost.send(calls=[chunk(key=1)], payload=X.tobytes())
            server.wait_until_held()
            each[1].delete(old.name)
            victim.kill()
        wait_for_replacement(server, victim)
        wait_until(lambda: other.ask(chunk(continues=True), X.tobytes())[0] == "ABORTED", what="it to go")


def test_clients_send_their_calls_again_when_their_gateway_is_killed(server, each):
    name, x = each[0].put(f"gated.{unique_name()}", W).name, integers(LARGE, IN)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(12) as pool:
        # Clients of the socket go to the gateway that has the fewest, so each gateway has one.
        clients = [stack.enter_context(Client(server.address, transport=t)) for t in (*TRANSPORTS, "shm")]
        outs = [client.empty((LARGE, OUT)) for client in clients]
        victim = server.gateways()[0]
        with server.switch("gate"):
            calls = [pool.submit(client.dense, name, x[:n]) for client in clients for n in (SMALL, LARGE)]
            calls += [pool.submit(c.dense, name, x, out=out) for c, out in zip(clients, outs, strict=True)]
            wait_until(lambda: server.metric("fuseline_queue_depth") >= len(calls))
            victim.kill()
        for call in calls:
            assert_same(call.result(), x[: len(call.result())] @ W.T)
    wait_for_replacement(server, victim)


def test_a_gateway_that_hangs_is_killed_and_replaced(tmp_path):
    with FaultyServer(tmp_path, "--front-ends", 2, switches=["impatient"]) as server:
        victim, other = server.gateways()
        with Stubs.on(server, victim) as stuck, Stubs.on(server, other) as stubs, stopped(victim):
            call = stuck.start_dense("any", X)
            name = stubs.new_layer(W)  # which waits for every gateway that lives
            assert has_ended(victim)
            with refused("UNAVAILABLE"):
                call.result()
        wait_for_replacement(server, victim)
        assert other in server.gateways()
        for gateway in server.gateways():
            with Stubs.on(server, gateway) as stubs:
                assert_same(stubs.dense(name, X), W @ X)


def test_gateways_import_nothing_from_the_current_folder_and_end_with_the_engine(start_server, tmp_path):
    for module in ("grpc", "uvloop", "numpy", "fuseline_server", "sitecustomize"):
        (tmp_path / f"{module}.py").write_text("open('imported', 'w')\n")
    # A script, as the installed command is: `python -m` itself would look in the current folder.
    (command := tmp_path / "bin" / "fuseline-server").parent.mkdir()
    command.write_text("from fuseline_server.__main__ import main\nmain()\n")
    server = start_server("--front-ends", 2, launcher=command, cwd=tmp_path)
    assert not (tmp_path / "imported").exists()

    gateways = server.gateways()
    with stopped(gateways[0]):
        server.kill()
        wait_until(lambda: all(map(has_ended, gateways)), what="the gateways to end, even one that hangs")
