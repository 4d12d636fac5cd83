"""What a kind of request computes. Requests with the same plan can share a batch."""

from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
import torch

from fuseline.codec import BFLOAT16
from fuseline_kernels import FEW_ROWS, MAX_TOP_K
from fuseline_server.engine.buffers import DeviceBuffer
from fuseline_server.engine.registry import Registry, ResidentLayer
from fuseline_server.engine.requests import Operation, Request
from fuseline_server.errors import InvalidRequest, LimitExceeded

MAX_CHAIN_LAYERS = 16

FLOAT32 = np.dtype(np.float32)
TORCH_DTYPES: dict[np.dtype[Any], torch.dtype] = {
    FLOAT32: torch.float32,
    np.dtype(np.float16): torch.float16,
    BFLOAT16: torch.bfloat16,
}

# (bytes, rows): a batch may grow to so many bytes in order to reach so many rows. 16 MiB keeps the
# copies short, 512 rows fill the tensor cores, and FEW_ROWS rows share one pass over the weights.
_BATCH_BOUNDS = ((16 << 20, 1 << 16), (64 << 20, 512), (256 << 20, FEW_ROWS))
_TILE_ROWS = 128
_CACHED_PLANS = 1024


class Plan:
    def __init__(self, request: Request, layers: Sequence[ResidentLayer], few: bool, products: int) -> None:
        self.operation = request.operation
        self.layers = tuple(layers)
        self.name = layers[0].name
        self.versions = tuple(layer.version for layer in layers)
        self.few = few
        """The kernel class. It comes from each request's own rows, so batching never changes a bit."""
        self.seconds = 0.0
        """How long the last batch took. Only the runner uses it."""

        self.in_features: int = layers[0].module.in_features
        self.input_dtype = TORCH_DTYPES[request.input.dtype]
        self.input_row_bytes = self.in_features * self.input_dtype.itemsize
        self.output_dtypes: tuple[np.dtype[Any], ...]
        if self.operation is Operation.TOP_K:
            self.width, self.output_dtypes = request.k, (FLOAT32, np.dtype(np.int64))
        else:
            self.width = layers[-1].module.out_features
            self.output_dtypes = (request.input.dtype if request.dtype is None else request.dtype,)
        self.output_row_sizes = tuple(self.width * dtype.itemsize for dtype in self.output_dtypes)
        self.output_row_bytes = sum(self.output_row_sizes)
        self.row_bytes = max(self.input_row_bytes, self.output_row_bytes)
        self.weights: int = sum(layer.module.in_features * layer.module.out_features for layer in layers)
        self.inner_row_bytes: int = sum(4 * layer.module.out_features for layer in layers[:-1])
        self.batch_rows = self._batch_rows(products)
        self._launches: dict[int, tuple[Callable[[], object], torch.Tensor]] = {}

    def _batch_rows(self, products: int) -> int:
        modules = [layer.module for layer in self.layers]
        widest = max(self.output_row_bytes, *(4 * module.in_features for module in modules))
        rows = max(1, *(min(size // widest, count) for size, count in _BATCH_BOUNDS))
        rows = min(rows, max(FEW_ROWS, products // self.weights), 4 * FEW_ROWS if self.few else rows)
        return int(rows - rows % _TILE_ROWS if rows > _TILE_ROWS else rows)

    def run(
        self,
        source: DeviceBuffer,
        target: DeviceBuffer | None,
        rows: int,
        workspace: torch.Tensor | None = None,
    ) -> Sequence[torch.Tensor]:
        """Queue the kernels. Top-k makes its own outputs, and takes no `target`.

        A `workspace` says that these buffers and this stream come every time, so a launch can be kept.
        """
        if workspace is not None and rows in self._launches:
            launch, out = self._launches[rows]
            launch()
            return (out,)
        total_rows = min(rows, FEW_ROWS) if self.few else max(rows, FEW_ROWS + 1)
        x = source.matrix(rows, self.in_features, self.input_dtype)
        for layer in self.layers[:-1]:
            x = layer.module.forward(x, dtype=torch.float32, total_rows=total_rows)
        last = self.layers[-1].module
        if target is None:
            return [output.contiguous() for output in last.top_k(x, self.width, total_rows=total_rows)]
        out = target.matrix(rows, self.width, TORCH_DTYPES[self.output_dtypes[0]])
        fused = self.operation is not Operation.MATVEC
        if workspace is not None and len(self.layers) == 1:
            launch = last.bind(x, out, workspace, fused=fused, total_rows=total_rows)
            self._launches[rows] = launch, out
            launch()
        else:
            (last.forward if fused else last.product)(x, out=out, total_rows=total_rows)
        return (out,)


class Planner:
    """Checks all that does not depend on a request's shape, once for each kind of request."""

    def __init__(self, registry: Registry, batch_products: int) -> None:
        self._registry = registry
        self._batch_products = batch_products
        self._plans: dict[tuple[object, ...], Plan] = {}

    def plan(self, request: Request, few: bool) -> Plan:
        key: tuple[object, ...]
        key = (request.operation, request.layers, request.input.dtype, request.dtype, request.k, few)
        plan = self._plans.get(key)
        if plan is not None and (not request.versions or plan.versions == tuple(request.versions)):
            return plan

        layers = self._find_layers(request)
        if any(layer is not self._registry.get(layer.name) for layer in layers):
            key = (*key, *layers)
        if key not in self._plans:
            _check(request, layers)
            if len(self._plans) >= _CACHED_PLANS:
                self.forget()
            self._plans[key] = Plan(request, layers, few, self._batch_products)
        return self._plans[key]

    def forget(self) -> None:
        """Must follow every change to the registry, since plans hold layers."""
        self._plans.clear()

    def _find_layers(self, request: Request) -> list[ResidentLayer]:
        count = len(request.layers)
        if count == 0 or not request.layers[0]:
            raise InvalidRequest("expected the name of a layer, got none")
        if count > MAX_CHAIN_LAYERS:
            raise LimitExceeded(f"a chain holds at most {MAX_CHAIN_LAYERS} layers, got {count}")
        if len(request.versions) not in (0, count):
            raise InvalidRequest(
                f"expected no versions or one for each of the {count} layers, got {len(request.versions)}"
            )
        return [
            self._registry.find(name, version, request.continues)
            for name, version in zip_longest(request.layers, request.versions, fillvalue="")
        ]


def _check(request: Request, layers: Sequence[ResidentLayer]) -> None:
    for role, dtype in (("input", request.input.dtype), ("output", request.dtype)):
        if dtype is not None and dtype not in TORCH_DTYPES:
            raise InvalidRequest(f"the {role} must be float32, float16 or bfloat16, got {dtype}")
    if request.operation is Operation.MATVEC and len(layers) > 1:
        raise InvalidRequest(f"MatVec takes one layer, got a chain of {len(layers)}")
    for first, second in pairwise(layers):
        if first.module.out_features != second.module.in_features:
            raise InvalidRequest(
                f"the chain does not fit: '{first.name}' gives {first.module.out_features} features, "
                f"but '{second.name}' expects {second.module.in_features}"
            )
    if request.operation is Operation.TOP_K:
        last = layers[-1]
        if not 1 <= request.k <= last.module.out_features:
            raise InvalidRequest(
                f"k must be from 1 to {last.module.out_features}, the outputs of '{last.name}'; "
                f"got {request.k}"
            )
        if request.k > MAX_TOP_K:
            raise LimitExceeded(f"k is limited to {MAX_TOP_K}, got {request.k}")
