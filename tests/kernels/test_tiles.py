"""Which of Hopper's tiles a launch gets."""

import pytest

from fuseline_kernels.plan import Scheme, Shape, plan_launch

PROCESSORS = 132


@pytest.mark.parametrize(
    ("scheme", "rows", "columns", "features", "fastest"),
    [
        (Scheme.SPLIT, 16384, 4096, 4096, 256),
        (Scheme.SPLIT, 3072, 8192, 8192, 256),
        (Scheme.SPLIT, 3072, 4096, 14336, 128),
        (Scheme.SPLIT, 1536, 4096, 4096, 128),
        (Scheme.SPLIT, 768, 14336, 4096, 192),
        (Scheme.SPLIT, 600, 3584, 18944, 128),
        (Scheme.HALVES, 16384, 4096, 4096, 256),
        (Scheme.HALVES, 3072, 4096, 14336, 192),
        (Scheme.FAST, 1536, 4096, 4096, 192),
        (Scheme.FAST, 600, 3584, 18944, 128),
    ],
)
def test_the_chosen_tile_is_the_one_that_measured_fastest_on_an_h100(
    scheme, rows, columns, features, fastest
):
    plan = plan_launch(Shape(features, columns, scheme), rows, False, True, PROCESSORS)
    assert (plan.wgmma, plan.tile_rows) == (True, fastest)
