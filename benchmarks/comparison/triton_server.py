"""NVIDIA Triton Inference Server 2.51, from the nvidia-pytriton 0.7.0 wheel, serving one workload."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from benchmarks.comparison.workloads import Workload
from tests.harness import ROOT, wait_until

INSTALL = "pip install --no-deps nvidia-pytriton==0.7.0 && pip install 'tritonclient[grpc]==2.75.0'"

# Each set-up's number of model instances, and whether it stages inputs in pinned memory.
SETUPS = {"x1": (1, True), "x2": (2, True), "x4": (4, True), "pinned": (1, True), "pageable": (1, False)}


def installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("pytriton", "tritonclient"))


@contextlib.contextmanager
def serve(
    workload: Workload, setups: Iterable[str], device: str, folder: Path, environment: dict[str, str]
) -> Iterator[tuple[str, Callable[[float], object]]]:
    """Start a server with one model for each set-up. Yields its address, and a way to wait for it."""
    home = Path(importlib.util.find_spec("pytriton").origin).parent / "tritonserver"
    for setup in setups:
        _write_model(folder / "models" / setup, workload, device)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    prefix = f"fuseline_peer_{os.getpid()}_{workload.name}_"
    batch_bytes = 4 * _most_rows(workload) * (workload.in_features + workload.out_features)
    command = [
        home / "bin/tritonserver",
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={_backends(home, folder)}",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        "--grpc-infer-allocation-pool-size=128",
        "--disable-auto-complete-config",
        *(f"--allow-{service}=false" for service in ("http", "metrics", "vertex-ai", "sagemaker")),
        # Room for a whole batch from the start, so that the back end never has to grow its pool.
        f"--backend-config=python,shm-default-byte-size={batch_bytes * 5 // 4 + (8 << 20)}",
        f"--backend-config=python,shm-region-prefix-name={prefix}",
        "--backend-config=python,stub-timeout-seconds=120",
    ]
    log = folder / "triton.log"
    with log.open("wb") as output:
        environment = {**os.environ, **environment, **_python_environment(home)}
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )

    def started() -> bool:
        text = log.read_text(errors="replace")
        if process.poll() is not None:
            raise RuntimeError(f"Triton exited with status {process.returncode}:\n{text[-2000:]}")
        return "Started GRPCInferenceService" in text

    try:
        yield f"127.0.0.1:{port}", lambda seconds: wait_until(started, seconds, "Triton to start")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the model instances are its children
        process.wait()
        for leftover in Path("/dev/shm").glob(f"{prefix}*"):
            leftover.unlink()


def _most_rows(workload: Workload) -> int:
    return workload.rows * workload.most_callers


def _write_model(folder: Path, workload: Workload, device: str) -> None:
    instances, pinned = SETUPS[folder.name]
    threads = max(min(os.cpu_count() // 2, 8) // instances, 1) if workload.large else 1
    options = {
        "workload": dataclasses.asdict(workload),
        "device": device,
        "pinned": pinned,
        "threads": threads,
    }
    (folder / "1").mkdir(parents=True)
    # The back end's interpreter ignores PYTHONPATH.
    (folder / "1/model.py").write_text(
        f"import sys\nsys.path[:0] = {[str(ROOT), *sys.path[1:]]!r}\n"
        "from benchmarks.comparison.triton_model import TritonPythonModel\n"
    )
    # An instance's kind is only a hint to a Python model, which puts its own weights on the GPU.
    (folder / "config.pbtxt").write_text(f"""
        backend: "python"
        max_batch_size: {_most_rows(workload)}
        dynamic_batching {{}}
        input {{ name: "x" data_type: TYPE_FP32 dims: {workload.in_features} }}
        output {{ name: "y" data_type: TYPE_FP32 dims: {workload.out_features} }}
        instance_group {{ kind: KIND_CPU count: {instances} }}
        parameters {{ key: "options" value {{ string_value: {json.dumps(json.dumps(options))} }} }}
    """)


def _backends(home: Path, folder: Path) -> Path:
    """The wheel's back end, beside the stub for this version of Python."""
    backend = shutil.copytree(home / "backends/python", folder / "backends/python")
    stub = home / f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub"
    Path(shutil.copy(stub, backend)).chmod(0o755)
    (home / "bin/tritonserver").chmod(0o755)
    return backend.parent


def _python_environment(home: Path) -> dict[str, str]:
    """What lets the stub embed this interpreter."""
    libraries = [home.parent.parent / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    return {
        "PYTHONHOME": sys.base_prefix,
        "PATH": _joined([Path(sys.executable).parent, os.environ.get("PATH")]),
        "LD_LIBRARY_PATH": _joined([*libraries, os.environ.get("LD_LIBRARY_PATH")]),
    }


def _joined(paths: Iterable[Path | str | None]) -> str:
    return os.pathsep.join(str(path) for path in paths if path)
