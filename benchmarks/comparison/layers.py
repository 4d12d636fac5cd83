"""A workload's weights, inputs and float64 answers. Every process that asks gets the same weights."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.comparison.workloads import Workload

_BLOCK_ROWS = 64

EPILOGUES = {
    None: lambda y: y,
    "0.5 * y + y": lambda y: torch.add(y, y, alpha=0.5),
    "relu(y) / 2": lambda y: y.relu_().div_(2),
}


def parameters(workload: Workload, device: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weight and bias as `nn.Linear` draws them; for a plain product, `torch.rand` and no bias."""
    generator = torch.Generator(device).manual_seed(0)
    bound = workload.in_features**-0.5
    low, high = (0, 1) if workload.epilogue is None else (-bound, bound)
    weight = torch.empty(workload.out_features, workload.in_features, device=device)
    for block in weight.split(_BLOCK_ROWS):
        block.uniform_(low, high, generator=generator)
    bias = torch.empty(workload.out_features, device=device).uniform_(low, high, generator=generator)
    return weight, None if workload.epilogue is None else bias


def save_samples(workload: Workload, weight: torch.Tensor, bias: torch.Tensor | None, folder: Path) -> None:
    """Write an input for each caller, and the exact answer to its checked rows."""
    shape = (workload.most_callers, workload.rows, workload.in_features)
    inputs = np.random.default_rng(0).random(shape, np.float32)
    x = torch.from_numpy(inputs[:, workload.checked_rows]).to(weight.device, torch.float64)
    y = torch.cat([x @ block.double().T for block in weight.split(_BLOCK_ROWS)], dim=-1)
    answers = EPILOGUES[workload.epilogue](y if bias is None else y + bias.double())
    np.save(folder / "inputs.npy", inputs)
    np.save(folder / "answers.npy", answers.cpu().numpy())
