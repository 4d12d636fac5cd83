import copy
import weakref

import pytest
import torch
from torch import nn

from fuseline_kernels import FusedLinear, matvec


def make_layer(device, dtype=torch.float32, **options):
    weight, shift = torch.randn(150, 150, device=device).to(dtype), torch.randn(150)
    return FusedLinear(weight, torch.randn(150), "relu(y + shift) + x", {"shift": shift}, **options)


def test_stands_in_for_a_linear_layer(device):
    linear = nn.Linear(33, 19, device=device)
    layer = FusedLinear.from_linear(linear, epilogue="relu(y) / 2")
    for shape in [(33,), (0, 33), (4, 33), (2, 3, 33), (2, 0, 33)]:
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(layer(x), linear(x).relu() / 2)
        torch.testing.assert_close(layer.product(x), x @ linear.weight.T)
    assert "epilogue='relu(y) / 2'" in repr(layer)


def test_an_embedding_is_a_layer_with_no_bias():
    table = nn.Embedding(5, 3)
    torch.testing.assert_close(FusedLinear.from_linear(table)(torch.eye(3)), table.weight.T)


def test_a_sparse_weight_is_refused_as_sparse():
    with pytest.raises(ValueError, match="is sparse"):
        FusedLinear(torch.eye(3).to_sparse())


def test_float64_one_row_and_a_scalar_bias(device):
    weight = torch.tensor([1.0, 2.0], dtype=torch.float64, device=device)
    layer = FusedLinear(weight, 0.5)
    weight.zero_()
    assert (layer.dtype, layer.out_features) == (torch.float32, 1)
    assert layer(torch.ones(2, device=device)).tolist() == [3.5]


def test_a_weight_source_is_read_in_blocks(device):
    class Ramp:
        shape, dtype, largest = (40, 2**19), torch.float16, 0

        def rows(self, start, stop):
            self.largest = max(self.largest, stop - start)
            return torch.arange(start, stop, dtype=self.dtype)[:, None].expand(-1, self.shape[1])

    source = Ramp()
    y = FusedLinear(source, device=device)(torch.ones(2**19, device=device))
    assert torch.equal(y.cpu(), torch.arange(40.0) * 2**19)
    assert source.largest < 40


@pytest.mark.parametrize("rows", [3, 300])
def test_the_output_may_overwrite_the_input(device, rows):
    layer, x = make_layer(device), torch.randn(rows, 150, device=device)
    expected = layer(x)
    assert layer(x, out=x) is x
    assert torch.equal(x, expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"weight": torch.ones(2, 2, 2)}, r"\[out, in\].*got \[2, 2, 2\]"),
        ({"weight": torch.ones(0, 2)}, r"got \[0, 2\]"),
        ({"weight": torch.ones(2, 2).int()}, "got torch.int32"),
        ({"weight": torch.tensor([[1, 2], [3, torch.nan]])}, r"finite as float32, but \[1, 1\] is nan"),
        ({"weight": torch.tensor([[1, -1e300]], dtype=torch.float64)}, r"\[0, 1\] is -inf"),
        ({"bias": torch.ones(3)}, r"bias must have shape \[2\] or be a scalar, got \[3\]"),
        ({"bias": torch.tensor([0, torch.nan])}, "bias holds NaN at index 1"),
        ({"bias": torch.tensor([torch.inf, 0])}, r"bias holds \+inf at index 0"),
        ({"vectors": {"shift": torch.ones(3)}}, "vector 'shift' must have shape"),
        ({"epilogue": "y + x"}, "needs in = out, but in is 3 and out is 2"),
        ({"precision": "low"}, "'high' or 'fast', got 'low'"),
    ],
)
def test_a_bad_layer_names_its_cause(device, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        FusedLinear(**{"weight": torch.ones(2, 3), **arguments}, device=device)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"x": torch.ones(3, 2)}, r"\[..., 3\], got \[3, 2\]"),
        ({"x": torch.ones(3).double()}, "got torch.float64"),
        ({"x": torch.ones(3, device="meta")}, "x is on meta, but the weights are on cpu"),
        ({"dtype": torch.int8}, "got torch.int8"),
        ({"out": torch.ones(3)}, r"shape \[2\], got shape \[3\]"),
        ({"out": torch.ones(4)[::2]}, "contiguous"),
        ({"out": torch.ones(2), "dtype": torch.float16}, "but out is torch.float32"),
    ],
)
def test_a_bad_call_names_its_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        FusedLinear(torch.ones(2, 3))(**{"x": torch.ones(3), **arguments})


