"""The flat files of nearest-neighbour benchmarks: TEXMEX's `.fvecs` and big-ann-benchmarks' `.fbin`."""

from collections.abc import Iterator
from typing import IO

import numpy as np

from fuseline._codec import FLOAT32, Array, converted
from fuseline.checkpoints.errors import CheckpointError
from fuseline.checkpoints.tensor import File, Region, StoredTensor

_COUNT = np.dtype("<u4")


def read_vecs(element: str, file: File) -> Iterator[StoredTensor]:
    """Each row is its width as an int32, and then its elements."""
    dtype, size = np.dtype(element), file.path.stat().st_size
    (width,) = np.fromfile(file.path, _COUNT, 1).tolist()
    rows, rest = divmod(size, _COUNT.itemsize + width * dtype.itemsize)
    if rest:
        raise EOFError(f"{size:,} bytes are no whole number of rows of {width:,} {dtype.name}")

    def fetch(region: Region) -> Array:
        records = np.memmap(file.path, [("width", _COUNT), ("row", dtype, (width,))], "r")[region[:1]]
        if (records["width"] != width).any():
            raise CheckpointError(file.path, f"is damaged, or not all of its rows are {width} wide")
        return np.asarray(records["row"][(slice(None), *region[1:])])

    yield StoredTensor(file, file.path.stem, (rows, width), dtype.name, fetch, is_main=True)


def read_bin(element: str, file: File) -> Iterator[StoredTensor]:
    """The counts of rows and columns as uint32s, and then the rows."""
    dtype, size, start = np.dtype(element), file.path.stat().st_size, 2 * _COUNT.itemsize
    rows, width = np.fromfile(file.path, _COUNT, 2).tolist()
    if size != (needed := start + rows * width * dtype.itemsize):
        raise EOFError(f"{size:,} bytes, where its header's {rows:,} rows of {width:,} take {needed:,}")

    def fetch(region: Region) -> Array:
        return np.asarray(np.memmap(file.path, dtype, "r", start, (rows, width))[region])

    yield StoredTensor(file, file.path.stem, (rows, width), dtype.name, fetch, is_main=True)


def write_fvecs(stream: IO[bytes], rows: Array) -> None:
    records = np.empty(len(rows), [("width", _COUNT), ("row", FLOAT32, rows.shape[1:])])
    records["width"], records["row"] = rows.shape[1], rows
    stream.write(records.data)


def write_fbin(stream: IO[bytes], rows: Array) -> None:
    stream.write(np.array(rows.shape, _COUNT).data)
    stream.write(converted(rows, FLOAT32).data)
