"""Rows of a file that can only be decoded from its start, such as CSV or Parquet."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fuseline._codec import Array
from fuseline.checkpoints.tensor import Region

_BATCH_ELEMENTS = 1 << 17


def batch_rows(width: int) -> int:
    return max(1, _BATCH_ELEMENTS // max(width, 1))


class BatchedRows:
    """Holds one batch at a time. Reading on costs nothing extra, and going back decodes from the start."""

    _batch: Array

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], decode: Callable[[], Iterator[Array]]
    ) -> None:
        self._shape, self._dtype, self._decode = shape, dtype, decode
        self._rewind()

    def fetch(self, region: Region) -> Array:
        start, stop, _ = (region[0] if region else slice(None)).indices(self._shape[0])
        if start < self._first:
            self._rewind()
        block = np.empty((stop - start, *self._shape[1:]), self._dtype)
        row = start
        while row < stop:
            while row >= self._first + len(self._batch):
                self._first += len(self._batch)
                self._batch = next(self._batches)
            part = self._batch[row - self._first : stop - self._first]
            block[row - start :][: len(part)] = part
            row += len(part)
        if stop == self._shape[0]:
            self._rewind()  # which closes the file
        return block[(slice(None), *region[1:])]

    def _rewind(self) -> None:
        self._batches, self._first = self._decode(), 0
        self._batch = np.empty(0)
