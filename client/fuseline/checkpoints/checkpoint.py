"""A weight file or a folder of shards, as named tensors."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fuseline.checkpoints.errors import CheckpointError, reading, some, suggestion
from fuseline.checkpoints.numpy_files import read_npy, read_npz
from fuseline.checkpoints.safetensors_files import read_safetensors
from fuseline.checkpoints.tensor import File, StoredTensor

_INDEX = ".index.json"

# What a Hugging Face folder may hold, best first: it often has the same weights in several formats.
_FOLDER_PATTERNS = (
    "model.safetensors",
    f"*.safetensors{_INDEX}",
    "*.safetensors",
    f"pytorch_model.bin{_INDEX}",
    "pytorch_model.bin",
)


@dataclass(frozen=True)
class Checkpoint:
    """The tensors under `path`. Only their headers have been read."""

    path: Path
    tensors: Mapping[str, StoredTensor]

    @property
    def stem(self) -> str:
        """The name of a layer that the file itself does not name."""
        return self.path.resolve().name if self.path.is_dir() else self.path.stem

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise CheckpointError(self.path, f"has no tensor {name!r}{suggestion(name, self.tensors)}")
        return self.tensors[name]


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Open a safetensors, NumPy or torch file, a shard index, or a Hugging Face model folder."""
    path = Path(path)
    tensors: dict[str, StoredTensor] = {}
    with reading(path):
        for shard in _shards(path):
            for tensor in _read_file(shard):
                if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                    places = f"{other.file.path.name} and {shard.name}"
                    raise CheckpointError(path, f"has {tensor.name!r} twice, in {places}; name one file")
    return Checkpoint(path, tensors)


def locate(text: str, folder: Path) -> Path:
    """A path as someone typed it, relative to `folder`. Unlike `Path`'s, an unknown `~user` is no error."""
    return folder / os.path.expanduser(text)  # noqa: PTH111


def is_weight_file(name: str) -> bool:
    return Path(name).suffix.lower() in _READERS


def _shards(path: Path) -> list[Path]:
    if not path.exists():
        siblings = sorted(p.name for p in path.parent.glob("*") if p.is_dir() or is_weight_file(p.name))
        raise CheckpointError(path, f"no such file or folder{suggestion(path.name, siblings)}")
    if path.name.endswith(_INDEX):
        with reading(path):
            names = set(json.loads(path.read_bytes())["weight_map"].values())
        if missing := sorted(name for name in names if not (path.parent / name).is_file()):
            raise CheckpointError(path, f"names shards that are missing: {some(missing)}")
        return [path.parent / name for name in sorted(names)]
    if not path.is_dir():
        return [path]
    for pattern in _FOLDER_PATTERNS:
        # Hidden files are not weights: macOS leaves a "._NAME" beside each file that it copies.
        if found := sorted(p for p in path.glob(pattern) if not p.name.startswith(".")):
            return [shard for entry in found for shard in _shards(entry)]
    raise CheckpointError(path, "holds no safetensors or pytorch_model.bin; name the files in it instead")


def _read_file(path: Path) -> list[StoredTensor]:
    if not is_weight_file(path.name):
        raise CheckpointError(path, f"is not a known kind of weight file: expected {', '.join(_READERS)}")
    with reading(path):
        with path.open("rb") as stream:
            start = stream.read(64)
        if not start:
            raise CheckpointError(path, "is empty")
        if start.startswith(b"version https://git-lfs"):
            raise CheckpointError(path, "is a Git LFS pointer, not the weights; run `git lfs pull`")
        return list(_READERS[path.suffix.lower()](File(path)))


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