def test_gradients_are_refused(device):
    layer, x = make_layer(device), torch.ones(150, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="inference only"):
        layer(x)
    with torch.inference_mode():
        assert not layer(x).requires_grad


def test_casts_and_autocast_leave_the_accuracy_alone(device):
    layer, x = make_layer(device), torch.randn(5, 150, device=device)
    expected, product = layer(x), matvec(x, x[0])
    with torch.autocast(device.type):
        assert torch.equal(matvec(x, x[0]), product)
        assert torch.equal(nn.Sequential(layer).half()(x), expected)


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float32, "high"), (torch.bfloat16, "high"), (torch.float32, "fast")]
)
def test_copies_and_state_dicts(device, dtype, precision):
    layer, other = (nn.Sequential(make_layer(device, dtype, precision=precision)) for _ in range(2))
    x = torch.randn(5, 150, device=device)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert list(layer.state_dict()) == ["0.weight", "0.bias", "0.vectors.shift"]
    other.load_state_dict(layer.state_dict())
    torch.testing.assert_close(other(x), layer(x))
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*0.bias.*expected shape \[150, 150\], got \[2, 2\]"):
        other.load_state_dict({"0.weight": torch.ones(2, 2)})


def test_moves_between_devices(gpu):
    layer, x = make_layer("cpu"), torch.randn(5, 150)
    expected = layer(x)
    model = nn.Sequential(layer).to(gpu)
    assert layer.device == gpu
    torch.testing.assert_close(model(x.to(gpu)).cpu(), expected, atol=3e-5, rtol=1e-5)
    torch.testing.assert_close(model.cpu()(x), expected, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("workspace_bytes", [0, 2**20])
def test_a_bound_call_reads_its_input_afresh(device, workspace_bytes):
    layer, (x, out) = make_layer(device), torch.zeros(2, 5, 150, device=device)
    launch = layer.bind(x, out, torch.empty(workspace_bytes, dtype=torch.uint8, device=device))
    x.normal_()
    launch()
    assert torch.equal(out, layer(x))


def test_a_bound_call_keeps_what_it_reads_and_writes(device):
    layer, x, out = make_layer(device), torch.randn(5, 150, device=device), torch.empty(5, 150, device=device)
    expected, held = layer(x), weakref.ref(x)
    launch = layer.bind(x, out, torch.empty(2**20, dtype=torch.uint8, device=device))
    del layer, x
    # Freed memory would be the first to be handed out again.
    _ = [torch.full((size,), torch.nan, device=device) for size in (150, 750, 2**15, 2**18) * 8]
    launch()
    assert held() is not None
    assert torch.equal(out, expected)


def test_an_input_that_would_be_copied_cannot_be_bound():
    x = torch.zeros(2, 3, 150).transpose(0, 1)
    with pytest.raises(ValueError, match="viewable as one"):
        make_layer("cpu").bind(x, torch.empty(6, 150), torch.empty(0))


def test_runs_on_the_current_stream(gpu):
    layer, x = make_layer(gpu), torch.randn(5, 150, device=gpu)
    expected, late = layer(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        assert torch.equal(layer(late.copy_(x)), expected)


@pytest.mark.parametrize("rows", [2, 300])
def test_cuda_graphs(gpu, rows):
    layer, x = make_layer(gpu), torch.zeros(rows, 150, device=gpu)
    layer.top_k(x, 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, (_, indices) = layer(x), layer.top_k(x, 3)
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))
    assert torch.equal(indices, layer.top_k(x, 3)[1])


def test_inside_a_compiled_model(device):
    layer, a = make_layer(device), torch.randn(7, 150, device=device)

    def model(x):
        y = layer(x.relu()) * 2
        return y, matvec(a, y[0])

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for rows in (3, 100, 101):
        x = torch.randn(rows, 150, device=device)
        torch.testing.assert_close(compiled(x), model(x))
    ranked = torch.compile(lambda x: layer.top_k(x.relu(), 3)[1] + 1, backend=backend)
    assert torch.equal(ranked(x), layer.top_k(x.relu(), 3)[1] + 1)
