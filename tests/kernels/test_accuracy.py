import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fuseline_kernels import FusedLinear, matvec
from tests.kernels.promise import CLASSES, assert_keeps_promise, poisoned, products, relative_error, seeded

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
AWKWARD = st.sampled_from(
    [1, 2, 7, 8, 9, 16, 19, 33, 63, 64, 65, 111, 127, 128, 129, 255, 256, 257, 513, 1031]
)


def check_both_classes(x, weight, bias=None):
    """The worse relative error of the two kernel classes."""
    layer = FusedLinear(weight, bias)
    results = [layer(x, out=poisoned(len(x), len(weight), device=x.device), total_rows=n) for n in CLASSES]
    return max(assert_keeps_promise(y, x, weight, bias) for y in results)


def powers_of_ten(*shape, decades, device):
    return 10 ** torch.empty(shape, device=device).uniform_(-decades, decades)


@seeded(80)
@given(AWKWARD, AWKWARD, AWKWARD, st.sampled_from(DTYPES), st.sampled_from(DTYPES))
def test_awkward_shapes_in_every_type(device, rows, columns, features, weight_type, input_type):
    if device.type == "cpu":
        columns = min(columns, 257)
    x = torch.randn(rows, columns, device=device).to(input_type)
    weight = torch.randn(features, columns, device=device).to(weight_type)
    check_both_classes(x, weight, torch.randn(features, device=device))


@pytest.mark.parametrize(
    ("rows", "columns", "features"),
    [
        (1, 1, 1),
        (3, 40, 1_000_003),
        (70, 40, 1_000_003),
        (3, 1_000_003, 40),
        (70, 1_000_003, 140),
        (1_100_003, 8, 9),
        (3, 4200, 33_000),
        (2100, 4200, 4300),
        (600, 16_400, 700),
        (4500, 16_400, 19),
    ],
)
@pytest.mark.parametrize("fill", [torch.randn, torch.rand])
def test_extreme_shapes(gpu, rows, columns, features, fill):
    assert check_both_classes(fill(rows, columns, device=gpu), fill(features, columns, device=gpu)) <= 1e-6


