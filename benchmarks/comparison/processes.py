"""Processes and threads that are never waited for without a limit."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

_CONTEXT = multiprocessing.get_context("forkserver")
# Never fuseline itself: each child takes that from its own side's tree.
_PRELOADED = ["asyncio", "grpc", "ml_dtypes", "numpy", "psutil", "tritonclient.grpc"]


class Child:
    """Runs `function(*arguments, pipe)` in a process, which imports `fuseline` from `tree`."""

    def __init__(self, tree: Path | None, function: Callable[..., None], *arguments: object) -> None:
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_main, args=(tree, function, arguments, theirs), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def send(self, message: object) -> None:
        # If the child has failed, `receive` says why.
        with contextlib.suppress(ConnectionError):
            self._pipe.send(message)

    def receive(self, deadline: float) -> Any:
        if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
            raise TimeoutError("a client process took too long")
        try:
            message = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(1)
            raise RuntimeError(f"a client process exited with status {self._process.exitcode}") from None
        if isinstance(message, Exception):
            raise message
        return message

    def close(self, deadline: float = 0) -> None:
        """It may end by itself until `deadline`."""
        self._process.join(max(deadline - time.monotonic(), 0))
        self._process.kill()
        self._process.join(5)
        self._pipe.close()


def start_fork_server() -> None:
    _CONTEXT.set_forkserver_preload(_PRELOADED)
    multiprocessing.forkserver.ensure_running()


def in_background(function: Callable[..., T], *arguments: object) -> Future[T]:
    """Unlike an executor's, this thread does not hold up the exit if it hangs."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def family(pid: int) -> list[psutil.Process]:
    """A process and then its descendants, or nothing if it has gone."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    return []


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _main(
    tree: Path | None, function: Callable[..., None], arguments: tuple[object, ...], pipe: Connection
) -> None:
    try:
        if tree is not None:
            _import_fuseline(tree)
        function(*arguments, pipe)
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc(limit=-4)))


def _import_fuseline(tree: Path) -> None:
    sys.path.insert(0, str(tree / "client"))
    import fuseline

    if not Path(fuseline.__file__).is_relative_to(tree / "client"):
        raise ImportError(f"expected fuseline to come from {tree}, got {fuseline.__file__}")
