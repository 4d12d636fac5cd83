import json
import shutil
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.harness import wait_until


@pytest.fixture
def nobody():
    """The address of a port that is ours, and where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_health_of_a_server_that_serves(fuseline, server, nobody):
    assert fuseline("health").out == "SERVING\n"
    for arguments in (("--server", server.address, "health"), ("health", "--server", server.address)):
        assert fuseline(*arguments, "--json", on=nobody).json["status"] == "SERVING"


def test_a_server_that_is_down(fuseline, nobody):
    for flags in ((), ("--wait", "--timeout", 0.7)):
        result = fuseline("health", "--json", *flags, on=nobody)
        assert (result.code, json.loads(result.out)["status"]) == (1, "UNREACHABLE")
    np.save("w.npy", np.eye(2))
    for arguments in (("layers",), ("put", "w.npy")):
        result = fuseline(*arguments, "--timeout", 1, on=nobody)
        assert (result.code, result.err.count("\n")) == (5, 1)


@pytest.mark.parametrize("verb", ["health", "layers"])
def test_a_bare_port_or_a_url_is_no_address(fuseline, nobody, verb):
    for slip in (nobody.rpartition(":")[2], f"http://{nobody}"):
        for result in (fuseline(verb, on=slip), fuseline(verb, "--server", slip, on=nobody)):
            assert result.code == 2
            assert "expected HOST:PORT" in result.err


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make certificates")
def test_tokens_and_mutual_tls(fuseline, start_server, monkeypatch):
    for name in ("server", "client"):
        request = (
            f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {name}.key -out {name}.pem -subj /CN={name}"
        )
        names = "subjectAltName=IP:127.0.0.1,DNS:fuseline.test"
        subprocess.run([*request.split(), "-addext", names], check=True, capture_output=True)
    Path("reader").write_text("read-secret\n")
    Path("admin").write_bytes("# Until June\r\n\r\nadmin-secret\r\n".encode("utf-8-sig"))
    server = start_server(
        *("--tls-cert", "server.pem", "--tls-key", "server.key", "--tls-client-ca", "client.pem"),
        *("--token-file", "reader", "--admin-token-file", "admin", "--drain-delay", 60),
    )
    np.save("w.npy", np.eye(2, dtype=np.float32))
    tls = ("--tls-ca", "server.pem", "--tls-cert", "client.pem", "--tls-key", "client.key")

    def code(*arguments):
        return fuseline(*arguments, on=server.address).code

    assert [code("health", *flags) for flags in ((), tls[:2], tls)] == [1, 1, 0]
    assert [code("health", *tls, "--tls-server-name", name) for name in ("fuseline.test", "other.test")] == [
        0,
        1,
    ]
    assert code("layers", *tls) == 6
    assert code("put", "w.npy", *tls, "--token-file", "reader") == 6
    assert code("put", "w.npy", *tls, "--token-file", "admin") == 0

    for flag, value in zip(tls[::2], tls[1::2], strict=True):
        monkeypatch.setenv("FUSELINE_CLIENT" + flag[1:].replace("-", "_").upper(), value)
    monkeypatch.setenv("FUSELINE_TOKEN", "read-secret")
    assert fuseline("dense", "w", "w.npy", "--json", on=server.address).json["data"] == [[1, 0], [0, 1]]

    server.terminate()
    wait_until(lambda: code("health") == 1)
    assert fuseline("health", on=server.address).out == "NOT_SERVING\n"
