"""Checkpoints written by `torch.save`. Importing this module imports torch."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fuseline._codec import BFLOAT16, Array
from fuseline.checkpoints.errors import CheckpointError
from fuseline.checkpoints.tensor import WINDOW_BYTES, File, Region, StoredTensor

# Where training scripts put the weights, beside the optimiser's state and the epoch.
_WRAPPERS = ("state_dict", "model_state_dict", "model")

# Unpickling is too slow to repeat for every window, so one mapping serves this many bytes.
_BYTES_PER_MAPPING = 2 * WINDOW_BYTES


def read_torch(file: File) -> Iterator[StoredTensor]:
    archive = _Archive(file.path)
    for name, tensor in archive.tensors().items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        if tensor.layout != torch.strided:
            dtype = f"sparse {dtype}"
        column_major = (
            tensor.layout == torch.strided and tensor.ndim == 2 and tensor.stride(1) > tensor.stride(0)
        )
        yield StoredTensor(file, name, tuple(tensor.shape), dtype, partial(archive.fetch, name), column_major)


class _Archive:
    def __init__(self, path: Path) -> None:
        self._path = path
        # Files from before torch 1.6 are no archives, and torch can only load those whole.
        self._mappable = zipfile.is_zipfile(path)
        self._tensors: dict[str, torch.Tensor] | None = None
        self._touched = 0

    def tensors(self) -> dict[str, torch.Tensor]:
        if self._tensors is None:
            self._tensors = dict(_flatten(self._load(), "", self._path.stem))
        return self._tensors

    def fetch(self, name: str, region: Region) -> Array:
        part = self.tensors()[name].detach()[region]
        span = sum((length - 1) * stride for length, stride in zip(part.shape, part.stride(), strict=True))
        self._touched += span * part.element_size()
        if self._mappable and self._touched > _BYTES_PER_MAPPING:
            self._tensors, self._touched = None, 0
        if part.dtype == torch.bfloat16:
            return np.asarray(part.view(torch.int16).numpy().view(BFLOAT16))
        return part.numpy()

    def _load(self) -> object:
        try:
            with warnings.catch_warnings(action="ignore"):
                loaded = torch.load(self._path, map_location="cpu", weights_only=True, mmap=self._mappable)
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL ([\w.]+)", str(error))
            problem = f"holds a pickled {found[1]}" if found else "is damaged, or holds more than tensors"
            raise CheckpointError(
                self._path,
                f"{problem}, and only tensors are ever unpickled; "
                "save the model's state_dict() alone, or convert it to safetensors",
            ) from error
        if isinstance(loaded, Mapping):
            return next((loaded[key] for key in _WRAPPERS if isinstance(loaded.get(key), Mapping)), loaded)
        return loaded


def _flatten(value: object, name: str, stem: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name or stem, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(item, f"{name}.{key}" if name else str(key), stem)
