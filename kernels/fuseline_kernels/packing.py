"""Weights in their resident form: scaled by powers of two, split into float16 and tiled."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import native
from .plan import STRIP_FEATURES, TILE_FEATURES, Shape, ceil_div
from .weights import Weights

# So far below float32's range that an input in an all-zero column never sets its row's scale.
_ZERO_COLUMN = -1000


class Packed(NamedTuple):
    """W[n, k] = (hi + lo)[n, k] · 2^(row_exponents[n] + column_exponents[k])"""

    planes: Tensor
    column_exponents: Tensor
    row_exponents: Tensor


def describe(
    shape: Shape, packed: Packed, bias: Tensor | None, vectors: Tensor | None, program: Tensor | None
) -> native.Layer:
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in (*packed, bias, vectors, program)]
    instructions = 0 if program is None else len(program)
    return native.Layer(
        *pointers, instructions, shape.out_features, shape.in_features, shape.steps, shape.scheme
    )


def pack(weights: Weights, shape: Shape, device: torch.device) -> Packed:
    """Reads the weights twice: a column's scale needs every row, and the rows' scales need the columns'."""
    size = shape.padded_out * shape.padded_in * shape.scheme.weight_parts
    packed = Packed(
        torch.zeros(size, dtype=torch.float16, device=device),
        _column_exponents(weights, shape, device),
        torch.zeros(shape.padded_out, dtype=torch.int32, device=device),
    )
    layer = describe(shape, packed, None, None, None)
    for start, block in weights.blocks(device):
        maxima = torch.empty(len(block), shape.segments, dtype=torch.int32, device=device)
        native.gpu(device.index).launch(
            "pack", layer, native.matrix(block), start, len(block), maxima.data_ptr()
        )
    return packed


def _column_exponents(weights: Weights, shape: Shape, device: torch.device) -> Tensor:
    largest = torch.zeros(shape.in_features, dtype=torch.float32, device=device)
    for _, block in weights.finite_blocks(device):
        torch.maximum(largest, block.abs().amax(0), out=largest)
    exponents = torch.full((shape.padded_in,), _ZERO_COLUMN, dtype=torch.int16, device=device)
    # As float64 no float32 is subnormal, so the exponent is just its field.
    fields = largest.double().view(torch.int64).bitwise_right_shift_(52)
    exponents[: shape.in_features] = fields.sub_(1023).clamp_(min=_ZERO_COLUMN)
    return exponents


def unpack(packed: Packed, shape: Shape, start: int, stop: int) -> Tensor:
    """Rows `start` to `stop` as float32, to the 22 or 11 bits that were kept."""
    strips = range(start // STRIP_FEATURES, ceil_div(stop, STRIP_FEATURES))
    per_tile = TILE_FEATURES // STRIP_FEATURES
    parts = shape.scheme.weight_parts
    tile_size = TILE_FEATURES * shape.padded_in * parts
    scaled = []
    for tile in range(strips.start // per_tile, ceil_div(strips.stop, per_tile)):
        planes = packed.planes[tile * tile_size : (tile + 1) * tile_size]
        # step, strip, part, 16 columns, feature pair, column pair, 8 columns, feature, column
        planes = planes.view(shape.steps, -1, parts, shape.scheme.step_columns // 16, 8, 4, 2, 2, 2)
        wanted = planes[:, max(0, strips.start - tile * per_tile) : strips.stop - tile * per_tile]
        scaled.append(
            wanted.sum(2, dtype=torch.float32).permute(1, 3, 6, 0, 2, 5, 4, 7).reshape(-1, shape.padded_in)
        )
    rows = torch.cat(scaled)[start % STRIP_FEATURES :][: stop - start, : shape.in_features]
    exponents = packed.row_exponents[start:stop, None] + packed.column_exponents[: shape.in_features]
    powers = (exponents.clamp_(min=_ZERO_COLUMN).long() + 1023).bitwise_left_shift_(52).view(torch.float64)
    # The split may have rounded the very largest values up to 2^128.
    limit = torch.finfo(torch.float32).max
    return powers.mul_(rows).clamp_(-limit, limit).float()
