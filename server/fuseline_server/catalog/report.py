"""What the log and `--check` say about layers."""

from collections.abc import Sequence
from itertools import groupby

import torch

from fuseline._tables import byte_size, table
from fuseline.checkpoints.errors import one_line
from fuseline_kernels.weights import Weights
from fuseline_server.catalog.spec import LayerSpec, Origin, refusing

_NO_ACTIVATION = "taken straight from a checkpoint has no activation"


def describe(spec: LayerSpec) -> str:
    """One line for the log."""
    facts = _facts(spec)
    line = (
        f"{spec.name}: {facts['out']} out x {facts['in']} in, {facts['dtype']}, bias {facts['bias']}, "
        f"epilogue {facts['epilogue']}, precision {facts['precision']}, "
        f"{facts['bytes']} bytes, from {_source(spec)}"
    )
    notes = [f"a layer {_NO_ACTIVATION}"] if spec.origin is Origin.FILE else []
    return "; ".join([line, *notes, *map(one_line, spec.notes)])


def report(specs: Sequence[LayerSpec]) -> str:
    """The text of `--check`. It reads every weight, so that what passes here also loads."""
    if not specs:
        return "No layers would be served until one is uploaded."
    for spec in specs:
        if spec.origin is not Origin.UPLOAD:  # `StateFolder.check` has read those
            _check_finite(spec)
    count = f"{len(specs)} layer{'s' if len(specs) > 1 else ''}"
    lines = [
        *(f"From {source}:\n{_table(list(group))}\n" for source, group in groupby(specs, _source)),
        f"{count}, {byte_size(sum(map(_weight_bytes, specs)))} of weights.",
        *(f"{spec.name}: {one_line(note)}." for spec in specs for note in spec.notes),
    ]
    if any(spec.origin is Origin.FILE for spec in specs):
        lines.append(f"A layer {_NO_ACTIVATION}; give it an epilogue in a config to add one.")
    return "\n".join(lines)


def _facts(spec: LayerSpec) -> dict[str, str]:
    outputs, inputs = spec.weight.shape
    return {
        "name": spec.name,
        "out": str(outputs),
        "in": str(inputs),
        "dtype": str(spec.weight.dtype).removeprefix("torch."),
        "bias": "no" if spec.bias is None else "yes",
        "epilogue": one_line(spec.epilogue),
        "precision": spec.precision,
        "bytes": str(_weight_bytes(spec)),
    }


def _table(specs: Sequence[LayerSpec]) -> str:
    facts = [_facts(spec) for spec in specs]
    return table(list(facts[0]), [list(row.values()) for row in facts], numbers=("out", "in", "bytes"))


def _source(spec: LayerSpec) -> str:
    return one_line(str(spec.path.parent if spec.path and spec.origin is Origin.UPLOAD else spec.path))


def _weight_bytes(spec: LayerSpec) -> int:
    outputs, inputs = spec.weight.shape
    return outputs * inputs * (2 if spec.precision == "fast" else min(spec.weight.dtype.itemsize, 4))


def _check_finite(spec: LayerSpec) -> None:
    with refusing(f"the layer {spec.name!r}"):
        for _ in Weights(spec.weight).finite_blocks(torch.device("cpu")):
            pass
