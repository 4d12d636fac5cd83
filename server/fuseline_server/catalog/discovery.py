"""`FILE`, `--only` and `--config`, as layers to serve."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fuseline.checkpoints import TableLayout, discover_layers, open_checkpoint
from fuseline_server.catalog.config import read_config
from fuseline_server.catalog.spec import LayerSpec, Origin, from_checkpoint, refusing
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
    for layer in (*_from_files(files, only, layout), *(read_config(config) if config else ())):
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
            yield from_checkpoint(layer, Origin.FILE)
