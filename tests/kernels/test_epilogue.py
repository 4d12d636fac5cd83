import contextlib
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import fuseline_kernels
from fuseline_kernels import Epilogue, EpilogueError, FusedLinear
from fuseline_kernels.program import SLOTS, Op, Source
from tests.kernels.promise import CLASSES, seeded

UNARY = [
    "relu",
    "leaky_relu",
    "gelu",
    "gelu_tanh",
    "silu",
    "mish",
    "sigmoid",
    "tanh",
    "softplus",
    "exp",
    "abs",
]
TORCH = {
    **{
        name: getattr(functional, name) for name in ("relu", "leaky_relu", "gelu", "silu", "mish", "softplus")
    },
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "exp", "abs", "clamp")},
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "minimum": lambda a, b: torch.minimum(a, torch.as_tensor(b).to(a)),
    "maximum": lambda a, b: torch.maximum(a, torch.as_tensor(b).to(a)),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}
EXPRESSIONS = [
    "y",
    "0.5 * y + y",
    "0.5 * y + x",
    "relu(y) / 2",
    "where(y > shift, y, 0)",
    "relu((y - 2) * 1.5)",
    "leaky_relu(2 * y, 0.1)",
    "mish(mish(y))",
    "gelu(clamp(0.5 * y, -2, 2))",
    "2 * silu(y)",
    "minimum(y, 2) - 2",
    "2 * sigmoid(y) + y",
    "relu(y + shift)",
    "clamp(tanh(clamp(silu(y) / 2, -1, 1)), -1, 1)",
    "gelu(y / 10)",
    "clamp(gelu(tanh(silu(y + shift))), -1, 1)",
    "clamp(y, max=gain) + clamp(x, None, 0) - clamp(-y, min=shift)",
    "leaky_relu(y, negative_slope=-1e-1) * gain - shift",
    "where(x, 1 - y, 2 / (1 + abs(y))) * (tanh(y) - sigmoid(x))",
]


def in_torch(text, **names):
    return eval(text, TORCH, {name: value.double() for name, value in names.items()})


def on_values(text, values, total_rows, **vectors):
    """The epilogue with `v` holding exactly `values`, NaN and Inf included."""
    layer = FusedLinear(
        torch.zeros(1, 1, device=values.device), epilogue=re.sub(r"\bv\b", "x", text), vectors=vectors
    )
    return layer(values[:, None], total_rows=total_rows)[:, 0]


@pytest.mark.parametrize("text", EXPRESSIONS)
@pytest.mark.parametrize(("rows", "size"), [(1, 19), (13, 50), (37, 333), (301, 333)])
def test_expressions_match_torch(device, text, rows, size):
    x = torch.randn(rows, size, device=device)
    weight, bias = 3 * torch.randn(size, size, device=device) / size**0.5, torch.randn(size, device=device)
    vectors = {"gain": torch.randn(size, device=device), "shift": torch.randn(size, device=device)}
    expected = in_torch(text, y=FusedLinear(weight, bias)(x), x=x, **vectors)
    torch.testing.assert_close(
        FusedLinear(weight, bias, text, vectors)(x).double(), expected, atol=1e-6, rtol=2e-6
    )


@pytest.mark.parametrize("total_rows", CLASSES)
@pytest.mark.parametrize(
    "text",
    [
        *(f"{name}(v)" for name in UNARY),
        *("clamp(v, -1, 1)", "clamp(v, 2, 1)", "minimum(v, 2)", "maximum(v, 2)", "where(v, v, 3)", "-v"),
        *("v / 3", "3 / v", "v / v", "v / 0", "v / 3e38", "1e-30 / v", "v < 1", "v <= 1", "1 < v", "1 <= v"),
    ],
)
def test_functions_match_torch_over_the_whole_range(device, text, total_rows):
    edges = torch.tensor([0, 1e-30, 1e-6, 1, 20, 20.5, 44.5, 87, 89, 104, 1e4, 1e30, torch.inf, torch.nan])
    values = torch.cat([edges, -edges, torch.linspace(-30, 30, 2001)]).to(device)
    expected = in_torch(text, v=values).float()
    # gelu's 1 + erf cancels for negative inputs, in torch's float32 too.
    atol = 3e-7 if "gelu" in text else 1e-36
    torch.testing.assert_close(
        on_values(text, values, total_rows), expected, atol=atol, rtol=1e-6, equal_nan=True
    )


def test_exact_quotients_are_exact(device):
    whole = torch.arange(-3000.0, 3000, device=device)
    assert torch.equal(on_values("v / 7", whole * 7, 1), whole)


def test_a_bias_of_minus_infinity_masks_an_output(device):
    layer = FusedLinear(torch.ones(2, 3, device=device), torch.tensor([-torch.inf, 1]))
    assert layer(torch.ones(3, device=device)).tolist() == [-torch.inf, 4]


