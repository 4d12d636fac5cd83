"""The accuracy promise of docs/accuracy.md, checked element by element against float64."""

import torch
from hypothesis import HealthCheck, settings

# Requests of each kernel class: few rows, and many.
CLASSES = (1, 1000)


def seeded(examples):
    return settings(
        max_examples=examples, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )


def products(x, weight):
    """x·Wᵀ and |x|·|W|ᵀ in float64."""
    x, blocks = x.double(), weight.split(max(1, 2**26 // weight.shape[1]))
    return (
        torch.cat([x @ block.double().T for block in blocks], 1),
        torch.cat([x.abs() @ block.double().abs().T for block in blocks], 1),
    )


def relative_error(result, reference):
    return ((result.double() - reference).norm() / reference.norm()).item()


def assert_keeps_promise(y, x, weight, bias=None):
    """Returns the relative error, for the cases that also promise 1e-6."""
    reference, size = products(x, weight)
    bound = 4e-6 * size + 1e-11 * weight.shape[1] * size.amax(1, keepdim=True) + 2.0**-126
    if bias is not None:
        reference, bound = reference + bias.double(), bound + 4e-6 * bias.double().abs()
    share = (y.double() - reference).abs() / bound
    assert y.shape == reference.shape
    assert share.max() <= 1, f"the error is {share.max():.3g} times the bound at flat index {share.argmax()}"
    return relative_error(y, reference)


def poisoned(*shape, device, dtype=torch.float32):
    return torch.full(shape, torch.nan, device=device, dtype=dtype)
