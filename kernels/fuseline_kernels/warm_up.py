"""Launches each kernel once. CUDA loads one at its first launch, which takes milliseconds."""

from itertools import product

import numpy as np
import torch

from . import native
from .launches import FLOAT32, Pass, Route
from .packing import CudaWeights
from .ranking import Ranking
from .steps import SEGMENT_COLUMNS, Elementwise, Map, Product, Row, RowFunction, RowKind, Step, Transposed
from .structures import Matrix
from .tables.filters import Condition, Operator, encode_filter
from .tables.schema import Metric, Rows, Schema
from .tables.table import Table
from .weights import DTYPES, Weights

_ROWS = (8, 16, 32, 64, 128, 192, 256)
_SHAPES = ((128, 512), (128, SEGMENT_COLUMNS + 128), (2**15, 8))


def load_kernels(device: torch.device) -> None:
    gpu = native.gpu(device.index)
    zeros = torch.zeros(256, 2**15, device=device)
    out = torch.empty_like(zeros)
    for shape, (dtype, fast) in product(
        _SHAPES, [(torch.float32, False), (torch.float16, False), (torch.float32, True)]
    ):
        weights = CudaWeights(Weights(zeros.new_zeros(shape, dtype=dtype)), fast, device)
        steps: list[Step] = [Product(0, weights), Transposed(1, weights), Map(2, Elementwise())]
        normed = Product(
            4, weights, norm=RowFunction(RowKind.RMS_NORM) if shape[1] <= SEGMENT_COLUMNS else None
        )
        layer, block = (
            Route(steps[:1], shape[1]),
            Route([*steps, Row(3, RowFunction(RowKind.KEEP_TOP_K, k=1)), normed], shape[1]),
        )
        ranking = Ranking(layer)
        for rows, few_rows, x_type in product(_ROWS, (True, False), {FLOAT32, DTYPES.index(dtype)}):
            # For so few processors, the rows alone choose the tile.
            x = Matrix(zeros.data_ptr(), zeros.stride(0), x_type)
            whole, ranked = (Pass(route, x, rows, few_rows, 2) for route in (block, layer))
            whole.run(len(block.steps), native.matrix(out))
            ranking.add_to(ranked, 1, out[0].data_ptr(), out[1].data_ptr(), screen=True)
            for laid in (whole, ranked):
                native.Sequence(gpu, laid.launches, laid.workspace.size).run()
    for metric in (Metric.DOT, Metric.L2):
        _use_a_table(zeros, metric)
    torch.cuda.synchronize(device)


def _use_a_table(zeros: torch.Tensor, metric: Metric) -> None:
    table, count = Table(Schema(1, metric), zeros.device), 2**15  # enough for every size of tile to pay
    with table.change(Rows(list(range(count)), np.arange(count, dtype=np.float32)[:, None], {})):
        pass
    with table.change(None, [0]):
        table.get([0])
    some = [encode_filter(table.schema, [Condition(None, Operator.EQ, [1])])]
    for rows in _ROWS:
        ids = zeros.new_empty(rows, 1, dtype=torch.int64)
        table.search(zeros[:rows, :1], some, ids, zeros.new_empty(rows, 1))
