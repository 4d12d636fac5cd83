"""Chooses a kernel and its tiles. csrc/layout.cuh describes the layouts sized here."""

from enum import IntEnum
from itertools import count
from typing import NamedTuple

from .steps import MAX_TOP_K, SEGMENT_COLUMNS

#: Requests of up to this many rows are bound by reading the weights, and take the split-K kernel.
FEW_ROWS = 64

#: A layer or a table remembers the launches of so many kinds of call.
KEPT_LAYOUTS = 1024

PLANE_COLUMNS = 64
STRIP_FEATURES = 16
TILE_FEATURES = 128

#: A screen's dozen launches pay once they save about so much of the memory's traffic.
SCREEN_SAVING_BYTES = 2**27

#: More rows than fit in so much workspace take several passes. Top-k may have a quarter of its weights.
WORKSPACE_BYTES = 2**29

_ROW_STEP_BYTES = 256
# Blocks that run at once and fill any GPU's memory pipeline. It is fixed, so that bits depend on shape alone.
_SPLIT_K_BLOCKS = 256
_SPAN_STEPS = (2, 256)
_LONG_LAYER_SPAN_STEPS = 64
# Hopper's tiles by rows, with each one's time for a step relative to the others. A paired step
# takes in more bytes for its arithmetic.
_HOPPER_TILE_COSTS = {256: (4.0, 4.0), 192: (3.2, 3.08), 128: (2.05, 2.3), 64: (1.25, 1.6)}
_TRANSPOSED_WARPS = {True: 8192, False: 512}  # by `few_rows`
_SCREEN_MMA_ROWS = 32  # up to here, mma.sync screens faster than wgmma


class Scheme(IntEnum):
    """Which float16 products make up one product. csrc/layout.cuh lists them."""

    SPLIT = 0
    HALF_WEIGHTS = 1
    HALVES = 2
    FAST = 3
    SCREEN = 4

    @classmethod
    def of(cls, weight_itemsize: int, fast: bool) -> "Scheme":
        return cls.FAST if fast else cls.SPLIT if weight_itemsize == 4 else cls.HALF_WEIGHTS

    @property
    def paired(self) -> bool:
        return self >= Scheme.HALVES

    @property
    def weight_parts(self) -> int:
        return 2 if self == Scheme.SPLIT else 1


class Shape(NamedTuple):
    out_features: int
    in_features: int
    scheme: Scheme

    @property
    def planes(self) -> int:
        return ceil_div(self.in_features, PLANE_COLUMNS)

    @property
    def steps(self) -> int:
        return ceil_div(self.planes, 1 + self.scheme.paired)

    @property
    def padded_in(self) -> int:
        return self.planes * PLANE_COLUMNS

    @property
    def padded_out(self) -> int:
        return round_up(self.out_features, STRIP_FEATURES)

    @property
    def packed_bytes(self) -> int:
        """Of the float16 planes, and the float32 numbers: one for a column and three for a row."""
        planes = 2 * self.padded_out * self.padded_in * self.scheme.weight_parts
        return planes + 4 * self.padded_in + 12 * self.padded_out

    @property
    def tiles(self) -> int:
        return ceil_div(self.out_features, TILE_FEATURES)

    @property
    def input_row_bytes(self) -> int:
        return self.steps * _ROW_STEP_BYTES


class Plan(NamedTuple):
    wgmma: bool
    tile_rows: int
    padded_rows: int
    span_steps: int  # of K for each block; fewer than the layer has means split-K
    partial_bytes: int


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def plan_launch(shape: Shape, rows: int, few_rows: bool, hopper: bool, processors: int) -> Plan:
    """Tiles may follow `rows` freely: only the kernel and `span_steps` decide the order of sums."""
    span_steps = _span_steps(shape, few_rows)
    spans = ceil_div(shape.steps, span_steps)
    if shape.scheme == Scheme.SCREEN:  # which has no bits to keep
        few_rows = rows <= (_SCREEN_MMA_ROWS if hopper else FEW_ROWS)
    wgmma = hopper and not few_rows and spans == 1
    if wgmma:
        tile_rows = min(_HOPPER_TILE_COSTS, key=lambda tile: _hopper_time(shape, rows, tile, processors))
    elif few_rows:
        tile_rows = next((tile for tile in (8, 16, 32) if rows <= tile), 64)
    else:
        tile_rows = 128 if shape.tiles * spans * ceil_div(rows, 128) >= processors else 64

    partial_bytes = 4 * spans * rows * shape.padded_out if spans > 1 else 0
    return Plan(wgmma, tile_rows, round_up(rows, tile_rows), span_steps, partial_bytes)


