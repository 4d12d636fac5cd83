"""Which files of a model's folder, or of its shard index, hold the model."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fuseline.checkpoints.errors import CheckpointError, reading, some
from fuseline.checkpoints.formats import is_weight_file, refuse_impostor

_INDEX = ".index.json"
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\..*)")

# What a Hugging Face folder may hold, best first: it often has the same weights several times.
_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        r"model\.safetensors",
        r"model\.safetensors\.index\.json",
        r"(?!adapter).*\.safetensors\.index\.json",
        r"(?!adapter).*-\d+-of-\d+\.safetensors",
        r"(?!adapter).*\.safetensors",
        r"pytorch_model\.bin\.index\.json",
        r"pytorch_model\.bin",
        r"pytorch_model-\d+-of-\d+\.bin",
        r"adapter.*\.safetensors",
    )
)


def model_files(path: Path) -> list[Path]:
    if path.name.endswith(_INDEX):
        return _indexed(path)
    if not path.is_dir():
        return [path]
    entries = _entries(path)
    for pattern in _PATTERNS:
        if found := [entry for entry in entries if pattern.fullmatch(entry.name)]:
            _refuse_missing_shards(path, found)
            return [file for entry in found for file in model_files(entry)]
    raise CheckpointError(path, "holds no safetensors or pytorch_model.bin; name the files in it instead")


def folder_notes(folder: Path, files: Sequence[Path]) -> list[str]:
    """What someone who names a folder may take to be served, and is not."""
    notes = []
    read = {file.name for file in files}
    if others := [p.name for p in _entries(folder) if is_weight_file(p.name) and p.name not in read]:
        notes.append(f"{folder} is read from {some(sorted(read), 2)}, and not from {some(others)}")
    if any(name.startswith("adapter") for name in (*read, *others)):
        notes.append(f"the adapter in {folder} is applied to no layer; merge it into its model to serve that")
    return notes


def _entries(folder: Path) -> list[Path]:
    # Hidden files are not weights: macOS leaves a "._NAME" beside each file that it copies.
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))


def _indexed(index: Path) -> list[Path]:
    with reading(index):
        content = index.read_bytes()
        refuse_impostor(index, is_text=b'"weight_map"' in content)
        names = set(json.loads(content)["weight_map"].values())
    if missing := sorted(name for name in names if not (index.parent / name).is_file()):
        raise CheckpointError(index, f"names shards that are missing: {some(missing)}")
    return [index.parent / name for name in sorted(names)]


def _refuse_missing_shards(folder: Path, files: Sequence[Path]) -> None:
    counts = Counter(match.groups() for file in files if (match := _SHARD.fullmatch(file.name)))
    for (stem, total, suffix), count in counts.items():
        if count < int(total):
            problem = f"has {count} of the shards {stem}-*-of-{total}{suffix}, and the rest are missing"
            raise CheckpointError(folder, problem)
