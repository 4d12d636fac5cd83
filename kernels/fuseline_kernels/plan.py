"""Chooses a kernel, its tiles and its workspace. csrc/layout.cuh describes the layouts sized here."""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

#: Requests of up to this many rows are bound by reading the weights, and take the split-K kernel.
FEW_ROWS = 64

STRIP_FEATURES = 16
TILE_FEATURES = 128
SEGMENT_COLUMNS = 16384  # of one row, scaled and split by one block

_ROW_STEP_BYTES = 256
_SPLIT_K_BLOCKS = 256  # enough to fill any GPU's memory pipeline; fixed, so that bits depend on shape alone
_SPAN_STEPS = (2, 256)
_LONG_LAYER_SPAN_STEPS = 64
# Hopper's tiles by rows, with each one's time for a step relative to the others.
_HOPPER_TILE_COST = {256: 4.0, 128: 2.15, 64: 1.3}


class Scheme(IntEnum):
    """Which float16 products make up one product."""

    SPLIT = 0  # float32 weights: lo·hi + hi·lo + hi·hi
    HALF_WEIGHTS = 1  # 16-bit weights have no lo: hi·lo + hi·hi
    FAST = 2  # hi·hi

    @classmethod
    def of(cls, weight_itemsize: int, fast: bool) -> "Scheme":
        return cls.FAST if fast else cls.SPLIT if weight_itemsize == 4 else cls.HALF_WEIGHTS

    @property
    def step_columns(self) -> int:
        return 128 if self == Scheme.FAST else 64

    @property
    def weight_parts(self) -> int:
        return 2 if self == Scheme.SPLIT else 1


class Shape(NamedTuple):
    out_features: int
    in_features: int
    scheme: Scheme

    @property
    def steps(self) -> int:
        return ceil_div(self.in_features, self.scheme.step_columns)

    @property
    def padded_in(self) -> int:
        return self.steps * self.scheme.step_columns

    @property
    def padded_out(self) -> int:
        return round_up(self.out_features, STRIP_FEATURES)

    @property
    def packed_bytes(self) -> int:
        """Of the float16 planes, and the float32 scales: one for a column and two for a row."""
        planes = 2 * self.padded_out * self.padded_in * self.scheme.weight_parts
        return planes + 4 * self.padded_in + 8 * self.padded_out

    @property
    def tiles(self) -> int:
        return ceil_div(self.out_features, TILE_FEATURES)

    @property
    def segments(self) -> int:
        return ceil_div(self.padded_in, SEGMENT_COLUMNS)


class Plan(NamedTuple):
    """One launch. The workspace starts with the split input; the offsets place the rest, in bytes."""

    wgmma: bool
    tile_rows: int
    padded_rows: int
    span_steps: int  # of K for each block; fewer than the layer has means split-K
    scales_offset: int
    exponents_offset: int
    partials_offset: int
    workspace_bytes: int


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@lru_cache(maxsize=4096)
def plan_launch(shape: Shape, rows: int, few_rows: bool, hopper: bool, processors: int) -> Plan:
    """Tiles may follow `rows` freely: only the kernel and `span_steps` decide the order of sums."""
    span_steps = _span_steps(shape, few_rows)
    spans = ceil_div(shape.steps, span_steps)
    wgmma = hopper and not few_rows and spans == 1
    if wgmma:
        tile_rows = min(_HOPPER_TILE_COST, key=lambda tile: _hopper_time(shape, rows, tile, processors))
    elif few_rows:
        tile_rows = next((tile for tile in (8, 16, 32) if rows <= tile), 64)
    else:
        tile_rows = 128 if shape.tiles * spans * ceil_div(rows, 128) >= processors else 64

    padded_rows = round_up(rows, tile_rows)
    scales = shape.steps * padded_rows * _ROW_STEP_BYTES
    exponents = scales + 4 * padded_rows
    partials = round_up(exponents + 4 * rows * shape.segments, 256)
    end = partials + (4 * spans * rows * shape.padded_out if spans > 1 else 0)
    return Plan(wgmma, tile_rows, padded_rows, span_steps, scales, exponents, partials, end)


def _hopper_time(shape: Shape, rows: int, tile_rows: int, processors: int) -> float:
    clusters = ceil_div(shape.tiles, 2) * ceil_div(rows, tile_rows)
    return ceil_div(clusters, processors // 2) * _HOPPER_TILE_COST[tile_rows]


def _span_steps(shape: Shape, few_rows: bool) -> int:
    if not few_rows:
        # A layer far longer than it is wide has too few tiles for the GPU, at any rows that fit a launch.
        return (
            _LONG_LAYER_SPAN_STEPS if shape.steps > 2 * _LONG_LAYER_SPAN_STEPS * shape.tiles else shape.steps
        )
    if shape.tiles >= _SPLIT_K_BLOCKS:
        return shape.steps
    shortest, longest = _SPAN_STEPS
    even = ceil_div(shape.steps, _SPLIT_K_BLOCKS // shape.tiles)
    return min(max(even, shortest), longest, shape.steps)
