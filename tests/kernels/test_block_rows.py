"""The row functions, alone and fused into a product, against float64."""

import pytest
import torch

from fuseline_kernels import MAX_TOP_K, FusedBlock, FusedLinear
from fuseline_kernels.steps import SEGMENT_COLUMNS
from tests.kernels.blocks import assert_near, assert_same_bits, interpret, keep_top_k
from tests.kernels.promise import CLASSES, assert_keeps_promise

NORMS = [
    "rms_norm(x)",
    "rms_norm(x, gain, eps=0.25)",
    "layer_norm(x)",
    "layer_norm(x, gain)",
    "layer_norm(x, bias=shift)",
    "layer_norm(x, gain, shift, 0.25)",
    "normalize(x)",
]
SMOOTH = [*NORMS, "softmax(x)", "log_softmax(x)"]
WIDTHS = [1, 2, 33, 1001, 4096, SEGMENT_COLUMNS, SEGMENT_COLUMNS + 1, 131075]


def make(text, width, device, layers=None):
    vectors = {"gain": torch.randn(width), "shift": torch.randn(width)}
    return FusedBlock(text, layers, vectors, in_features=width, device=device), vectors


def batches(width, device):
    """The CPU has one way for any number of rows, and would take long over many."""
    return (3,) if device.type == "cpu" and width > 33 else (1, 9, 33, 64, 65, 300)


def random_rows(rows, width, device):
    """The ramp keeps a narrow row's values apart: their variance would cancel."""
    return torch.rand(rows, width, device=device) * 2 + torch.linspace(-3, 4, width, device=device)


@pytest.mark.parametrize("text", SMOOTH)
@pytest.mark.parametrize("width", WIDTHS)
def test_a_row_function_agrees_with_float64(device, text, width):
    block, vectors = make(text, width, device)
    for rows in batches(width, device):
        x = random_rows(rows, width, device)
        result, reference = block(x), interpret(text, x, vectors=vectors)
        assert_near(result, reference, 2e-6)
        if text == "softmax(x)":
            torch.testing.assert_close(result.double(), reference, rtol=4e-6, atol=0)


@pytest.mark.parametrize("text", NORMS)
@pytest.mark.parametrize("width", WIDTHS)
def test_a_norm_before_a_layer_keeps_the_layers_promise(device, text, width):
    weight = torch.randn(19, width, device=device)
    block, vectors = make(f"layer({text})", width, device, {"layer": FusedLinear(weight)})
    assert len(block.steps) == 1 + (width > SEGMENT_COLUMNS)
    for rows in batches(width, device):
        x = random_rows(rows, width, device)
        assert_keeps_promise(block(x), interpret(text, x, vectors=vectors), weight)


@pytest.mark.parametrize("text", SMOOTH)
@pytest.mark.parametrize("width", [33, 4096, 40001])
def test_special_rows_are_torchs_and_touch_no_other(device, text, width):
    block, vectors = make(text, width, device)
    x = torch.randn(11, width, device=device)
    x[0], x[1], x[2, -1], x[3, 5], x[4, ::2] = 0, -torch.inf, torch.nan, torch.inf, -torch.inf
    x[5, :-1] = -torch.inf
    x[6] *= 1e15
    x[7] *= 1e-15
    x[8, width // 2] = 1e4
    x[9] = 2
    # torch's devices disagree on rms_norm with an infinity. The CPU follows the formula.
    expected = interpret(text, x.cpu(), vectors={name: vector.cpu() for name, vector in vectors.items()})
    assert_near(block(x).cpu(), expected, 2e-6)


@pytest.mark.parametrize("text", NORMS)
@pytest.mark.parametrize("total_rows", CLASSES)
def test_special_rows_in_a_fused_norm(device, text, total_rows):
    weight, x = torch.randn(19, 1001, device=device), torch.randn(8, 1001, device=device)
    block, vectors = make(f"layer({text})", 1001, device, {"layer": FusedLinear(weight)})
    x[0, 3], x[1, -1], x[2], x[3, 500] = torch.nan, -torch.inf, 0, 1e4
    x[4] *= 1e15
    x[5] *= 1e-15
    result = block(x, total_rows=total_rows)
    assert not result[:2].isfinite().any()
    assert_keeps_promise(result[2:], interpret(text, x[2:], vectors=vectors), weight)


@pytest.mark.parametrize("text", ["layer_norm(x)", "eye(layer_norm(x))"])
def test_layer_norm_does_not_cancel_squares_under_a_large_mean(device, text):
    block, _ = make(text, 512, device, {"eye": FusedLinear(torch.eye(512, device=device))})
    x = torch.randn(5, 512, device=device) + 1000
    # A float32 mean may be off by 1e-4 here. The mean of squares would be off by a tenth.
    assert_near(block(x), interpret("layer_norm(x)", x), 1e-4)


@pytest.mark.parametrize("width", WIDTHS)
def test_keep_top_k_is_exact(device, width):
    for rows in batches(width, device):
        x = torch.randn(rows, width, device=device)
        x[1::2] = x[1::2].round()
        for k in {1, min(width, 32), min(width, MAX_TOP_K)}:
            assert_same_bits(make(f"keep_top_k(x, {k})", width, device)[0](x), keep_top_k(x, k))


def test_keep_top_k_on_ties_infinities_and_nan(device):
    nan, inf = torch.nan, torch.inf
    rows, expected = zip(
        ([1, 2, 2, 2], [0, 2, 2, 0]),
        ([-1, -3, -2, -4], [-1, 0, -2, 0]),
        ([nan, 1, 3, 2], [nan, 0, 3, 2]),
        ([nan, -inf, nan, nan], [nan, -inf, nan, nan]),
        ([-inf, -inf, inf, -inf], [-inf, 0, inf, 0]),
        strict=True,
    )
    result = make("keep_top_k(x, 2)", 4, device)[0](torch.tensor(rows, device=device))
    assert_same_bits(result.cpu(), torch.tensor(expected))


@pytest.mark.parametrize("text", [*SMOOTH[1::2], "normalize(x)", "log_softmax(x)", "keep_top_k(x, 7)"])
@pytest.mark.parametrize("width", [1001, 40001])
def test_the_same_bits_from_any_batch_type_and_alignment(device, text, width):
    block, _ = make(text, width, device)
    rows = batches(width, device)[-1]
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        x = torch.randn(rows, width + 3, device=device).to(dtype)[:, 1:-2]
        expected = block(x.float().contiguous(), total_rows=rows)
        assert_same_bits(block(x), expected.to(dtype))
        for part in (slice(1), slice(1, 3), slice(-1, None)):
            assert_same_bits(block(x[part], dtype=torch.float32, total_rows=rows), expected[part])
