"""A workload's weights, inputs and float64 answers, in files that every process maps."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.comparison.workloads import RELU_DIV, RESIDUAL, Workload

Array = NDArray[np.float32]

_MOST_DRAWN_WEIGHTS = 1 << 26
# A prime, so that the sample falls on every position of a tile, and in every chunk of a call.
_CHECK_EVERY = 17
_BLOCK_ELEMENTS = 1 << 23
_WRONG = 1e-4

_EPILOGUES = {None: lambda y: y, RESIDUAL: lambda y: 0.5 * y + y, RELU_DIV: lambda y: np.maximum(y, 0) / 2}


@dataclass(frozen=True)
class Layer:
    workload: Workload
    folder: Path

    def write(self) -> None:
        """Draws parameters as `nn.Linear` does, or from [0, 1) for a plain product, and an input a caller."""
        workload, generator = self.workload, np.random.default_rng(0)
        count = (workload.out_features - 1) * self._row_step + workload.in_features
        self.folder.mkdir(parents=True)
        for name, size in (("weights", count), ("bias", workload.out_features)):
            values = generator.random(size, np.float32)
            if workload.epilogue is not None:
                values -= 0.5
                values *= 2 * workload.in_features**-0.5
            np.save(self.folder / name, values)
        shape = (workload.most_callers, workload.rows, workload.in_features)
        np.save(self.folder / "inputs", generator.random(shape, np.float32))
        np.save(self.folder / "answers", self._exact_answers())

    @property
    def weight(self) -> Array:
        """The rows of a huge matrix are overlapping windows, so that no host has to draw or hold 8 GiB."""
        windows = np.lib.stride_tricks.sliding_window_view(self._load("weights"), self.workload.in_features)
        return windows[:: self._row_step]

    @property
    def bias(self) -> Array | None:
        return None if self.workload.epilogue is None else self._load("bias")

    def input(self, caller: int) -> Array:
        """Each caller has its own, so that a mixed-up batch shows."""
        return np.array(self._load("inputs")[caller])

    def error(self, caller: int, y: Array) -> float:
        """The relative norm of the difference from float64. Raises if it is too large to be rounding."""
        exact = self._load("answers")[caller]
        sample = y.reshape(self.workload.rows, self.workload.out_features)[::_CHECK_EVERY, self._columns]
        error = float(np.sqrt(np.square(sample - exact).sum() / np.square(exact).sum()))
        if not error < _WRONG:
            raise ValueError(f"a wrong answer: its relative error is {error:.1e}")
        return error

    @property
    def _row_step(self) -> int:
        return min(self.workload.in_features, _MOST_DRAWN_WEIGHTS // self.workload.out_features)

    @property
    def _columns(self) -> slice:
        """The outputs that are checked: all of them, unless the matrix is huge."""
        return slice(None, None, 1 if self._row_step == self.workload.in_features else _CHECK_EVERY)

    def _exact_answers(self) -> NDArray[np.float64]:
        inputs, weight = self._load("inputs")[:, ::_CHECK_EVERY], self.weight[self._columns]
        x = inputs.astype(np.float64).reshape(-1, self.workload.in_features)
        blocks = np.array_split(weight, max(weight.size // _BLOCK_ELEMENTS, 1))
        y = np.concatenate([x @ block.astype(np.float64).T for block in blocks], axis=1)
        if self.bias is not None:
            y += self.bias[self._columns]
        return _EPILOGUES[self.workload.epilogue](y).reshape(*inputs.shape[:2], -1)

    def _load(self, name: str) -> NDArray[np.floating]:
        return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r"))
