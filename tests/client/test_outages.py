"""Servers that die, freeze and come back."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fuseline import Client, UnavailableError
from tests.client.kit import IN, KINDS, LARGE, OUT, SIZES, SMALL, W, assert_same, fails, fc, put_fc
from tests.harness import stopped, wait_until
from tests.server.faults import FaultyServer
from tests.server.stubs import integers

TRANSPORTS = ("auto", "grpc", "shm")


def at_once(*calls):
    """The exception of each call, or None."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.exception() for future in [pool.submit(call) for call in calls]]


def test_clients_outlive_a_restart(tmp_path, start_server):
    x = integers(LARGE, IN)
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(FaultyServer(tmp_path))
        clients = [
            stack.enter_context(kind(first.address, transport=transport))
            for kind in KINDS.values()
            for transport in TRANSPORTS
        ]
        put_fc(clients[0], "gated")
        buffers = [(client.empty(x.shape), client.empty((LARGE, OUT))) for client in clients]
        calls = [lambda c=c, n=n: c.dense("gated", x[:n]) for c in clients for n in (SMALL, LARGE)]
        assert not any(at_once(*calls))

        with ThreadPoolExecutor() as pool, first.switch("gate"):
            in_flight = pool.submit(at_once, *calls)
            first.wait_until_held()
            first.kill()
        while_down = at_once(*calls, *(client.layers for client in clients))
        for error in in_flight.result() + while_down:
            assert isinstance(error, UnavailableError), error
            assert first.address in str(error)

        np.save(tmp_path / "gated.npy", W)
        second = start_server(tmp_path / "gated.npy", "--port", first.port)
        for client, (source, out), transport in zip(clients, buffers, TRANSPORTS * 2, strict=True):
            for rows in SIZES:
                assert_same(client.dense("gated", x[:rows]), x[:rows] @ W.T)
            # Buffers from the old server are ordinary arrays to the new one.
            source[...] = x
            assert_same(client.dense("gated", source, out=out), x @ W.T)
            if transport != "grpc":
                wait_until(lambda client=client: client.transport == "shm", 10, "shared memory to be back")
        wait_until(lambda: second.metric("fuseline_shared_memory_bytes"), what="shared memory to be in use")


def test_a_port_where_nothing_listens_is_unavailable(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        calls = []
        for transport in TRANSPORTS:
            client = connect(address, transport=transport)
            calls += [lambda c=client: c.dense("fc", W), lambda c=client: put_fc(c), client.health]
        for error in at_once(*calls):
            assert isinstance(error, UnavailableError), error
            assert address in str(error)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_frozen_server_fails_calls_at_their_deadline(gated, transport):
    x = integers(LARGE, IN)
    with Client(gated.address, transport=transport) as old, Client(gated.address, transport=transport) as new:
        old.dense("fc", x[0])
        with stopped(*gated.family()):
            for client in (old, new):
                for rows in (SMALL, LARGE):
                    with fails("DEADLINE_EXCEEDED"):
                        client.dense("fc", x[:rows], timeout=0.1)
                with fails("DEADLINE_EXCEEDED", "the timeout passed"):
                    client.put_layer("other", W, timeout=0.1)
                if transport == "shm":
                    with fails("DEADLINE_EXCEEDED"):
                        client.empty(x.shape, timeout=0.1)
        for client in (old, new):
            assert_same(client.dense("fc", x), fc(x))
