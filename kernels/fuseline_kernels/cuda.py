"""Steps on a GPU, on the project's own kernels. A call is one allocation and one native function."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import native
from .launches import Pass, Route, weights_of
from .plan import FEW_ROWS, KEPT_LAYOUTS, WORKSPACE_BYTES, round_up
from .ranking import Ranking
from .steps import Product, Step, live_width
from .structures import Matrix
from .weights import DTYPES

_MAX_PASS_ROWS = 2**20
_RUNNERS: weakref.WeakValueDictionary[int, "CudaRunner"] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class _Kind(NamedTuple):
    """All of a call that its launches depend on, but for addresses."""

    rows: int
    strides: tuple[int, ...]
    input_type: torch.dtype
    output_type: torch.dtype
    k: int
    few_rows: bool


class CudaRunner:
    def __init__(self, steps: Sequence[Step], in_features: int, device: torch.device) -> None:
        self._gpu, self._device = native.gpu(device.index), device
        self._route = Route(steps, in_features)
        self._ranking = Ranking(self._route)
        self._layouts: dict[tuple[object, ...], native.Sequence] = {}
        # As a tensor, the number is no constant of a compiled graph, so that one graph serves many layers.
        self._number = torch.tensor(number := next(_NUMBERS), device="cpu")
        _RUNNERS[number] = self
        torch.cuda.current_stream(device).synchronize()  # the next call may come on any stream

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return CudaRunner, (self._route.steps, self._route.widths[0], self._device)

    def run(self, x: Tensor, outputs: Sequence[Tensor], few_rows: bool) -> None:
        # Dispatching through the operator costs more than a small call, so only the compiler does.
        if torch.compiler.is_compiling():
            _run_operator(self._number, x, list(outputs), few_rows)
            return
        x = native.with_contiguous_rows(x)
        sequence = self._layout(x, outputs, few_rows)
        sequence.run(x.data_ptr(), outputs[0].data_ptr(), outputs[-1].data_ptr())

    def bind(
        self, x: Tensor, outputs: Sequence[Tensor], few_rows: bool, workspace: Tensor
    ) -> Callable[[], object]:
        if x.stride(1) == 1:
            sequence = self._layout(x, outputs, few_rows)
            if sequence.workspace_bytes <= workspace.nbytes:
                launch = sequence.bind(*(t.data_ptr() for t in (x, outputs[0], outputs[-1], workspace)))
                vars(launch)["owners"] = (self, x, outputs, workspace)  # it has only their addresses
                return launch
        return lambda: self.run(x, outputs, few_rows)

    def row_bytes(self, top_k: bool) -> int:
        return (
            4 * live_width(self._route.steps, self._route.widths[0], False) + top_k * self._ranking.row_bytes
        )

    def _layout(self, x: Tensor, outputs: Sequence[Tensor], few_rows: bool) -> native.Sequence:
        k = outputs[0].shape[1] if len(outputs) == 2 else 0
        kind = (x.shape[0], x.stride(), x.dtype, outputs[0].dtype, k, few_rows)
        if (found := self._layouts.get(kind)) is None:
            if len(self._layouts) >= KEPT_LAYOUTS:
                self._layouts.clear()
            found = self._layouts[kind] = self._lay_out(_Kind(*kind))
        return found

    def _lay_out(self, kind: _Kind) -> native.Sequence:
        last, limit = self._route.steps[-1], WORKSPACE_BYTES
        if kind.k and isinstance(last, Product):
            limit = max(limit, weights_of(last).nbytes // 4)
        size = min(kind.rows, _MAX_PASS_ROWS)
        while (first := self._pass(kind, 0, size)).workspace.size > limit and size > 1:
            if size <= 2 * FEW_ROWS and first.workspace.size <= 2 * limit:
                break  # each further pass would read the weights again
            size = round_up((size + 1) // 2, next(tile for tile in (256, 64, 1) if size > tile))
        starts = range(size, kind.rows, size)
        passes = [first, *(self._pass(kind, start, min(size, kind.rows - start)) for start in starts)]
        launches = [launch for each in passes for launch in each.launches]
        return native.Sequence(self._gpu, launches, max(each.workspace.size for each in passes))

    def _pass(self, kind: _Kind, start: int, rows: int) -> Pass:
        def rows_of(base: int, stride: int, dtype: torch.dtype) -> Matrix:
            return Matrix(base + start * stride * dtype.itemsize, stride, DTYPES.index(dtype))

        x = rows_of(native.INPUT, kind.strides[0], kind.input_type)
        laid = Pass(self._route, x, rows, kind.few_rows, self._gpu.processors)
        if k := kind.k:
            self._ranking.add_to(laid, k, native.OUTPUT + 4 * k * start, native.INDICES + 8 * k * start)
        else:
            laid.run(len(self._route.steps), rows_of(native.OUTPUT, self._route.widths[-1], kind.output_type))
        return laid


@torch.library.custom_op("fuseline::run", mutates_args=("outputs",))
def _run_operator(number: Tensor, x: Tensor, outputs: list[Tensor], few_rows: bool) -> None:
    _RUNNERS[int(number)].run(x, outputs, few_rows)
