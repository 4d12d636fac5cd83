import json
import os
import signal
import socket
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from fuseline import Client
from fuseline import _codec as codec
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.engine import devices
from fuseline_server.errors import StartupError
from tests.harness import run_server, wait_until
from tests.server.faults import FaultyServer
from tests.server.stubs import Stubs, integers, refused

W, X = integers(4, 8), integers(8)


def test_health_follows_the_load_and_the_drain(tmp_path):
    np.save(tmp_path / "gated.npy", W)
    (tmp_path / "slow-load").touch()
    with (
        FaultyServer(tmp_path, tmp_path / "gated.npy", ready=False) as server,
        Stubs(server.address) as stubs,
    ):
        server.wait_until_held()
        watch = stubs.health_rpc.Watch(HealthCheckRequest(service="fuseline.v1.Fuseline"))
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        assert server.metric("fuseline_ready") == 0
        with refused("UNAVAILABLE", "starting"):
            stubs.dense("gated", X)
        (tmp_path / "slow-load").unlink()
        assert next(watch).status == HealthCheckResponse.SERVING
        assert server.metric("fuseline_ready") == 1

        with server.switch("gate"):
            accepted = [stubs.start_dense("gated", X) for _ in range(5)]
            server.wait_for_queue(5)
            server.terminate()
            assert next(watch).status == HealthCheckResponse.NOT_SERVING
            assert stubs.health() == "NOT_SERVING"
            with refused("UNAVAILABLE", "shutting down"):
                stubs.dense("gated", X)
            with refused("UNAVAILABLE", "shutting down"):
                stubs.put("late", W)
        for call in accepted:
            np.testing.assert_array_equal(codec.decode(call.result().output), W @ X)
        assert server.wait() == 0
        assert list(watch) == []


def test_idle_clients_do_not_hold_up_an_exit_and_the_log_is_json(start_server):
    server = start_server("--drain-timeout", 3600, env={"FUSELINE_LOG_FORMAT": "json"})
    with (
        Stubs(server.address) as stubs,
        Client(server.address, transport="grpc") as streaming,
        Client(server.address, transport="shm") as sharing,
        socket.create_connection(("127.0.0.1", server.port)),
    ):
        stubs.put("fc", W, epilogue="(y\n+ 0)")
        np.testing.assert_array_equal(streaming.dense("fc", X), sharing.dense("fc", X))
        socket_path = Path(stubs.rpc.ServerInfo(pb.ServerInfoRequest(want_ticket=True)).socket_path)
        server.process.send_signal(signal.SIGINT)
        assert server.wait(15) == 0
    assert not socket_path.exists()
    events = [json.loads(line) for line in server.log.splitlines()]
    assert all({"time", "level", "message"} <= event.keys() for event in events)
    added = next(event for event in events if event["message"] == "layer added")
    assert (added["layer"], added["shape"], added["dtype"]) == ("fc", "4x8", "float32")
    assert events[-1]["message"] == "stopped"


def test_a_drain_serves_through_its_delay_and_gives_up_at_its_timeout(tmp_path):
    flags = ("--drain-delay", 3, "--drain-timeout", 0.5)
    with FaultyServer(tmp_path, *flags) as server, Stubs(server.address) as stubs:
        stubs.put("gated", W)
        server.terminate()
        wait_until(lambda: stubs.health() == "NOT_SERVING")
        np.testing.assert_array_equal(stubs.dense("gated", X), W @ X)
        with server.switch("gate"):
            stuck = stubs.start_dense("gated", X)
            assert server.wait() == 0
        assert stuck.code().name == "UNAVAILABLE"


def test_a_signal_during_the_load_exits_at_once(tmp_path):
    np.save(tmp_path / "fc.npy", W)
    (tmp_path / "slow-load").touch()
    with FaultyServer(tmp_path, tmp_path / "fc.npy", ready=False) as server:
        server.wait_until_held()
        server.terminate()
        assert server.wait() == 0


def test_a_device_lost_to_a_small_call_fails_it_and_exits(tmp_path):
    with FaultyServer(tmp_path) as server, Stubs(server.address) as stubs:
        stubs.put("sticky", W)
        with refused("UNAVAILABLE", "lost its device"):
            stubs.dense("sticky", X)
        assert server.wait() == 1


def test_a_device_lost_while_idle_is_noticed(tmp_path):
    with FaultyServer(tmp_path) as server, server.switch("lost"):
        assert server.wait() == 1
        assert "illegal memory access" in server.log


def test_a_runner_that_hangs_fails_waiting_calls_and_exits(tmp_path):
    (tmp_path / "impatient").touch()
    with FaultyServer(tmp_path) as server, Stubs(server.address) as stubs:
        stubs.put("gated", W)
        with server.switch("gate"):
            with refused("UNAVAILABLE", "lost its device"):
                stubs.dense("gated", X)
            assert server.wait() == 1
        assert "no batch has finished for 3 seconds" in server.log


def test_a_probe_that_resets_its_connection_leaves_the_log_clean(server):
    for port in (server.port, server.metrics_port):
        with socket.create_connection(("127.0.0.1", port)) as probe:
            probe.sendall(b"GET /met")
            assert server.metric("fuseline_ready")
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert server.metric("fuseline_ready")
    assert "Traceback" not in server.log


def only_error(process):
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    (line,) = [
        line for line in process.stderr.splitlines() if " INFO " not in line and " WARNING " not in line
    ]
    return line


@pytest.mark.parametrize("flag", ["--port", "--metrics-port"])
def test_a_busy_port_is_a_one_line_error(server, flag):
    port = server.port if flag == "--port" else server.metrics_port
    line = only_error(run_server(flag, port))
    assert f"127.0.0.1:{port}: Address already in use" in line
    assert flag in line


def test_a_missing_gpu_is_an_error_when_one_was_asked_for():
    assert "needs a GPU" in only_error(run_server("--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}))


@pytest.mark.parametrize("choice", ["auto", "cuda"])
def test_a_driver_too_old_for_torch_stops_the_start(monkeypatch, choice):
    monkeypatch.setattr(devices, "driver_version", lambda: (12, 4))
    monkeypatch.setattr("torch.version.cuda", "13.0")
    with pytest.raises(StartupError, match=r"driver is too old: it runs CUDA up to 12\.4.* built for 13\.0"):
        devices.open_device(choice)
    assert devices.open_device("cpu").kernel_path == "cpu"


def test_the_next_server_removes_the_socket_of_one_that_was_killed(start_server):
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as dead:
            dead.bind(f"{folder}/fuseline-{'0' * 16}.sock")
        os.utime(f"{folder}/fuseline-{'0' * 16}.sock", (0, 0))
        following = start_server(env={"TMPDIR": folder})
        (own,) = Path(folder).glob("fuseline*")
        assert own.stat().st_mode & 0o777 == 0o600
        following.terminate()
        assert following.wait() == 0
        assert not list(Path(folder).glob("fuseline*"))
