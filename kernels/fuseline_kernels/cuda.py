"""Layers on a GPU, on the project's own kernels."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from . import native
from .epilogue import Epilogue
from .packing import Packed, describe, pack, unpack
from .plan import FEW_ROWS, SEGMENT_COLUMNS, Plan, Scheme, Shape, ceil_div, plan_launch
from .program import encode
from .weights import Weights

_WORKSPACE_BYTES = 2**29  # more rows than this holds take several launches
_MAX_LAUNCH_ROWS = 2**20
_TOP_K_SEGMENT = 16384  # the fewest scores that are worth a block of their own


class CudaLayer:
    def __init__(
        self, weights: Weights, bias: Tensor | None, vectors: Tensor, epilogue: Epilogue, fast: bool
    ) -> None:
        device = vectors.device
        self._shape = Shape(
            weights.out_features, weights.in_features, Scheme.of(weights.dtype.itemsize, fast)
        )
        self._hopper = native.kernel_path(device) == "hopper"
        self._packed = pack(weights, self._shape, device)
        self._program = encode(epilogue.program)
        self.bias, self.vectors = bias, vectors
        self.weight_bytes = self._shape.packed_bytes
        self.shape, self.dtype = (weights.out_features, weights.in_features), weights.dtype
        # The layer may be called next on any stream.
        torch.cuda.current_stream(device).synchronize()

    def rows(self, start: int, stop: int) -> Tensor:
        limit = torch.finfo(self.dtype).max
        return unpack(self._packed, self._shape, start, stop).clamp_(-limit, limit).to(self.dtype)

    def run(self, x: Tensor, out: Tensor, few_rows: bool, fused: bool) -> None:
        bias, program = (self.bias, self._program) if fused else (None, ())
        # Dispatching through the operator costs more than a small launch, so only the compiler does.
        if torch.compiler.is_compiling():
            shape = list(self._shape)
            _linear_operator(
                x, out, list(self._packed), bias, self.vectors, list(program), shape, few_rows, self._hopper
            )
        else:
            _linear(x, out, self._packed, bias, self.vectors, program, self._shape, few_rows, self._hopper)

    def bind(
        self, x: Tensor, out: Tensor, workspace: Tensor, few_rows: bool, fused: bool
    ) -> Callable[[], None] | None:
        """`run` as one native call, if the workspace is large enough."""
        gpu, rows = native.gpu(x.get_device()), x.shape[0]
        plan = plan_launch(self._shape, rows, few_rows, self._hopper, gpu.processors)
        if plan.workspace_bytes > workspace.nbytes or not 0 < rows <= _MAX_LAUNCH_ROWS or x.stride(1) != 1:
            return None
        bias, program = (self.bias, self._program) if fused else (None, ())
        layer = describe(self._shape, self._packed, bias, self.vectors, program)
        launch = gpu.bind("linear", layer, _call(x, out, workspace, plan))
        vars(launch)["owners"] = (self, x, out, workspace)  # the launch itself has only their addresses
        return launch


def _linear(
    x: Tensor,
    out: Tensor,
    packed: Packed,
    bias: Tensor | None,
    vectors: Tensor,
    program: tuple[int, ...],
    shape: Shape,
    few_rows: bool,
    hopper: bool,
) -> None:
    gpu = native.gpu(x.get_device())
    rows = x.shape[0]
    plan = plan_launch(shape, rows, few_rows, hopper, gpu.processors)
    if rows > _MAX_LAUNCH_ROWS or (
        plan.workspace_bytes > _WORKSPACE_BYTES and rows > max(FEW_ROWS, plan.tile_rows)
    ):
        half = ceil_div(rows, 2 * plan.tile_rows) * plan.tile_rows
        for part in (slice(half), slice(half, None)):
            _linear(x[part], out[part], packed, bias, vectors, program, shape, few_rows, hopper)
        return
    x = native.with_contiguous_rows(x)
    workspace = x.new_empty(plan.workspace_bytes, dtype=torch.uint8)
    gpu.launch("linear", describe(shape, packed, bias, vectors, program), _call(x, out, workspace, plan))


def _call(x: Tensor, out: Tensor, workspace: Tensor, plan: Plan) -> native.Call:
    base = workspace.data_ptr()
    return native.Call(
        native.matrix(x),
        native.matrix(out),
        base,
        base + plan.scales_offset,
        base + plan.exponents_offset,
        base + plan.partials_offset,
        x.shape[0],
        plan.padded_rows,
        plan.tile_rows,
        plan.span_steps,
        plan.wgmma,
    )


@torch.library.custom_op("fuseline::linear", mutates_args=("out",), device_types="cuda")
def _linear_operator(
    x: Tensor,
    out: Tensor,
    packed: list[Tensor],
    bias: Tensor | None,
    vectors: Tensor,
    program: list[int],
    shape: list[int],
    few_rows: bool,
    hopper: bool,
) -> None:
    layer_shape = Shape(shape[0], shape[1], Scheme(shape[2]))
    _linear(x, out, Packed(*packed), bias, vectors, tuple(program), layer_shape, few_rows, hopper)


def select_top(scores: Tensor, values: Tensor, indices: Tensor) -> None:
    """Fills `values` and `indices` with each row's largest scores: ties to the lower index, NaN last."""
    gpu = native.gpu(scores.device.index)
    (rows, columns), k = scores.shape, values.shape[1]
    segments = max(1, min(columns // _TOP_K_SEGMENT, 4 * gpu.processors // rows))
    candidates = torch.empty(
        rows, segments if segments > 1 else 0, k, dtype=torch.int64, device=scores.device
    )
    results = (tensor.data_ptr() for tensor in (candidates, values, indices))
    gpu.launch("top_k", scores.data_ptr(), rows, columns, k, segments, *results)


def load_kernels(device: torch.device) -> None:
    """Launch each of a layer's kernels once. CUDA loads one at its first launch, which takes milliseconds."""
    gpu, hopper = native.gpu(device.index), native.kernel_path(device) == "hopper"
    for scheme, columns in product(Scheme, (512, SEGMENT_COLUMNS + 128)):
        x, shape = torch.zeros(256, columns, device=device), Shape(128, columns, scheme)
        out, packed = x.new_empty(256, 128), pack(Weights(x[:128]), shape, device)
        for rows, few_rows in product((8, 16, 32, 64, 128, 256), (True, False)):
            # For so few processors, the rows alone choose the tile.
            plan = plan_launch(shape, rows, few_rows, hopper, 2)
            workspace = x.new_empty(plan.workspace_bytes, dtype=torch.uint8)
            gpu.launch(
                "linear", describe(shape, packed, None, None, ()), _call(x[:rows], out, workspace, plan)
            )
    values, indices = torch.empty(1, 1, device=device), torch.empty(1, 1, dtype=torch.int64, device=device)
    for columns in (1, 2 * _TOP_K_SEGMENT):
        select_top(torch.zeros(1, columns, device=device), values, indices)
    torch.cuda.synchronize(device)