def combine(children):
    return st.one_of(
        st.builds("({} {} {})".format, children, st.sampled_from("+-*"), children),
        st.builds("(({} {} {}) * 1.0)".format, children, st.sampled_from(["<", "<=", ">", ">="]), children),
        st.builds("{}({}, {})".format, st.sampled_from(["minimum", "maximum"]), children, children),
        st.builds("{}({})".format, st.sampled_from(["relu", "abs", "-"]), children),
        st.builds("{}({}, {}, {})".format, st.sampled_from(["where", "clamp"]), children, children, children),
    )


@seeded(150)
@given(st.recursive(st.sampled_from(["y", "x", "a", "b", "(y / 4)", "(2 - x)"]), combine, max_leaves=10))
def test_random_expressions_compile_to_the_same_arithmetic(device, text):
    x = torch.randint(-1, 2, (9, 5), device=device).float()
    vectors = {name: torch.randint(-2, 3, (5,), device=device).float() for name in "ab"}
    weight = torch.eye(5, device=device).flip(0)
    expected = in_torch(text, y=x @ weight.T, x=x, **vectors).expand(9, 5)
    assert torch.equal(FusedLinear(weight, None, text, vectors)(x), expected.float())


@seeded(1500)
@given(
    st.text(max_size=40)
    | st.lists(
        st.sampled_from([*UNARY, *TORCH, *"yx()(),,+-*/<>=.[]:1 ", "e9", "min=", "None", "lambda", "9" * 400])
    ).map("".join)
)
def test_any_text_parses_or_is_refused_as_an_epilogue(text):
    with contextlib.suppress(EpilogueError):
        parsed = Epilogue(text)
        assert Epilogue(parsed.canonical).program == parsed.program


def nested_where(depth):
    return "y" if depth == 0 else f"where(y, {nested_where(depth - 1)}, 0)"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("# y", "empty"),
        ("y +", "not an expression"),
        ("y\0", "not an expression"),
        ("rellu(y)", "did you mean 'relu'"),
        ("ReLU(y)", "did you mean 'relu'"),
        ("relu", r"call it, as in relu\(y\)"),
        ("y + shfit", "did you mean 'shift'"),
        ("y ** 2", r"operator \(Pow\)"),
        ("y == 1", r"operator \(Eq\)"),
        ("0 < y < 1", "chain of comparisons"),
        ("torch.relu(y)", r"write relu\(...\) alone"),
        ("__import__('os')", "unknown function '__import__'"),
        ("y.__class__", "Attribute"),
        ("y + 'a'", r"value \('a'\)"),
        ("relu(y, 1)", r"expected relu\(input\)"),
        ("relu(y, input=y)", r"expected relu\(input\)"),
        ("gelu(y, approximate='tanh')", r"expected gelu\(input\)"),
        ("where(y, 1)", r"expected where\(condition, input, other\)"),
        ("clamp(y)", "needs min, max or both"),
        ("y * 1e39", "too large for float32"),
        ("y" + " " * 1024, "limit is 1024"),
        ("y" + "+y" * 65, "more than 64 operations"),
        ("-" * 1000 + "y", "more than 64 operations|not an expression"),
        (nested_where(SLOTS + 1), "more than 8 live values"),
        (2, "is a string"),
    ],
)
def test_a_bad_epilogue_names_its_cause(text, cause):
    with pytest.raises(EpilogueError, match=cause):
        Epilogue(text, ["shift"])


@pytest.mark.parametrize("name", ["x", "y", "relu", "two words", "if"])
def test_a_vector_needs_a_free_identifier(name):
    with pytest.raises(EpilogueError, match="vector name"):
        Epilogue("y", [name])


@pytest.mark.parametrize(
    ("text", "factor"),
    [("y" + "+y" * 64, 65), (nested_where(SLOTS), 1), ("\n 2 *\n y\n", 2), ("y  # as it is\n / 2", 0.5)],
)
def test_the_limits_themselves_run(device, text, factor):
    x = torch.arange(4.0, device=device)
    assert torch.equal(FusedLinear(torch.eye(4, device=device), epilogue=text)(x), factor * x)


@pytest.mark.parametrize("enum", [Op, Source])
def test_the_kernels_number_the_machine_as_python_does(enum):
    source = (Path(fuseline_kernels.__file__).parent / "csrc/epilogue.cuh").read_text()
    members = re.search(rf"enum class {enum.__name__} .*?{{(.*?)}}", source, re.DOTALL)[1]
    assert re.findall(r"\w+", members) == ["k" + member.name.title().replace("_", "") for member in enum]


def test_a_scalar_gives_the_bits_of_its_vector_and_takes_no_room(device):
    weight, x, b = torch.randn(40, 8, device=device), torch.randn(70, 8, device=device), torch.randn(40)
    text, scalars = "where(y > a, y / c, b - a) * d", {"a": 0.3, "c": torch.tensor([7.1]), "d": -3}
    small = FusedLinear(weight, None, text, {**scalars, "b": b})
    vectors = {name: torch.as_tensor(value).expand(40) for name, value in scalars.items()}
    large = FusedLinear(weight, None, text, {**vectors, "b": b})
    assert torch.equal(small(x), large(x))
    assert large.resident_bytes - small.resident_bytes == 3 * 39 * 4
    torch.testing.assert_close(small.state_dict(), large.state_dict(), rtol=0, atol=0)
