"""A few threads that copy to and from shared memory. NumPy releases the GIL while it copies."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

import numpy as np

from fuseline.codec import Array

_MOST_THREADS = 8
_PIECE_BYTES = 1 << 20
_MOST_PIECES = 4


class Workers:
    """Daemon threads, started at first use. (`concurrent.futures` refuses work once the main thread ends.)"""

    def __init__(self) -> None:
        self._count = min(max(os.cpu_count() or 2, 2), _MOST_THREADS)
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0
        self._closed = False

    def run(self, task: Callable[[], None]) -> None:
        with self._lock:
            if not self._closed:
                self._tasks.put(task)
                if self._started < self._count:
                    self._started += 1
                    threading.Thread(target=self._work, name="fuseline-copy", daemon=True).start()
                return
        task()

    def copy(self, pairs: Sequence[tuple[Array, Array]], then: Callable[[], None], *, help_out: bool) -> None:
        """Copy each (target, source) pair of matrices, converting; the thread that ends last calls `then`.

        With `help_out`, the calling thread does one piece itself.
        """
        pieces = [piece for target, source in pairs for piece in self._cut(target, source)]
        # Each piece pops one entry, and so the last to end gets the first.
        turns = [True] + [False] * (len(pieces) - 1)

        def copy_piece(target: Array, source: Array) -> None:
            with np.errstate(all="ignore"):
                np.copyto(target, source, casting="unsafe")
            if turns.pop():
                then()

        for piece in pieces[help_out:]:
            self.run(partial(copy_piece, *piece))
        if help_out:
            copy_piece(*pieces[0])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for _ in range(self._started):
                self._tasks.put(None)

    def _cut(self, target: Array, source: Array) -> list[tuple[Array, Array]]:
        count = max(min(target.nbytes // _PIECE_BYTES, _MOST_PIECES, self._count), 1)
        if len(target) < count:
            target, source = target.T, source.T
        step = -(-len(target) // count)
        return [(target[at : at + step], source[at : at + step]) for at in range(0, len(target), step)]

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
            del task  # or its arrays would live until the next one comes
