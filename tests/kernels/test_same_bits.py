import pytest
import torch

from fuseline_kernels import FEW_ROWS, FusedLinear

EPILOGUE = "mish(y) + gelu(y / 3) * sigmoid(y)"


@pytest.mark.parametrize(("columns", "features"), [(61, 19), (333, 5), (777, 333), (4500, 130), (17_000, 19)])
@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float32, "high"), (torch.bfloat16, "high"), (torch.float32, "fast")]
)
@pytest.mark.parametrize("total_rows", [1, FEW_ROWS + 1])
def test_a_row_has_the_same_bits_in_any_batch(device, columns, features, dtype, precision, total_rows):
    weight = (torch.randn(features, columns, device=device) / columns**0.5).to(dtype)
    layer = FusedLinear(weight, torch.randn(features), EPILOGUE, precision=precision)
    x = torch.randn(300, columns, device=device)
    whole = layer(x, total_rows=total_rows)
    for start, rows in [(0, 1), (299, 1), (5, 7), (11, 9), (3, 20), (100, 33), (31, 64), (7, 131)]:
        part = slice(start, start + rows)
        assert torch.equal(layer(x[part], total_rows=total_rows), whole[part]), part


@pytest.mark.parametrize("precision", ["high", "fast"])
def test_chunks_of_a_large_call_take_other_tiles_and_give_the_same_bits(gpu, precision):
    layer = FusedLinear(torch.randn(4096, 4200, device=gpu) / 64, epilogue=EPILOGUE, precision=precision)
    x = torch.randn(4096, 4200, device=gpu)
    whole = layer(x)
    for rows in (50, 512, 700, 1000, 4096):
        assert torch.equal(torch.cat([layer(chunk, total_rows=len(x)) for chunk in x.split(rows)]), whole)


def test_repeated_calls_on_competing_streams_agree(gpu):
    layer = FusedLinear(torch.randn(3000, 3000, device=gpu))
    inputs = [torch.randn(rows, 3000, device=gpu) for rows in (1, 40, 200, 3000)]
    expected = [layer(x) for x in inputs]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = []
    for _ in range(30):
        for stream, x in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                results.append(layer(x))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected[i % len(inputs)]) for i, y in enumerate(results))
