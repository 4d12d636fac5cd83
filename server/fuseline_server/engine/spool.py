"""An upload's weight while it arrives, as a `WeightSource`."""

import errno
import tempfile
import threading
from pathlib import Path

import torch

from fuseline_server.errors import Overloaded

_IN_MEMORY_BYTES = 32 << 20
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Spool:
    """Large weights go to a file without a name, so that not even `kill -9` leaves anything behind."""

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, folder: Path | None) -> None:
        self.shape = shape
        self.dtype = dtype
        where = None if folder is None else str(folder)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=where)  # noqa: SIM115
        # An abandoned upload is closed while another thread may still be reading or writing it.
        self._lock = threading.Lock()

    def append(self, data: bytes) -> None:
        with self._lock:
            try:
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                if error.errno in _DISK_FULL:
                    raise Overloaded("the server's disk is full, so the upload cannot be kept") from None
                raise

    def rows(self, start: int, stop: int) -> torch.Tensor:
        row_bytes = self.shape[1] * self.dtype.itemsize
        block = torch.empty(stop - start, row_bytes, dtype=torch.uint8)
        with self._lock:
            self._file.seek(start * row_bytes)
            self._file.readinto(block.numpy().data)
        return block.view(self.dtype)

    def close(self) -> None:
        with self._lock:
            try:
                self._file.close()
            except OSError as error:
                # Closing retries the write that a full disk refused, and closes the file anyway.
                if error.errno not in _DISK_FULL:
                    raise
