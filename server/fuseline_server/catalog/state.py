"""`--state-dir`: uploaded layers that outlive the process.

Each layer is one file, and each change is one rename. So there is no index to keep in step, and
a crash at any moment leaves either the old layer or the new one.
"""

import errno
import fcntl
import logging
import os
import secrets
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from fuseline_kernels.weights import Weights
from fuseline_server.catalog.spec import LayerSpec
from fuseline_server.catalog.state_format import SUFFIX, damaged, file_name, read_layer, write_layer
from fuseline_server.errors import InternalError, Overloaded, StartupError

logger = logging.getLogger(__name__)

_LOCK = ".lock"
_PARTIAL = ".fuseline-partial"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StateFolder:
    """A folder that this process alone may change, until `close` or its death.

    Its methods block. Changes are made one at a time, each followed by `sweep`. One that returns is durable,
    and one that raises has changed nothing.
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
                raise StartupError(f"--state-dir {path} {problem}") from None
            # Held, so that a change needs no descriptor once it has begun.
            self._folder = stack.enter_context(_opened(path))
            self.sweep()
            self._held = stack.pop_all()

    def close(self) -> None:
        self._held.close()

    def load(self, reserved: Collection[str] = ()) -> list[LayerSpec]:
        """The stored layers, none of which may have a `reserved` name."""
        return [_unreserved(read_layer(file, file), reserved) for file in _layer_files(self.path)]

    @staticmethod
    def check(path: Path, reserved: Collection[str] = ()) -> list[LayerSpec]:
        """Read all that `load` would, beside a live server. The weights cannot be read again afterwards."""
        layers = []
        for file in _layer_files(path):
            # Through its descriptor, the file stays the same whatever a server does to its name.
            with _starting(path), suppress(FileNotFoundError), _opened(file) as descriptor:
                layer = read_layer(file, Path(f"/proc/self/fd/{descriptor}"))
                try:
                    for _ in Weights(layer.weight).finite_blocks(torch.device("cpu")):
                        pass
                except ValueError as error:
                    raise damaged(file, error) from None
                layers.append(_unreserved(layer, reserved))
        return layers

    def stage(self, spec: LayerSpec) -> Path:
        """Do the slow part of storing a layer, which changes nothing until its `commit`."""
        with _changing(f"store the layer {spec.name!r}"):
            descriptor, staged = tempfile.mkstemp(suffix=_PARTIAL, dir=self.path)
            with os.fdopen(descriptor, "wb") as stream:
                write_layer(spec, stream)
                stream.flush()
                os.fsync(descriptor)
        return Path(staged)

    def commit(self, name: str, staged: Path | None) -> None:
        """Make a staged file the layer's, or with None delete the layer."""
        target, old = self.path / file_name(name), self.path / f"{secrets.token_hex(8)}{_PARTIAL}"
        with _changing(f"{'store' if staged else 'delete'} the layer {name!r}"):
            existed = target.exists()
            if staged is not None:
                with suppress(OSError):  # no layer of that name yet, or a file system without hard links
                    old.hardlink_to(target)
                staged.replace(target)
            elif existed:
                target.replace(old)
            try:
                # A name that was added or removed survives a power cut only once its folder is synced.
                os.fsync(self._folder)
            except OSError:
                old.replace(target) if existed else target.unlink(missing_ok=True)
                raise

    def sweep(self) -> None:
        """Remove what changes have left behind. Whatever cannot be removed now waits for the next time."""
        with suppress(OSError):
            for leftover in self.path.glob(f"*{_PARTIAL}"):
                leftover.unlink()


def _layer_files(folder: Path) -> list[Path]:
    with _starting(folder):
        files = sorted(folder.iterdir()) if folder.exists() else []
    return [file for file in files if file.suffix == SUFFIX and not file.name.startswith(".")]


def _unreserved(layer: LayerSpec, reserved: Collection[str]) -> LayerSpec:
    if layer.name in reserved:
        raise StartupError(
            f"the layer {layer.name!r} comes from a file or the config, and was also uploaded; "
            f"rename the former, or remove the upload, {layer.path}"
        )
    return layer


def _make_folder(path: Path) -> None:
    if not path.exists():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        with _opened(path.parent) as parent:
            os.fsync(parent)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _starting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"--state-dir {path} cannot be used: {error.strerror}") from error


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
