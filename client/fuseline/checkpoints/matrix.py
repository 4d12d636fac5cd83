"""A stored tensor as a layer's weight."""

from typing import Any

import numpy as np

from fuseline._codec import FLOAT32, Array
from fuseline.checkpoints.errors import CheckpointError
from fuseline.checkpoints.tensor import SERVED_DTYPES, WINDOW_BYTES, StoredTensor

# When rows lie across the file's order, any block of them touches the whole file. They are gathered
# in panels of this fraction, so that the time stays linear in the matrix's size.
_PANELS = 16

# NumPy transposes several times faster in strips that stay in the cache.
_STRIP = 128


class Matrix:
    """A weight `[out, in]` that is read by rows: `matrix[start:stop]`.

    Rows come as a fresh, C-ordered, native float32, float16 or bfloat16 array, however they are stored.
    Read them in order, from one thread.
    """

    def __init__(self, tensor: StoredTensor, *, transpose: bool = False) -> None:
        tensor.check_real()
        if len(tensor.shape) not in (1, 2) or tensor.size == 0:
            raise CheckpointError(
                tensor.file.path, f"{tensor} cannot be a weight: expected one or two axes, neither empty"
            )
        self._tensor = tensor
        self._transpose = transpose and len(tensor.shape) == 2
        first, second = (1, *tensor.shape)[-2:]
        self.shape: tuple[int, int] = (second, first) if self._transpose else (first, second)
        self.dtype: np.dtype[Any] = SERVED_DTYPES.get(tensor.dtype, FLOAT32)
        self._panel: Array | None = None
        self._panel_rows = range(0)

    @property
    def nbytes(self) -> int:
        return self._tensor.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise IndexError("a stored matrix is read in runs of consecutive rows")
        block = np.empty((max(stop - start, 0), self.shape[1]), self.dtype)
        if len(self._tensor.shape) == 2 and self._tensor.column_major != self._transpose:
            self._copy_across(start, block)
        else:
            self._copy_along(start, block)
        return block

    def _read(self, rows: slice, columns: slice) -> Array:
        if len(self._tensor.shape) == 1:
            return self._tensor.read((columns,))[np.newaxis]
        if self._transpose:
            return self._tensor.read((columns, rows)).T
        return self._tensor.read((rows, columns))

    def _copy_along(self, start: int, block: Array) -> None:
        step = self._lines_in_window(self.shape[1])
        for done in range(0, len(block), step):
            part = block[done : done + step]
            rows = slice(start + done, start + done + len(part))
            self._tensor.convert(self._read(rows, slice(None)), into=part)

    def _copy_across(self, start: int, block: Array) -> None:
        row, stop = start, start + len(block)
        while row < stop:
            if self._panel is None or row not in self._panel_rows:
                self._panel = None  # The old one goes before the next is made.
                count = max(self._lines_in_window(self.shape[1]), -(-len(self) // _PANELS))
                self._panel_rows = range(row, min(row + count, len(self)))
                self._panel = self._gather(self._panel_rows)
            first, end = self._panel_rows.start, min(stop, self._panel_rows.stop)
            for column in range(0, self.shape[1], _STRIP):
                strip = slice(column, column + _STRIP)
                block[row - start : end - start, strip] = self._panel[strip, row - first : end - first].T
            row = end
        if stop == len(self):
            self._panel = None

    def _gather(self, rows: range) -> Array:
        """Sweep the file once, and return `rows` as they lie in it: `[in, len(rows)]`."""
        panel = np.empty((self.shape[1], len(rows)), self.dtype)
        step = self._lines_in_window(len(self))
        for column in range(0, self.shape[1], step):
            columns = slice(column, min(column + step, self.shape[1]))
            self._tensor.convert(self._read(slice(rows.start, rows.stop), columns).T, into=panel[columns])
        return panel

    def _lines_in_window(self, length: int) -> int:
        return max(1, WINDOW_BYTES // (length * self.dtype.itemsize))
