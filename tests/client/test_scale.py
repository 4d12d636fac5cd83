"""Very large calls and very many: the short form of benchmarks/scaling.py, without its times."""

import numpy as np
import pytest

from benchmarks import scaling
from fuseline import Client
from tests.client.kit import assert_same, unique_name

PAST_2_GIB = (1 << 31) + (1 << 24)


@pytest.fixture
def client(gated, transport):
    with Client(gated.address, timeout=240, transport=transport) as client:
        scaling.put_layer(client)
        yield client


def test_memory_and_descriptors_stay_flat_over_many_calls(gated, client):
    growth = scaling.many_calls(gated, client, 3_000)
    assert all(growth[name] <= most for name, most in scaling.MOST_GROWTH.items()), growth


def test_an_input_may_pass_2_gib_and_the_server_holds_little_of_it(gated, client):
    x = scaling.distinct_rows(PAST_2_GIB // (4 * 1024), 1024)
    ends = np.zeros((2, 1024), np.float32)
    ends[0, 0] = ends[1, -1] = 1
    name, y = client.put_layer(unique_name(), ends).name, np.empty((len(x), 2), np.float32)
    _, growth = scaling.with_peak_growth(gated, lambda: client.dense(name, x, out=y))
    assert_same(y, x[:, [0, -1]])
    assert growth < scaling.MOST_MIB_FOR_A_CALL / 2


def test_an_output_may_pass_2_gib_and_the_server_holds_little_of_it(gated, client):
    x, scales = scaling.distinct_rows(PAST_2_GIB // (4 * 1024), 1), np.arange(1024, dtype=np.float32)
    name, results = client.put_layer(unique_name(), scales[:, None]).name, []
    _, growth = scaling.with_peak_growth(gated, lambda: results.append(client.dense(name, x)))
    assert_same(results[0][:, ::341], x * scales[::341])
    assert growth < scaling.MOST_MIB_FOR_A_CALL / 2
