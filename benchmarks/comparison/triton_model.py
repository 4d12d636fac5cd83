"""The model that Triton's Python back end runs: eager PyTorch in strict float32, with dynamic batching."""

import json
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as backend

from benchmarks.comparison import layers
from benchmarks.comparison.workloads import Workload

_UPLOAD_BYTES = 16 << 20


def _output_dtype() -> np.dtype[np.float32]:
    """Triton's stub was built for NumPy 1, and reads an item's size where NumPy 2 keeps a dtype's flags.

    Outputs could go by DLPack instead, but that costs Triton a copy which it would not make on NumPy 1.
    """
    dtype = np.dtype(np.float32, copy=True)
    *state, _flags = dtype.__reduce__()[2]
    dtype.__setstate__((*state, dtype.itemsize))
    return dtype


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        options = json.loads(config["parameters"]["options"]["string_value"])
        workload, device, most = Workload(**options["workload"]), options["device"], config["max_batch_size"]
        torch.set_num_threads(options["threads"])
        torch.set_float32_matmul_precision("highest")
        self.weight, self.bias = layers.parameters(workload, device)
        self.epilogue = layers.EPILOGUES[workload.epilogue]
        self.x = torch.zeros(most, workload.in_features, device=device)
        pin = device == "cuda"
        self.staging = torch.zeros(self.x.shape, pin_memory=pin) if options["pinned"] else None
        self.y = torch.zeros(most, workload.out_features, pin_memory=pin)
        self.outputs = np.ndarray(tuple(self.y.shape), _output_dtype(), self.y.numpy())
        self.upload_rows = max(_UPLOAD_BYTES // self.x[0].nbytes, 1)
        for rows in (1, 2, 8, 17, most):  # cuBLAS loads a kernel at its first use
            self._compute(min(rows, most))

    def execute(self, requests: list[Any]) -> list[Any]:
        tensors = [backend.get_input_tensor_by_name(request, "x") for request in requests]
        inputs = [torch.from_dlpack(tensor.to_dlpack()) for tensor in tensors]
        self._compute(self._upload(inputs))
        responses, row = [], 0
        for x in inputs:
            output = backend.Tensor("y", self.outputs[row : (row := row + len(x))])
            responses.append(backend.InferenceResponse([output]))
        return responses

    def _upload(self, inputs: list[torch.Tensor]) -> int:
        """Join the requests on the device. Staged rows go up while the next are being staged."""
        row = sent = 0
        if self.staging is None:
            for x in inputs:
                self.x[row : (row := row + len(x))].copy_(x)
            return row
        for x in inputs:
            for piece in x.split(self.upload_rows) if len(x) > self.upload_rows else (x,):
                self.staging[row : (row := row + len(piece))].copy_(piece)
                if row - sent >= self.upload_rows:
                    self.x[sent:row].copy_(self.staging[sent:row], non_blocking=True)
                    sent = row
        self.x[sent:row].copy_(self.staging[sent:row], non_blocking=True)
        return row

    def _compute(self, rows: int) -> None:
        self.y[:rows].copy_(self.epilogue(torch.nn.functional.linear(self.x[:rows], self.weight, self.bias)))
