"""A name that resolves to every ready replica, as a headless Service does. dnsmasq serves it."""

import contextlib
import signal
import socket

from fuseline import Client
from tests.deploy.load import Load, start_replica
from tests.deploy.programs import free_port, need, running


def test_calls_follow_a_rollout_that_changes_every_address(tmp_path):
    need("dnsmasq")
    port, dns_port, hosts = free_port(), free_port(), tmp_path / "hosts"
    hosts.touch()
    flags = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", f"--addn-hosts={hosts}"]
    flags += ["--local=/test/", "--bind-interfaces", "--listen-address=127.0.0.1", f"--port={dns_port}"]

    def listens():
        with socket.create_connection(("127.0.0.1", dns_port)):
            return True

    with contextlib.ExitStack() as stack:
        dns = stack.enter_context(running(tmp_path, "dnsmasq", *flags, ready=listens))

        def start(host):
            flags = ["--host", host, "--port", port, "--metrics-host", "127.0.0.1"]
            return stack.enter_context(start_replica(tmp_path, *flags))

        def publish(*addresses):
            hosts.write_text("".join(f"{address} fuseline.test\n" for address in addresses))
            dns.send_signal(signal.SIGHUP)

        pods = {host: start(host) for host in ("127.0.0.2", "127.0.0.3")}
        publish(*pods)
        spares = {host: start(host) for host in ("127.0.0.4", "127.0.0.5")}
        client = stack.enter_context(Client(f"dns://127.0.0.1:{dns_port}/fuseline.test:{port}"))
        with Load(client) as load:
            load.until_all_serve(pods.values())
            for host in list(pods):
                old = pods.pop(host)
                pods.update([spares.popitem()])
                old.terminate()
                publish(*pods)
                load.until(lambda old=old: old.process.poll() == 0, "the drain")
                load.until_all_serve(pods.values())
