"""`--state-dir`: uploaded layers that outlive the process.

Each layer is one file, and each change is one rename or unlink. So there is no index to keep in step, and
a crash at any moment leaves either the old layer or the new one.
"""

import errno
import fcntl
import logging
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fuseline.checkpoints.errors import one_line
from fuseline_server.catalog.spec import LayerSpec
from fuseline_server.catalog.state_format import SUFFIX, file_name, read_layer, write_layer
from fuseline_server.errors import InternalError, Overloaded, StartupError

logger = logging.getLogger(__name__)

_LOCK = ".lock"
_PARTIAL = ".fuseline-partial"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StateFolder:
    """A folder that this process alone may change, until `close` or its death.

    `save` and `delete` block, and are durable when they return.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with _starting(path), ExitStack() as stack:
            _make_folder(path)
            lock = stack.enter_context((path / _LOCK).open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                problem = "is in use by another server; give each its own folder"
                raise StartupError(one_line(f"--state-dir {path} {problem}")) from None
            for leftover in path.glob(f"*{_PARTIAL}"):
                leftover.unlink()
            self._held = stack.pop_all()

    def close(self) -> None:
        self._held.close()

    def load(self, reserved: Collection[str] = ()) -> list[LayerSpec]:
        return self.read(self.path, reserved)

    @staticmethod
    def read(path: Path, reserved: Collection[str] = ()) -> list[LayerSpec]:
        """The stored layers, with no lock taken and nothing written. None may have a `reserved` name."""
        with _starting(path):
            files = sorted(path.iterdir()) if path.exists() else []
        layers = [
            read_layer(file) for file in files if file.suffix == SUFFIX and not file.name.startswith(".")
        ]
        for layer in layers:
            if layer.name in reserved:
                raise StartupError(
                    one_line(
                        f"the layer {layer.name!r} comes from a file or the config, and was also uploaded; "
                        f"rename the former, or remove the upload, {layer.path}"
                    )
                )
        return [*layers]

    def save(self, spec: LayerSpec) -> None:
        with _changing(f"store the layer {spec.name!r}"):
            descriptor, partial = tempfile.mkstemp(suffix=_PARTIAL, dir=self.path)
            try:
                with os.fdopen(descriptor, "wb") as stream:
                    write_layer(spec, stream)
                    stream.flush()
                    os.fsync(descriptor)
                Path(partial).replace(self.path / file_name(spec.name))
            except BaseException:
                Path(partial).unlink(missing_ok=True)
                raise
            _sync_folder(self.path)

    def delete(self, name: str) -> None:
        with _changing(f"delete the layer {name!r}"):
            (self.path / file_name(name)).unlink(missing_ok=True)
            _sync_folder(self.path)


def _make_folder(path: Path) -> None:
    if not path.exists():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    """A name that was added or removed survives a power cut only once its folder is synced."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _starting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(one_line(f"--state-dir {path} cannot be used: {error.strerror}")) from error


@contextmanager
def _changing(action: str) -> Iterator[None]:
    """Callers get the cause without the path; the log gets both."""
    try:
        yield
    except OSError as error:
        logger.error("could not %s: %s", action, error)
        if error.errno in _NO_ROOM:
            problem = f"the disk of --state-dir is full ({error.strerror}); nothing was changed"
            raise Overloaded(f"could not {action}: {problem}") from error
        raise InternalError(f"could not {action} in --state-dir: {error.strerror}") from error
