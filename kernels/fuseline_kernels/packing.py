"""Weights in their resident form: scaled by powers of two, split into float16 and tiled."""

import torch
from torch import Tensor

from . import native
from .plan import PLANE_COLUMNS, STRIP_FEATURES, TILE_FEATURES, Scheme, Shape, ceil_div
from .steps import SEGMENT_COLUMNS
from .structures import Layer, Pack
from .weights import Weights


class CudaWeights:
    """W[n, k] = (hi + lo)[n, k] · feature_scales[n, 0] · feature_scales[n, 1] · column_scales[k]"""

    def __init__(self, weights: Weights, fast: bool, device: torch.device) -> None:
        """Reads them twice: a column's scale needs every row, and the rows' scales need the columns'."""
        self.shape, self.dtype = (weights.out_features, weights.in_features), weights.dtype
        self.layout = layout = Shape(*self.shape, Scheme.of(weights.dtype.itemsize, fast))
        self.hopper = native.kernel_path(device) == "hopper"
        self.nbytes = layout.packed_bytes
        self._parts = layout.scheme.weight_parts
        size = layout.padded_out * layout.padded_in * self._parts
        self._planes = torch.zeros(size, dtype=torch.float16, device=device)
        self.column_scales = _column_scales(weights, layout, device)
        self._feature_scales = torch.zeros(layout.padded_out, 2, dtype=torch.float32, device=device)
        self._feature_norms = torch.zeros(layout.padded_out, dtype=torch.float32, device=device)
        layer, segments = self.describe(layout.scheme), ceil_div(layout.in_features, SEGMENT_COLUMNS)
        for start, block in weights.blocks(device):
            exponents = torch.empty(len(block), segments, dtype=torch.int32, device=device)
            pack = Pack(native.matrix(block), exponents.data_ptr(), start, len(block))
            native.gpu(device.index).launch(native.Launch("pack_weights", pack, layer))

    def describe(self, scheme: Scheme) -> Layer:
        """With no bias and no program."""
        return Layer(
            weights=self._planes.data_ptr(),
            column_scales=self.column_scales.data_ptr(),
            feature_scales=self._feature_scales.data_ptr(),
            feature_norms=self._feature_norms.data_ptr(),
            out_features=self.layout.out_features,
            in_features=self.layout.in_features,
            planes=self.layout.planes,
            parts=self._parts,
            steps=self.layout._replace(scheme=scheme).steps,
            scheme=scheme,
        )

    def rows(self, start: int, stop: int) -> Tensor:
        """To the 22 or 11 bits that were kept."""
        layout, per_tile = self.layout, TILE_FEATURES // STRIP_FEATURES
        strips = range(start // STRIP_FEATURES, ceil_div(stop, STRIP_FEATURES))
        tile_size = TILE_FEATURES * layout.padded_in * self._parts
        scaled = []
        for tile in range(strips.start // per_tile, ceil_div(strips.stop, per_tile)):
            planes = self._planes[tile * tile_size : (tile + 1) * tile_size]
            # plane, part, strip, 16 columns, feature pair, column pair, 8 columns, feature, column
            planes = planes.view(layout.planes, self._parts, -1, PLANE_COLUMNS // 16, 8, 4, 2, 2, 2)
            wanted = planes[:, :, max(0, strips.start - tile * per_tile) : strips.stop - tile * per_tile]
            in_order = wanted.sum(1, dtype=torch.float32).permute(1, 3, 6, 0, 2, 5, 4, 7)
            scaled.append(in_order.reshape(-1, layout.padded_in))
        rows = torch.cat(scaled)[start % STRIP_FEATURES :][: stop - start, : layout.in_features]
        powers = (
            self._feature_scales[start:stop].double().prod(1, True) * self.column_scales[: layout.in_features]
        )
        # The split may have rounded the very largest values up, past the type's range.
        limit = torch.finfo(self.dtype).max
        return powers.mul_(rows).clamp_(-limit, limit).to(self.dtype)


def _column_scales(weights: Weights, shape: Shape, device: torch.device) -> Tensor:
    """The power of two at or below each column's largest weight, and zero for a column of zeros."""
    scales = torch.zeros(shape.padded_in, dtype=torch.float32, device=device)
    largest = scales[: shape.in_features]
    for _, block in weights.finite_blocks(device):
        torch.maximum(largest, block.abs().amax(0), out=largest)
    for part in largest.split(2**24):
        # As float64 no float32 is subnormal, so clearing the fraction is enough.
        part.copy_(part.double().view(torch.int64).bitwise_and_(-(2**52)).view(torch.float64))
    return scales
