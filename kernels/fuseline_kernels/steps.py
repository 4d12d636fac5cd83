"""The steps that a layer or a block is made of, and the `Runner` that a device makes of them.

Values are matrices with the call's rows. Value 0 is the input, and value `i` is what `steps[i - 1]` gives.
The last is the output, and those between are float32. Every tensor here is contiguous, float32 and on the
weights' device.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple, Protocol, TypeAlias

from torch import Tensor

from .program import Instruction
from .weights import WeightSource

MAX_TOP_K = 2048
MAX_OPERANDS = 4
#: So much of a row is scaled and split by one block, in the pass that prepares a product's input.
#: The norm of a row that is no wider fits in that pass too.
SEGMENT_COLUMNS = 16384


class Resident(WeightSource, Protocol):
    """A weight matrix in its device's own form. Any number of steps may share one."""

    @property
    def nbytes(self) -> int: ...


class RowKind(IntEnum):
    """csrc/api.h mirrors these numbers."""

    RMS_NORM = 1
    LAYER_NORM = auto()
    NORMALIZE = auto()
    SOFTMAX = auto()
    LOG_SOFTMAX = auto()
    KEEP_TOP_K = auto()


NORMS = (RowKind.RMS_NORM, RowKind.LAYER_NORM, RowKind.NORMALIZE)


class RowFunction(NamedTuple):
    kind: RowKind
    weight: Tensor | None = None  # of the row's width, as is the bias
    bias: Tensor | None = None
    eps: float = 0.0  # for NORMALIZE, the least divisor
    k: int = 0


class Elementwise(NamedTuple):
    """A program for the accumulator machine, and what it reads beside `y`."""

    program: tuple[Instruction, ...] = ()
    operands: tuple[int, ...] = ()  # the value behind each position of `Source.X`; MAX_OPERANDS at most
    vectors: Tensor | None = None  # a row for each position of `Source.VECTOR`


class Product(NamedTuple):
    """`epilogue(norm(source)·Wᵀ + bias)`. Products with the same source and `norm` object read it once."""

    source: int
    weights: Resident
    bias: Tensor | None = None
    epilogue: Elementwise = Elementwise()
    norm: RowFunction | None = None  # one of NORMS

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape


class Transposed(NamedTuple):
    """`source·W`"""

    source: int
    weights: Resident


class Map(NamedTuple):
    """Element-wise work that follows no product. `y` is the source."""

    source: int
    epilogue: Elementwise


class Row(NamedTuple):
    source: int
    function: RowFunction


class Columns(NamedTuple):
    """Some of the input's columns, where they lie and in its type. It is never the last step."""

    source: int
    start: int
    width: int


class Opaque(NamedTuple):
    """A whole layer that something else computes. Only opaque.py runs it."""

    source: int
    shape: tuple[int, int]
    runner: "Runner"


Step: TypeAlias = Product | Transposed | Map | Row | Columns | Opaque


def widths(steps: Sequence[Step], in_features: int) -> list[int]:
    """Of every value."""
    found = [in_features]
    for step in steps:
        if isinstance(step, Product | Transposed):
            found.append(step.weights.shape[isinstance(step, Transposed)])
        elif isinstance(step, Opaque):
            found.append(step.shape[0])
        else:
            found.append(step.width if isinstance(step, Columns) else found[step.source])
    return found


def reads(step: Step) -> tuple[int, ...]:
    """The values that a step reads."""
    return (step.source, *step.epilogue.operands) if isinstance(step, Product | Map) else (step.source,)


def last_uses(steps: Sequence[Step]) -> list[int]:
    """For each value, the index of the last step that reads it. The output's is `len(steps)`."""
    last = [len(steps)] * (len(steps) + 1)
    for index, step in enumerate(steps):
        for value in reads(step):
            last[value] = index
    return last


def live_width(steps: Sequence[Step], in_features: int, with_output: bool) -> int:
    """The most columns that the values after the input have at one time."""
    sizes, last = widths(steps, in_features), last_uses(steps)
    sizes[0], sizes[-1] = 0, sizes[-1] if with_output else 0
    live = most = 0
    for index, step in enumerate(steps):
        live += sizes[index + 1]
        most = max(most, live)
        live -= sum(sizes[value] for value in set(reads(step)) if last[value] == index)
    return most


class Runner(Protocol):
    """Steps on one device. It is made from them and the input's width, and checks nothing.

    `x` is a matrix of one row or more. `outputs` is the contiguous result, or top-k's values and indices.
    A row's bits depend on its values and on `few_rows` alone.
    """

    def run(self, x: Tensor, outputs: Sequence[Tensor], few_rows: bool) -> None: ...

    def bind(
        self, x: Tensor, outputs: Sequence[Tensor], few_rows: bool, workspace: Tensor
    ) -> Callable[[], object]:
        """`run`, for many calls on the stream that is current now. It may overwrite `workspace`."""

    def row_bytes(self, top_k: bool) -> int:
        """About how much memory each row of a call takes for the values between the steps, and for scores."""
