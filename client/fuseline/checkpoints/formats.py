"""A file's reader, by its suffix."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from fuseline.checkpoints.errors import CheckpointError, reading
from fuseline.checkpoints.numpy_files import read_npy, read_npz
from fuseline.checkpoints.safetensors_files import read_safetensors
from fuseline.checkpoints.tensor import File, StoredTensor


def is_weight_file(name: str) -> bool:
    return Path(name).suffix.lower() in _READERS


def read_file(path: Path) -> list[StoredTensor]:
    if not is_weight_file(path.name):
        raise CheckpointError(path, f"is not a known kind of weight file: expected {', '.join(_READERS)}")
    with reading(path):
        refuse_impostor(path, is_text=False)
        return list(_READERS[path.suffix.lower()](File(path)))


def refuse_impostor(path: Path, *, is_text: bool) -> None:
    """What a failed download leaves under a file's name. A format's library would call it damaged."""
    with path.open("rb") as stream:
        start = stream.read(256)
    text = start.decode("utf-8-sig", errors="replace").strip()
    if not start:
        raise CheckpointError(path, "is empty")
    if text.startswith("version https://git-lfs"):
        raise CheckpointError(path, "is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if re.match(r"(?i)<(!doctype|!--|\?xml|html|head|body|error)", text):
        raise CheckpointError(path, "is a web page (HTML or XML), not the file; download it again")
    if not is_text and len(text) > 8 and "\ufffd" not in text[:-1] and "".join(text.split()).isprintable():
        raise CheckpointError(path, f"holds other text than its name says: it begins {text[:60]!r}")


def _read_torch(file: File) -> Iterator[StoredTensor]:
    try:
        from fuseline.checkpoints.torch_files import read_torch
    except ImportError as error:
        raise CheckpointError(
            file.path, "is a torch checkpoint, which needs torch: install it, or convert to safetensors"
        ) from error
    return read_torch(file)


_READERS: Mapping[str, Callable[[File], Iterator[StoredTensor]]] = {
    ".safetensors": read_safetensors,
    ".npy": read_npy,
    ".npz": read_npz,
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".bin": _read_torch,
    ".ckpt": _read_torch,
}
