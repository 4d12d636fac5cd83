"""Layers on the CPU, in torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from .epilogue import Epilogue
from .program import Op, Operand, Source
from .weights import Weights

_BINARY: dict[Op, Callable[[Tensor, Tensor], Tensor]] = {
    Op.LOAD: lambda _, b: b,
    Op.ADD: torch.add,
    Op.SUBTRACT: torch.sub,
    Op.SUBTRACT_FROM: lambda a, b: b - a,
    Op.MULTIPLY: torch.mul,
    Op.DIVIDE: torch.div,
    Op.DIVIDE_INTO: lambda a, b: b / a,
    Op.LESS: torch.lt,
    Op.LESS_EQUAL: torch.le,
    Op.GREATER: torch.gt,
    Op.GREATER_EQUAL: torch.ge,
    Op.MINIMUM: torch.minimum,
    Op.MAXIMUM: torch.maximum,
    Op.LEAKY_RELU: lambda a, slope: torch.where(a > 0, a, a * slope),
}
_UNARY: dict[Op, Callable[[Tensor], Tensor]] = {
    Op.RELU: torch.relu,
    Op.ABS: torch.abs,
    Op.EXP: torch.exp,
    Op.TANH: torch.tanh,
    Op.SIGMOID: torch.sigmoid,
    Op.SILU: functional.silu,
    Op.SOFTPLUS: functional.softplus,
    Op.MISH: functional.mish,
    Op.GELU: functional.gelu,
    Op.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}
#: By `few_rows`: the rows of one product. Fewer take as long.
BLOCK_ROWS = {True: 8, False: 48}
_RANKED_ELEMENTS = 2**23
_LINE_FLOATS = 16
_WIDENED_ELEMENTS = 2**22  # of 16-bit weights, held as float32 at one time


def evaluate(epilogue: Epilogue, y: Tensor, x: Tensor, vectors: Tensor) -> Tensor:
    """Runs the epilogue's program on float32 `y`. `vectors` has a row for each of its `vector_names`."""
    slots: dict[int, Tensor] = {}

    def fetch(operand: Operand) -> Tensor:
        match operand.source:
            case Source.Y:
                return y
            case Source.X:
                return x.float()
            case Source.VECTOR:
                return vectors[operand.position]
            case Source.SLOT:
                return slots[operand.position]
        return y.new_tensor(operand.constant)

    value = y
    for op, operand, slot in epilogue.program:
        if op == Op.STORE:
            slots[slot] = value
        elif op == Op.WHERE:
            value = torch.where(slots[slot] != 0, value, fetch(operand))
        elif op in _BINARY:
            value = _BINARY[op](value, fetch(operand)).float()
        else:
            # In float32, torch's vector and scalar loops round differently, so a value's bits
            # would depend on its place in the batch.
            value = _UNARY[op](value.double()).float()
    return value


class CpuLayer:
    def __init__(self, weights: Weights, bias: Tensor | None, vectors: Tensor, epilogue: Epilogue) -> None:
        self._weight = torch.empty(
            weights.out_features, weights.in_features, dtype=weights.dtype, device="cpu"
        )
        for start, block in weights.finite_blocks(self._weight.device):
            self._weight[start : start + len(block)] = block
        self.bias, self.vectors, self._epilogue = bias, vectors, epilogue
        self.weight_bytes = self._weight.nbytes
        self.shape, self.dtype = tuple(self._weight.shape), weights.dtype

    def rows(self, start: int, stop: int) -> Tensor:
        return self._weight[start:stop]

    def run(self, x: Tensor, out: Tensor, few_rows: bool, fused: bool) -> None:
        # BLAS picks its order of sums by shape and by alignment. So every product of a class has the
        # same shape, and every row begins a cache line. The rows are the product's columns, and as many as
        # fill MKL's tiles, or it would sum some of them in another order than the rest.
        columns = x.shape[1]
        shape = (BLOCK_ROWS[few_rows], columns + -columns % _LINE_FLOATS)
        block = torch.zeros(shape, dtype=torch.float32, device="cpu")[:, :columns]
        with torch.autocast("cpu", enabled=False):
            for rows, result in zip(x.split(len(block)), out.split(len(block)), strict=True):
                block[: len(rows)] = rows
                y = self._product(block).T[: len(rows)]
                if fused:
                    y = evaluate(
                        self._epilogue, y if self.bias is None else y + self.bias, rows, self.vectors
                    )
                result.copy_(y)

    def _product(self, block: Tensor) -> Tensor:
        if self.dtype == torch.float32:
            return self._weight @ block.T
        parts = self._weight.split(max(1, _WIDENED_ELEMENTS // block.shape[1]))
        return torch.cat([part.float() @ block.T for part in parts])


def select_top(scores: Tensor, values: Tensor, indices: Tensor) -> None:
    """Fills `values` and `indices` with each row's largest scores: ties to the lower index, NaN last."""
    step = max(1, _RANKED_ELEMENTS // scores.shape[1])
    for part, chosen in zip(scores.split(step), indices.split(step), strict=True):
        bits = (part + 0.0).view(torch.int32)  # adding zero turns -0 into +0
        rank = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).masked_fill_(part.isnan(), -(2**31))
        keys = (rank.long() << 32) + torch.arange(scores.shape[1], 0, -1, device="cpu")
        chosen.copy_(keys.topk(values.shape[1]).indices)
    values.copy_(scores.gather(1, indices))
