"""`FILE`, `--only` and `--config`, as layers to serve."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch

from fuseline.checkpoints import (
    Matrix,
    StoredLayer,
    TableLayout,
    discover_layers,
    open_checkpoint,
    pick_layer,
)
from fuseline_kernels.weights import bias_vector, feature_vector
from fuseline_server.catalog.config import read_config
from fuseline_server.catalog.spec import LayerSpec, Origin, refusing
from fuseline_server.errors import StartupError
from fuseline_server.names import check_name


def discover(
    files: Sequence[Path],
    only: Sequence[str],
    config: Path | None,
    header_rows: int | None = None,
    index_columns: int | None = None,
) -> list[LayerSpec]:
    """Read headers, biases and vectors; the weights stay on disk. Raises `StartupError`."""
    if only and not files:
        raise StartupError("--only picks among the layers of a FILE, and no FILE was given")
    layers: dict[str, LayerSpec] = {}
    layout = TableLayout(header_rows, index_columns)
    for layer in (*_from_files(files, only, layout), *(_from_config(config) if config else ())):
        if (other := layers.setdefault(layer.name, layer)) is not layer:
            second = config if layer.origin is Origin.CONFIG else layer.path
            raise StartupError(
                f"the layer {layer.name!r} comes from both {other.path} and {second}; "
                "leave one out with --only, or give them names in a config"
            )
    return list(layers.values())


def _from_files(files: Sequence[Path], only: Sequence[str], layout: TableLayout) -> Iterator[LayerSpec]:
    with refusing():
        found = discover_layers([open_checkpoint(path, layout) for path in dict.fromkeys(files)], only)
    for layer in found:
        with refusing(f"{layer.path}: rename this layer, or name it in a config"):
            check_name(layer.name)
        with refusing(f"{layer.path}: {layer.name}"):
            yield _spec(layer, Origin.FILE)


def _from_config(config: Path) -> Iterator[LayerSpec]:
    opened = cache(open_checkpoint)
    for entry in read_config(config):
        with refusing(entry.where):
            layer = pick_layer(
                opened(entry.file, entry.layout),
                entry.name,
                weight=entry.weight,
                bias=entry.bias,
                vectors=entry.vectors,
                transpose=entry.transpose,
                folder=config.parent,
            )
            yield _spec(layer, Origin.CONFIG, entry.epilogue, entry.precision)


def _spec(layer: StoredLayer, origin: Origin, epilogue: str = "y", precision: str = "high") -> LayerSpec:
    """Refuse here whatever needs no device to see, so that `--check` sees it too."""
    check_name(layer.name)
    outputs = layer.weight.shape[0]
    spec = LayerSpec(
        name=layer.name,
        weight=_FileWeight(layer.weight),
        bias=None if layer.bias is None else bias_vector(torch.from_numpy(layer.bias), outputs),
        vectors={
            name: feature_vector(f"the vector {name!r}", torch.from_numpy(vector), outputs)
            for name, vector in layer.vectors.items()
        },
        epilogue=epilogue,
        precision=precision,
        origin=origin,
        path=layer.path,
        notes=layer.notes,
    )
    spec.check_epilogue()
    return spec


class _FileWeight:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self.shape = matrix.shape
        self.dtype: torch.dtype = getattr(torch, matrix.dtype.name)

    def rows(self, start: int, stop: int) -> torch.Tensor:
        # torch does not know NumPy's bfloat16, so every dtype crosses as bytes.
        return torch.from_numpy(self._matrix[start:stop].view(np.uint8)).view(self.dtype)
