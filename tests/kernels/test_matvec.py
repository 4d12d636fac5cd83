import pytest
import torch

from fuseline_kernels import matvec
from tests.kernels.promise import assert_keeps_promise

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 1), (19, 111), (5, 4096), (130, 4097), (7, 20_000), (3000, 8)]
)
def test_any_shape_type_and_layout(where, dtype, rows, columns):
    pool = torch.randn(rows + 1, 2 * columns + 8, device=where).to(dtype)
    v = torch.randn(2 * columns + 1, device=where)
    for a in (
        pool[1:, :columns],
        pool[1:, 1 : columns + 1],
        pool[:-1, : 2 * columns : 2],
        pool[1:, :columns].contiguous(),
    ):
        for vector in (v[:columns], v[1 : columns + 1], v[1::2]):
            assert_keeps_promise(matvec(a, vector)[None], vector[None], a)
    assert matvec(a, vector[:, None]).shape == (rows, 1)
    assert torch.equal(matvec(a, vector.to(dtype)), matvec(a, vector.to(dtype).float()).to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("fill", [torch.rand, lambda *shape, device: torch.full(shape, 0.1, device=device)])
def test_a_million_positive_terms(fill):
    a, v = fill(9, 2**20, device="cuda"), fill(2**20, device="cuda")
    assert assert_keeps_promise(matvec(a, v)[None], v[None], a) <= 1e-6


@pytest.mark.parametrize("where", DEVICES)
def test_empty_matrices(where):
    assert matvec(torch.ones(0, 3, device=where), torch.ones(3, device=where)).shape == (0,)
    assert matvec(torch.ones(2, 0, device=where), torch.ones(0, device=where)).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("a", "v", "cause"),
    [
        (torch.ones(3), torch.ones(3), r"A must be \[out, in\]"),
        (torch.ones(2, 3), torch.ones(2), r"v must have shape \[3\] or \[3, 1\], got \[2\]"),
        (torch.ones(2, 3).double(), torch.ones(3), "A must be float32"),
    ],
)
def test_bad_arguments_name_their_cause(a, v, cause):
    with pytest.raises(ValueError, match=cause):
        matvec(a, v)
