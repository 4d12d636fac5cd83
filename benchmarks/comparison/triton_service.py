"""NVIDIA Triton Inference Server 2.51, from the nvidia-pytriton 0.7.0 wheel, serving one workload."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from benchmarks.comparison import allocator
from benchmarks.comparison.cases import Run
from benchmarks.comparison.layers import Layer
from benchmarks.comparison.triton_build import BACKEND
from benchmarks.comparison.workloads import RELU_DIV, RESIDUAL, Workload

INSTALL = "pip install --no-deps nvidia-pytriton==0.7.0 && pip install 'tritonclient[grpc]==2.75.0'"

# Each model's number of instances, and whether it stages rows in pinned memory.
_MODELS = {"x1": (1, True), "x2": (2, True), "x4": (4, True), "direct": (1, False)}
_OPERATIONS = {None: "m", RELU_DIV: "u", RESIDUAL: "r"}


def installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("pytriton", "tritonclient"))


class TritonService:
    tree = None

    def __init__(self, layer: Layer, models: Iterable[str], backends: Path) -> None:
        workload, repository = layer.workload, layer.folder / "models"
        for model in models:
            _write_model(repository / model, workload)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        home = Path(importlib.util.find_spec("pytriton").origin).parent
        batch_bytes = 4 * _most_rows(workload) * (workload.in_features + workload.out_features)
        command = [
            home / "tritonserver/bin/tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={backends}",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={port}",
            "--grpc-infer-allocation-pool-size=128",
            f"--pinned-memory-pool-byte-size={max(batch_bytes * 5 // 4 + (8 << 20), 256 << 20)}",
            "--disable-auto-complete-config",
            *(f"--allow-{service}=false" for service in ("http", "metrics", "vertex-ai", "sagemaker")),
        ]
        libraries = [str(home.parent / "nvidia_pytriton.libs"), os.environ.get("LD_LIBRARY_PATH")]
        environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))}
        if workload.large:
            environment |= allocator.ENVIRONMENT
        self._log = layer.folder / "triton.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log, pipesize=1 << 20
            )
        self.address, self.pid = f"127.0.0.1:{port}", self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def load(self, layer: Layer, deadline: float) -> None:
        """Through a pipe, since neither /dev/shm nor the disk need have room for the matrix."""
        # If the pipe breaks, the log says why.
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.writelines(row.data for row in layer.weight)
            if layer.bias is not None:
                pipe.write(layer.bias.data)
        while "Started GRPCInferenceService" not in self.log:
            if not self.running:
                raise RuntimeError(f"Triton exited with status {self._process.returncode}")
            if time.monotonic() > deadline:
                raise TimeoutError("Triton took too long to start")
            time.sleep(0.05)

    def totals(self, run: Run) -> Counter[str]:
        from tritonclient.grpc import InferenceServerClient

        with InferenceServerClient(self.address) as client:
            model = client.get_inference_statistics(run.model, client_timeout=2).model_stats[0]
        return Counter(batch_rows_sum=model.inference_count, batch_rows_count=model.execution_count)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _most_rows(workload: Workload) -> int:
    return workload.rows * workload.most_callers


def _write_model(folder: Path, workload: Workload) -> None:
    instances, pinned = _MODELS[folder.name]
    copy_threads = max(min(len(os.sched_getaffinity(0)) // 2, 8) // instances, 1) if workload.large else 1
    (folder / "1").mkdir(parents=True)
    (folder / "1/layer.txt").write_text(
        f"{_OPERATIONS[workload.epilogue]} {workload.out_features} {workload.in_features} "
        f"{_most_rows(workload)} {pinned:d} {copy_threads}\n"
    )
    # An instance's kind is only a hint to this back end, which puts the weights on the GPU itself.
    (folder / "config.pbtxt").write_text(f"""
        name: "{folder.name}"
        backend: "{BACKEND}"
        max_batch_size: {_most_rows(workload)}
        dynamic_batching {{}}
        input {{ name: "x" data_type: TYPE_FP32 dims: {workload.in_features} }}
        output {{ name: "y" data_type: TYPE_FP32 dims: {workload.out_features} }}
        instance_group {{ kind: KIND_CPU count: {instances} }}
    """)