def plan_transposed(shape: Shape, rows: int, few_rows: bool) -> Plan:
    """Here K runs over the features, and a step is a strip."""
    tiles = ceil_div(shape.tiles, ceil_div(_TRANSPOSED_WARPS[few_rows], shape.planes))
    tile_rows, partial_bytes = (
        8 if rows <= 8 else 32,
        4 * ceil_div(shape.tiles, tiles) * rows * shape.padded_in,
    )
    return Plan(
        False, tile_rows, round_up(rows, tile_rows), tiles * TILE_FEATURES // STRIP_FEATURES, partial_bytes
    )


def screen_pays(shape: Shape, rows: int, k: int) -> bool:
    """It saves reading any lo, and writing and reading the scores."""
    saved = shape.out_features * (2 * shape.padded_in * (shape.scheme.weight_parts - 1) + 16 * rows)
    return (
        shape.in_features <= SEGMENT_COLUMNS
        and 128 * k <= shape.out_features
        and saved >= SCREEN_SAVING_BYTES
    )


def screen_error(shape: Shape) -> float:
    """Times the norms of two rows' hi, it bounds how far their screened sum is from their exact one."""
    # No lo exceeds 2^-11 of its hi. A tensor core's sum of 16 columns loses under 2^-19 of their
    # magnitudes, and the fast scheme's own sums are as long as the screen's. The rest is rounding.
    dropped_planes = {Scheme.SPLIT: 2, Scheme.HALF_WEIGHTS: 1, Scheme.FAST: 0}[shape.scheme]
    sums = ceil_div(shape.in_features, 16) * (2 if shape.scheme == Scheme.FAST else 1)
    return 1.01 * (dropped_planes * 2**-11 + sums * 2**-19 + 2**-16)


def plan_seeds(strips: int, rows: int, k: int) -> tuple[int, int]:
    """How many seeds set a row's threshold, and into how many groups its strips fall."""
    seeds = min(k + k // 16 + 8, MAX_TOP_K)
    return seeds, min(strips, max(4 * seeds, 512, min(2048, 2**15 // rows)))


def _hopper_time(shape: Shape, rows: int, tile_rows: int, processors: int) -> float:
    clusters = ceil_div(shape.tiles, 2) * ceil_div(rows, tile_rows)
    return ceil_div(clusters, processors // 2) * _HOPPER_TILE_COSTS[tile_rows][shape.scheme.paired]


def _span_steps(shape: Shape, few_rows: bool) -> int:
    if shape.scheme == Scheme.SCREEN:
        return shape.steps
    if shape.scheme == Scheme.HALVES:
        return ceil_div(_span_steps(shape._replace(scheme=Scheme.HALF_WEIGHTS), few_rows), 2)
    if not few_rows:
        # A layer far longer than it is wide has too few tiles for the GPU, at any rows that fit a launch.
        return (
            _LONG_LAYER_SPAN_STEPS if shape.steps > 2 * _LONG_LAYER_SPAN_STEPS * shape.tiles else shape.steps
        )
    if shape.tiles >= _SPLIT_K_BLOCKS:
        return shape.steps
    shortest, longest = _SPAN_STEPS
    # The fewest waves of blocks that leave little of the last one empty, and as many spans as they hold.
    spans = next(n for n in count(1) if shape.tiles * n >= 0.85 * round_up(shape.tiles * n, _SPLIT_K_BLOCKS))
    spans = round_up(shape.tiles * spans, _SPLIT_K_BLOCKS) // shape.tiles
    even = ceil_div(shape.steps, spans)
    if shape.scheme == Scheme.HALF_WEIGHTS:
        even = round_up(even, 2)  # so that HALVES can end its spans at the same columns
    return min(max(even, shortest), longest, shape.steps)
