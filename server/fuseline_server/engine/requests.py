"""What a transport hands to the engine, and what it gets back."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from fuseline_server.errors import ServerError

Array: TypeAlias = npt.NDArray[Any]


class Operation(enum.StrEnum):
    """What to compute. The value is the `method` label of the metrics, whatever road a call took."""

    MATVEC = "MatVec"
    DENSE = "DenseLayer"
    TOP_K = "TopK"


@dataclass(slots=True)
class Request:
    """One call, or one chunk of a call. The engine checks every field."""

    operation: Operation
    layers: tuple[str, ...]
    """The first layer, then the rest of its chain."""
    input: Array
    """C-contiguous float32, float16 or bfloat16, in the caller's own shape. It may be read-only."""
    k: int = 0
    versions: Sequence[str] = ()
    """The version expected of each layer, in order. An empty or missing one admits any."""
    dtype: np.dtype[Any] | None = None
    """The output's dtype, if not the input's."""
    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    total_rows: int = 0
    """For a chunk, the rows of its whole call."""
    continues: bool = False
    """`versions` come from an earlier chunk: a just-replaced version will do, and a miss is CallAborted."""
    input_pinned: bool = False
    """`input` lies in a region given to `Engine.pin`, so the GPU can read it in place."""
    input_shared: bool = False
    """`input` lies in the caller's shared memory, which has a quota of its own beside the queue's."""
    out: Sequence[npt.NDArray[np.uint8]] | None = None
    """Flat bytes in a pinned region to write to, of exactly each output's size (top-k: values, indices)."""
    max_output_bytes: int = 0
    """Without `out`, the most that the transport can send back; 0 means what fits in one message."""


class Lease:
    """Counts who still reads a batch's output buffers."""

    def __init__(self, give_back: Callable[[], object]) -> None:
        self.holders = 1
        self._give_back = give_back

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self._give_back()


@dataclass(slots=True)
class Result:
    outputs: tuple[Array, ...]
    """The output, or top-k's values and indices, in the caller's shape.

    Unless the request gave `out`, these are views of a pooled buffer, valid only during the callback.
    """
    versions: tuple[str, ...]
    queue_seconds: float
    compute_seconds: float
    lease: Lease | None = None

    def keep(self) -> Callable[[], None]:
        """Let `outputs`, as read after this, outlive the callback. Call the result once, on the loop."""
        if self.lease is None:
            self.outputs = tuple([output.copy() for output in self.outputs])
            return lambda: None
        self.lease.holders += 1
        return self.lease.release


Callback: TypeAlias = Callable[[Result | ServerError], None]
"""Called once, on the event loop, when the engine has finished with the request's buffers."""
