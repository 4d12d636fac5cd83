"""A tensor that is still in its file."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline._codec import BFLOAT16, Array
from fuseline.checkpoints.errors import CheckpointError, reading

Region = tuple[slice, ...]

#: How much of a file is mapped or copied at once.
WINDOW_BYTES = 16 << 20

#: The floating-point types that a weight may be stored in, and the type that each is served in.
SERVED_DTYPES: dict[str, np.dtype[Any]] = {
    "float64": np.dtype(np.float32),
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
}


HEADER_OPTION = "--header-rows (`header_rows` in a config)"
INDEX_OPTION = "--index-columns (`index_columns` in a config)"


@dataclass(frozen=True)
class TableLayout:
    """How many rows and columns of labels come before a table's numbers, where the user has said so."""

    header_rows: int | None = None
    index_columns: int | None = None


class File:
    """A path, and which version of it was opened: tensors are read long after their header."""

    def __init__(self, path: Path, layout: TableLayout) -> None:
        self.path, self.layout = path, layout
        self._opened = self._identity()

    def check_unchanged(self) -> None:
        if self._identity() != self._opened:
            raise CheckpointError(self.path, "changed while it was being read")

    def _identity(self) -> tuple[int, int, int]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class StoredTensor:
    """What a header says about a tensor, and how to fetch a part of it.

    `fetch` may return a view of a mapping, which lasts as long as the view does. Mapping afresh for
    each window is what keeps the pages that were already read out of the process's memory.
    """

    file: File
    name: str
    shape: tuple[int, ...]
    dtype: str
    fetch: Callable[[Region], Array] = field(repr=False)
    column_major: bool = False
    #: Whether the format itself says that this is the file's one array of vectors.
    is_main: bool = False

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype} {list(self.shape)})"

    @property
    def module(self) -> str:
        """`a.fc` for `a.fc.bias`."""
        return self.name.rpartition(".")[0]

    @property
    def role(self) -> str:
        """`bias` for `a.fc.bias`."""
        return self.name.rpartition(".")[2]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_floating(self) -> bool:
        return self.dtype in SERVED_DTYPES

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith(("int", "uint"))

    @property
    def is_real(self) -> bool:
        return self.is_floating or self.is_integer or self.dtype == "bool"

    @property
    def is_vector(self) -> bool:
        """Whether at most one axis is longer than 1, as in `()`, `(n,)`, `(1, n)` and `(n, 1)`."""
        return sum(length != 1 for length in self.shape) <= 1

    def read(self, region: Region = ()) -> Array:
        """Return a region, by default the whole, in the file's own dtype and byte order."""
        with reading(self.file.path):
            self.file.check_unchanged()
            block = self.fetch(region)
            self.file.check_unchanged()
        return block

    def check_real(self) -> None:
        if not self.is_real:
            raise CheckpointError(self.file.path, f"{self} does not hold real numbers of a known kind")

    def read_vector(self) -> NDArray[np.float32]:
        self.check_real()
        vector = np.empty(self.size, np.float32)
        self.convert(self.read().reshape(-1), into=vector)
        return vector

    def convert(self, block: Array, *, into: Array) -> None:
        try:
            with np.errstate(over="raise", under="ignore", invalid="ignore"):
                into[...] = block
        except FloatingPointError:
            raise CheckpointError(self.file.path, f"{self} holds values too large for float32") from None