@pytest.mark.gpu
def test_more_than_two_to_the_31_weights_need_little_more_than_their_size():
    weight = torch.rand(2**11 + 19, 2**20 + 3, device="cuda")
    x = torch.rand(3, weight.shape[1], device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer = FusedLinear(weight)
    assert layer.resident_bytes < 1.01 * weight.nbytes
    assert torch.cuda.max_memory_allocated() - before <= layer.resident_bytes + 2**30
    for y in (layer(x), layer(x, total_rows=1000), matvec(weight, x[0])[None]):
        assert assert_keeps_promise(y, x[: len(y)], weight) <= 1e-6


def test_more_than_two_to_the_31_outputs(gpu):
    x, weight = torch.randn(2**16 + 5, 16, device=gpu), torch.randn(2**15 + 3, 16, device=gpu)
    y = FusedLinear(weight)(x, out=poisoned(len(x), len(weight), device=gpu))
    assert not y.sum().isnan()
    assert_keeps_promise(y[-300:], x[-300:], weight)


@pytest.mark.parametrize(
    ("columns", "features"),
    [*((columns, 3) for columns in (64, 1000, 4096, 8192, 100_000, 2**20)), (2**17, 2048)],
)
def test_constant_data(gpu, columns, features):
    for a, b in [(1, 1), (0.1, 0.1), (1 / 3, 0.7), (0.999, 1.001), (3.14159, -2.71828), (1e-3, 123.456)]:
        x, weight = (
            torch.full((2, columns), float(a), device=gpu),
            torch.full((features, columns), float(b), device=gpu),
        )
        assert check_both_classes(x, weight) <= 1e-6, (a, b)


def test_small_integers_are_exact(device):
    x, weight = (torch.randint(-9, 10, (n, 5000), device=device).float() for n in (70, 33))
    for total_rows in CLASSES:
        assert torch.equal(FusedLinear(weight)(x, total_rows=total_rows).double(), products(x, weight)[0])


def test_features_in_raw_units(gpu):
    weight, x = torch.tensor([[1e-9, 0], [0, 1e3]], device=gpu), torch.tensor([1e9, 1e-3], device=gpu)
    torch.testing.assert_close(FusedLinear(weight)(x), torch.ones(2, device=gpu), atol=0, rtol=1e-6)
    units = powers_of_ten(777, decades=15, device=gpu)
    x, weight = torch.randn(90, 777, device=gpu) * units, torch.randn(150, 777, device=gpu) / units
    assert check_both_classes(x, weight) <= 1e-6


@pytest.mark.parametrize(
    ("input_scale", "weight_scale"),
    [(1e25, 1e-25), (1e-25, 1e25), (1e25, 1e10), (1e-25, 1e-10), (1e-41, 1e36), (1e37, 1e-42)],
)
def test_extreme_magnitudes(gpu, input_scale, weight_scale):
    x = (torch.randn(70, 300, device=gpu).double() * input_scale).float()
    weight = (torch.randn(50, 300, device=gpu).double() * weight_scale).float()
    assert check_both_classes(x, weight) <= 1e-6


def test_rows_far_apart_in_magnitude_are_each_accurate(gpu):
    x = torch.randn(70, 300, device=gpu) * powers_of_ten(70, 1, decades=8, device=gpu)
    weight = torch.randn(50, 300, device=gpu) * powers_of_ten(50, 1, decades=25, device=gpu)
    reference, size = products(x, weight)
    for total_rows in CLASSES:
        assert ((FusedLinear(weight)(x, total_rows=total_rows) - reference).abs() <= 1e-6 * size).all()


def test_results_below_the_normal_range(gpu):
    check_both_classes(torch.randn(70, 300, device=gpu) * 1e-25, torch.randn(50, 300, device=gpu) * 1e-17)
    check_both_classes(torch.randn(70, 300, device=gpu) * 1e-35, torch.randn(50, 300, device=gpu) * 1e-35)


@seeded(40)
@given(
    AWKWARD,
    AWKWARD,
    st.sampled_from([1, 4, 15]),
    st.sampled_from([0, 0.5, 0.99]),
    st.sampled_from(DTYPES[::2]),
)
def test_every_element_at_its_own_scale(gpu, columns, features, decades, sparsity, weight_type):
    def wild(*shape):
        values = torch.randn(shape, device=gpu) * powers_of_ten(*shape, decades=decades, device=gpu)
        return values * (torch.rand(shape, device=gpu) >= sparsity)

    check_both_classes(wild(67, columns), wild(features, columns).to(weight_type))


def test_outliers(gpu):
    x, weight = torch.randn(80, 3000, device=gpu), torch.randn(200, 3000, device=gpu)
    x[:, 17] *= 1e6
    x[5, 100] = 1e12
    weight[3, 40] = -1e9
    assert check_both_classes(x, weight) <= 1e-6


def test_zero_rows_and_columns(gpu):
    x, weight = torch.randn(70, 200, device=gpu), torch.randn(50, 200, device=gpu)
    weight[7], weight[:, 9], x[3], x[:, 11] = 0, 0, 0, 0
    x[:, 9] = 3e38  # meets only zeros, so it must not set the rows' scales
    assert check_both_classes(x, weight) <= 1e-6
    y = FusedLinear(weight)(x)
    assert not y[3].any()
    assert not y[:, 7].any()
    assert not FusedLinear(torch.zeros_like(weight))(x).any()


@pytest.mark.parametrize("total_rows", CLASSES)
@pytest.mark.parametrize("precision", ["high", "fast"])
@pytest.mark.parametrize("column", [0, 9, 20_000])
def test_nan_and_inf_stay_in_their_rows(device, total_rows, precision, column):
    x, weight = torch.randn(12, 20_001, device=device), torch.randn(20, 20_001, device=device)
    weight[:, 9] = 0
    layer = FusedLinear(weight, precision=precision)
    clean = layer(x, total_rows=total_rows)
    x[1, column], x[4, column], x[10, column] = torch.nan, torch.inf, -torch.inf
    y = layer(x, total_rows=total_rows)
    others = [row for row in range(12) if row not in (1, 4, 10)]
    assert not y[[1, 4, 10]].isfinite().any()
    assert torch.equal(y[others], clean[others])
    assert (
        FusedLinear(weight, epilogue="relu(y)", precision=precision)(x, total_rows=total_rows)[1]
        .isnan()
        .all()
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("total_rows", CLASSES)
def test_unaligned_and_strided_tensors(device, dtype, total_rows):
    weight = torch.randn(264, 136, device=device).T[:, 1::2][:132]
    layer = FusedLinear(weight, epilogue="y + x")
    pool = torch.randn(300, 300, device=device).to(dtype)
    for x in (pool[:70, 1:133], pool[3:143:2, :264:2], pool.T[:70, :132], pool[0, :132].expand(70, 132)):
        out = poisoned(70 * 132 + 2, device=device, dtype=dtype)
        y = layer(x, out=out[1:-1].view(70, 132), total_rows=total_rows)
        assert torch.equal(y, layer(x.contiguous(), total_rows=total_rows))
        assert out[[0, -1]].isnan().all()
    exact = layer(x, dtype=torch.float32, total_rows=total_rows)
    assert torch.equal(y, exact.to(dtype))
    assert relative_error(exact, products(x, weight)[0] + x) <= 1e-6


@pytest.mark.parametrize(
    ("rows", "columns", "features"),
    [(5, 111, 19), (64, 5000, 300), (2100, 1000, 4300), (70, 300_000, 130), (70, 40_000, 400)],
)
@pytest.mark.parametrize("fill", [torch.randn, torch.rand])
def test_fast_precision_has_the_error_of_tf32(gpu, rows, columns, features, fill):
    units = powers_of_ten(columns, decades=9, device=gpu)
    x, weight = fill(rows, columns, device=gpu) * units, fill(features, columns, device=gpu) / units
    y = FusedLinear(weight, precision="fast")(x, out=poisoned(rows, features, device=gpu))
    assert relative_error(y, products(x, weight)[0]) <= 4e-4


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float16, "high"), (torch.bfloat16, "high"), (torch.float32, "fast")]
)
def test_two_bytes_a_weight(gpu, dtype, precision):
    weight = torch.randn(4112, 2048, device=gpu).to(dtype)
    layer = FusedLinear(weight, precision=precision)
    assert layer.resident_bytes < 2.01 * weight.numel()
    if precision == "high":
        x = torch.randn(2100, 2048, device=gpu)
        assert assert_keeps_promise(layer(x), x, weight) <= 1e-6


@pytest.mark.parametrize(
    ("rows", "size", "epilogue", "eager"),
    [
        (16384, 4096, "0.5 * y + y", lambda y: 0.5 * y + y),
        (1024, 8192, "relu(y) / 2", lambda y: y.relu() / 2),
    ],
)
def test_the_dense_workloads_are_closer_to_float64_than_eager(gpu, rows, size, epilogue, eager):
    linear = torch.nn.Linear(size, size, device=gpu).requires_grad_(False)
    x = torch.rand(rows, size, device=gpu)
    ours, theirs = FusedLinear.from_linear(linear, epilogue)(x), eager(linear(x))
    reference = eager(x.double() @ linear.weight.double().T + linear.bias)
    assert relative_error(ours, reference) < relative_error(theirs, reference)
    assert torch.allclose(ours, theirs, atol=1e-4, rtol=1e-4)
