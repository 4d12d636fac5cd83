"""Files, the config and the state folder, through real server processes."""

import re
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.torch import load_file

from fuseline import Client, FuselineError, ResourceExhaustedError
from fuseline_server.catalog import StateFolder
from tests.harness import run_server, wait_until
from tests.weight_files import gpt2, random, save, save_sharded

X = random(3, 4)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_every_kind_of_file_is_served(start_server, tmp_path):
    w, b, model = random(6, 4, dtype=np.float64), random(6), gpt2()
    half = w.astype(ml_dtypes.bfloat16)
    files = [
        save(tmp_path / "bare.npy", {"": np.asfortranarray(w.astype(">f8"))}),
        save(tmp_path / "compressed.npz", {"coef_": w[0], "intercept_": np.array(2.5)}),
        save(tmp_path / "model.pt", {"torch.weight": half, "torch.bias": b, "ids": np.arange(4)[None]}),
        save_sharded(tmp_path / "folder", {"sharded.weight": w, "sharded.bias": b}),
        save(tmp_path / "gpt2.safetensors", model),
        save(tmp_path / "flat.fvecs", {"": w.astype(np.float32)}),
        tmp_path / "text.csv",
    ]
    np.savetxt(files[-1], w, delimiter=";", header="0;1;2;3", comments="")
    (config := tmp_path / "layers.yaml").write_bytes(
        "layers:\r\n  transformer.h.0.mlp.c_fc:\r\n    file: gpt2.safetensors\r\n    transpose: true\r\n"
        "    epilogue: relu(y)\r\n  two: {file: bare.npy, epilogue: 2}\r\n".encode("utf-8-sig")
    )
    fc, x = "transformer.h.0.mlp.c_fc", X.astype(np.float64)
    expected = {
        "bare": x @ w.T,
        "compressed": x @ w[:1].T + 2.5,
        "torch": x @ half.astype(np.float64).T + b,
        "sharded": x @ w.T + b,
        "flat": x @ w.T,
        "text": x @ w.T,
        "transformer.wte": x @ model["transformer.wte.weight"].T,
        fc: np.maximum(x @ model[f"{fc}.weight"] + model[f"{fc}.bias"], 0),
        "two": np.full((3, 6), 2),
    }
    only = [f"--only={name}" for name in list(expected)[:7]]
    server = start_server(*files, *only, "--header-rows", "1", "--config", config)

    with Client(server.address) as client:
        assert {layer.name for layer in client.layers()} == set(expected)
        for name, y in expected.items():
            assert_close(client.dense(name, X), y)
    assert re.search(r"torch: 6 out x 4 in, bfloat16.*epilogue y.*48 bytes.*no activation", server.log)


def test_check_prints_files_and_uploads_and_exits(tmp_path):
    path = save(tmp_path / "gpt2.safetensors", gpt2())
    state = Path(__file__).parent / "state_format_1"
    result = run_server(path, "--only", "transformer.wte", "--state-dir", state, "--check")
    assert result.returncode == 0, result.stderr
    assert re.search(r"^transformer.wte +11 +4 +float32 +no +y +high +176$", result.stdout, re.MULTILINE)
    assert re.search(r"^block.0/fc .* relu\(y\) \* scale", result.stdout, re.MULTILINE)
    assert len(list(state.iterdir())) == 1


@pytest.mark.parametrize(("cut", "message"), [(None, "transpose.*--only"), (-9, "truncated")])
def test_a_bad_file_stops_the_start_with_one_line(tmp_path, cut, message):
    path = save(tmp_path / "gpt2.safetensors", gpt2())
    path.write_bytes(path.read_bytes()[:cut])
    result = run_server(path)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert re.search(f"{path}.*{message}", result.stderr.splitlines()[-1])


def test_a_misspelt_config_stops_the_start_with_one_line(tmp_path):
    (config := tmp_path / "layers.yaml").write_text("layers:\n  fc: {fiel: fc.npy}\n")
    result = run_server("--config", config)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.endswith(f"{config}:2: layers.fc.fiel: unknown key 'fiel'; did you mean 'file'?")


def uniform(value, rows=4):
    return np.full((rows, 1024), value, np.float32)


def served_values(client):
    """Each layer's one value. A layer of mixed weights has several."""
    ones = np.ones(1024, np.float32)
    return {layer.name: np.unique(client.matvec(layer.name, ones) / 1024).item() for layer in client.layers()}


def test_what_was_acknowledged_survives_kill_in_the_middle_of_a_write(start_server, tmp_path):
    server = start_server("--state-dir", tmp_path)
    acknowledged = []
    swapped = threading.Event()

    def swap_for_ever(client):
        for value in count(1):
            client.put_layer("busy", uniform(value, 4096), replace=True)
            acknowledged.append(value)
            swapped.set()

    with Client(server.address) as client, ThreadPoolExecutor(1) as pool:
        for value, name in enumerate(("kept", "Kept", "a/b", "gone")):
            client.put_layer(name, uniform(value))
        client.delete_layer("gone")
        swapping = pool.submit(swap_for_ever, client)
        assert swapped.wait(60)
        wait_until(lambda: any(tmp_path.glob("*partial")), 60, "a write in progress")
        server.kill()
        assert isinstance(swapping.exception(), FuselineError)

    with Client(start_server("--state-dir", tmp_path).address) as client:
        values = served_values(client)
    assert values.pop("busy") in (acknowledged[-1], acknowledged[-1] + 1)
    assert values == {"kept": 0, "Kept": 1, "a/b": 2}
    assert not any(tmp_path.glob("*partial"))


def test_a_full_disk_is_refused_and_nothing_is_lost(start_server, tmp_path):
    server = start_server("--state-dir", tmp_path)
    with Client(server.address, transport="grpc") as client:
        client.put_layer("fc", uniform(1))
        before = sorted(tmp_path.iterdir())
        room = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (1 << 20, room[1]))
        # The first fails as it is stored, and the second already as it is received.
        for rows in (512, 20_000):
            with pytest.raises(ResourceExhaustedError, match="disk") as caught:
                client.put_layer("fc", uniform(2, rows), replace=True)
            assert str(tmp_path) not in str(caught.value)
        assert served_values(client) == {"fc": 1}
        assert sorted(tmp_path.iterdir()) == before
        assert load_file(StateFolder.check(tmp_path)[0].path)["weight"].unique().item() == 1

        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, room)
        client.put_layer("fc", uniform(3, 512), replace=True)
        assert served_values(client) == {"fc": 3}

    second = run_server("--state-dir", tmp_path)
    assert second.returncode != 0
    assert "in use by another server" in second.stderr


def peak_bytes(server):
    reports = [Path(f"/proc/{process.pid}/status").read_text() for process in server.family()]
    return sum(int(re.search(r"VmHWM:\s*(\d+)", report)[1]) << 10 for report in reports)


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak memory figure")
def test_a_large_matrix_is_loaded_without_a_second_copy(start_server, tmp_path):
    weight = np.lib.format.open_memmap(
        tmp_path / "big.npy", "w+", np.float32, (16384, 16384), fortran_order=True
    )
    weight[-1, 0] = 3
    weight.flush()
    idle, loaded = start_server("--device", "cpu"), start_server(tmp_path / "big.npy", "--device", "cpu")
    with Client(loaded.address) as client:
        y = client.matvec("big", np.ones(16384, np.float32))
    assert (y[-1], y.sum()) == (3, 3)
    # On the CPU, the resident weights themselves are the first copy.
    assert peak_bytes(loaded) - peak_bytes(idle) < 1.5 * weight.nbytes
