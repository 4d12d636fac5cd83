"""Replicas behind one name, as a headless Kubernetes service gives them."""

import contextlib
import socket
import socketserver
import struct
import threading

import numpy as np

from fuseline import Client
from tests.client.kit import IN, LARGE, W, assert_same
from tests.harness import wait_until
from tests.server.stubs import integers

HOSTS = ("127.0.0.1", "127.0.0.2")


@contextlib.contextmanager
def name_server(hosts):
    """Gives `hosts` as the A records of every name, and yields its own port."""

    def answer(request, sender, _):
        query, connection = request
        end = query.index(b"\0", 12) + 5
        found = list(hosts) if query[end - 4 : end - 2] == b"\0\1" else []
        records = [struct.pack(">HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(host) for host in found]
        header = query[:2] + struct.pack(">5H", 0x8180, 1, len(records), 0, 0)
        connection.sendto(header + query[12:end] + b"".join(records), sender)

    with socketserver.UDPServer(("127.0.0.1", 0), answer) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def test_calls_spread_over_the_addresses_of_a_name_and_outlive_one(start_server, tmp_path):
    def call():
        for rows in (1, LARGE):
            assert_same(client.dense("fc", x[:rows]), x[:rows] @ W.T)

    def both_serve():
        call()
        served = [each.metric("fuseline_batch_rows_sum") for each in (first, second)]
        return min(served) > 2 * LARGE

    np.save(tmp_path / "fc.npy", W)
    first, x = start_server(tmp_path / "fc.npy"), integers(LARGE, IN)
    second = start_server(
        tmp_path / "fc.npy", "--host", HOSTS[1], "--port", first.port, "--metrics-host", HOSTS[0]
    )
    with name_server(HOSTS) as port, Client(f"dns://127.0.0.1:{port}/replicas.test.:{first.port}") as client:
        wait_until(both_serve, what="both replicas to take calls")
        # Both are on this host, but shared memory would keep every call on one.
        assert client.transport == "grpc"
        first.kill()
        for _ in range(5):
            call()
