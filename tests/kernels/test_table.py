"""A table's writes, reads and filters."""

import random
import threading
from zlib import crc32

import numpy as np
import pytest
import torch

from fuseline_kernels.tables.schema import FieldType, Metric, Rows, Schema
from fuseline_kernels.tables.table import Table
from tests.kernels.tables import ORDERS, make_table, passes, search, where, write

SAME_CRC = ["plumless", "buckeroo"]
STRINGS = [
    "",
    "a",
    "a\0",
    "a\0\0b",
    "ab",
    "abcdefgh",
    "abcdefgh\0",
    "abcdefghi",
    "z" * 41,
    "é",
    "\uffff",
    "😀",
]
STRINGS += SAME_CRC
VALUES = {
    "int": [-(2**63), -1, 0, 1, 7, 2**32 + 7, 2**53 + 1, 2**63 - 1],
    "float": [-np.inf, -2.5, -5e-324, -0.0, 0.0, 0.1, 1e308, np.inf],
    "bool": [False, True],
    "str": STRINGS,
    "list[str]": STRINGS,
}
IDS = {
    "int": [*range(500), 2**31, 2**32, 2**63 - 1],
    "str": [*(f"document-{i}" for i in range(500)), *STRINGS[1:]],
}


def random_value(rng, kind):
    if rng.random() < 0.2:
        return None
    return rng.choices(STRINGS, k=rng.randrange(4)) if kind == "list[str]" else rng.choice(VALUES[kind])


def random_condition(rng, ids):
    field = rng.choice([None, *VALUES])
    op = rng.choice(["$eq", "$ne", "$in", "$nin", *(ORDERS if field != "list[str]" else ())])
    pool = VALUES[field] if field else ids
    return field, op, rng.choices(pool, k=rng.randrange(len(pool)) if op in ("$in", "$nin") else 1)


@pytest.mark.parametrize(
    ("id_type", "metric", "dtype"),
    [
        ("int", "dot", "float32"),
        ("str", "l2", "float32"),
        ("str", "dot", "float16"),
        ("int", "l2", "bfloat16"),
    ],
)
def test_random_changes_and_filters_agree_with_a_dictionary(device, id_type, metric, dtype):
    """Small whole numbers make every score exact, and leave many ties."""
    assert crc32(SAME_CRC[0].encode()) == crc32(SAME_CRC[1].encode())
    rng, numbers, pool = random.Random(0), np.random.default_rng(0), IDS[id_type]
    schema = Schema(5, Metric(metric), dtype, FieldType(id_type), {kind: FieldType(kind) for kind in VALUES})
    table, model, sign = Table(schema, device), {}, -1 if metric == "l2" else 1
    for _ in range(25):
        ids, deleted = (rng.choices(pool, k=rng.choice([0, 1, 30, 900])) for _ in range(2))
        vectors = numbers.integers(-2, 3, (len(ids), 5)).astype(np.float32)
        fields = {kind: [random_value(rng, kind) for _ in ids] for kind in VALUES if rng.random() < 0.9}
        write(table, Rows(ids, vectors, fields), deleted)
        for row_id in deleted:
            model.pop(row_id, None)
        for row, row_id in enumerate(ids):
            values = {kind: fields[kind][row] if kind in fields else None for kind in VALUES}
            model[row_id] = {None: row_id, "vector": vectors[row], **values}

        rows = table.get(pool)
        texts = [rows.ids * (id_type == "str"), rows.fields["str"], *filter(None, rows.fields["list[str]"])]
        words = sum(-(-len(text.encode()) // 8) for each in texts for text in each if text)
        assert table._store._live_words == words + 2 * sum(map(len, texts[2:]))
        assert (len(table), rows.vectors.dtype.name) == (len(model), dtype)
        assert rows.ids == [row_id for row_id in pool if row_id in model]
        assert rows.vectors.tolist() == [model[row_id]["vector"].tolist() for row_id in rows.ids]
        assert rows.fields == {kind: [model[row_id][kind] for row_id in rows.ids] for kind in VALUES}

        filters = [[random_condition(rng, pool) for _ in range(rng.randrange(3))] for _ in range(8)]
        filters += filters[:3]
        encoded = [where(table, *conditions) for conditions in filters]
        queries, k = numbers.integers(-2, 3, (len(filters), 5)).astype(np.float32), rng.choice([1, 10, 600])
        scores, found = search(table, device, queries, k, encoded)
        for i, (query, conditions) in enumerate(zip(queries, filters, strict=True)):
            kept = [row for row in model.values() if all(passes(row[f], op, v) for f, op, v in conditions)]
            assert table.count(encoded[i]) == len(kept)
            assert sorted(table.ids(encoded[i])) == sorted(row[None] for row in kept)
            score = (lambda v, q: v @ q) if metric == "dot" else (lambda v, q: (v - q) @ (v - q))
            best = sorted((-sign * score(row["vector"], query), row[None]) for row in kept)
            best = [*best, *[(np.inf, -1)] * k][:k]
            assert list(zip(-sign * scores[i], found[i], strict=True)) == best


def test_a_long_list_of_strings_matches_in_any_order(device):
    names = [*SAME_CRC, *(f"name-{i}" for i in range(0, 60_000, 100))]
    table = make_table(device, np.ones((len(names), 1), np.float32), fields={"name": names})
    wanted = [SAME_CRC[0], *(f"name-{i}" for i in range(40_000)), SAME_CRC[1], "name-0"]
    encoded = where(table, ("name", "$in", wanted))
    assert sorted(table.ids(encoded)) == list(range(402))
    assert encoded == where(table, ("name", "$in", wanted[-2::-1]))


def test_empty_strings_and_lists_take_no_heap_and_come_back(device):
    table = Table(Schema(1, fields={"name": FieldType.STR, "tags": FieldType.STR_LIST}), device)
    write(table, Rows([0], np.ones((1, 1), np.float32), {"name": ["a"], "tags": [["b"]]}))
    fields = {"name": ["", None], "tags": [[], []]}
    write(table, Rows([1, 2], np.ones((2, 1), np.float32), fields))
    assert table.get([1, 2]).fields == fields


def test_a_change_whose_body_raises_leaves_the_table_as_it_was(device):
    table = make_table(device, np.eye(4, dtype=np.float32), fields={"name": list("abcd")})
    more = Rows(list(range(2, 5002)), np.ones((5000, 4), np.float32), {"name": ["long" * 9] * 5000})
    before = table.nbytes
    with pytest.raises(OSError, match="full"), table.change(more, [0]):
        raise OSError("the disk is full")
    rows = table.get(range(10))
    assert (rows.ids, rows.fields, table.nbytes) == ([0, 1, 2, 3], {"name": list("abcd")}, before)
    assert (rows.vectors == np.eye(4)).all()
    assert search(table, device, more.vectors[:1], 5)[1] == [[0, 1, 2, 3, -1]]


def test_memory_follows_the_rows_under_churn(device):
    def rows(first, count):
        ids = [f"row-{i}" for i in range(first, first + count)]
        return Rows(ids, np.ones((count, 64), np.float32), {"text": ["t" * 200] * count})

    table = Table(Schema(64, ids=FieldType.STR, fields={"text": FieldType.STR}), device)
    for first in range(0, 4000, 500):
        write(table, rows(first, 500))
    full = table.nbytes
    for first in range(4000, 24000, 500):
        write(table, rows(first, 500), rows(first - 4000, 500).ids)
        assert table.nbytes < 1.25 * full
    write(table, None, rows(20000, 3900).ids)
    assert table.nbytes < full / 4
    assert table.get(rows(23900, 100).ids).fields == rows(23900, 100).fields
    write(table, None, table.ids())
    assert table.nbytes < 2**16  # a few tiles are kept


@pytest.mark.parametrize("delete", [True, False])
def test_the_memory_of_a_few_long_strings_comes_back(device, delete):
    texts = ["long" * 2**16 if i % 100 == 0 else str(i) for i in range(2000)]
    table, ids = (
        make_table(device, np.ones((2000, 4), np.float32), fields={"text": texts}),
        range(0, 2000, 100),
    )
    full = table.nbytes
    for row_id in ids:
        shorter = Rows([row_id], np.ones((1, 4), np.float32), {"text": ["short"]})
        write(table, None if delete else shorter, [row_id])
    assert table.nbytes < full / 8
    assert table.get([1, 1999]).fields == {"text": ["1", "1999"]}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("width", [1, 65, 1000])
def test_vectors_come_back_to_22_bits_and_then_stay_the_same(device, dtype, width):
    vectors = (
        torch.randn(300, width)
        * torch.logspace(*((-30, 30) if dtype != "float16" else (-3, 3)), 300)[:, None]
    )
    vectors[7] = 0
    vectors[8] = torch.finfo(getattr(torch, dtype)).max
    table = make_table(device, vectors.numpy(), "cosine", dtype)
    kept, rounded = table.get(range(300)), vectors.to(getattr(torch, dtype)).double().numpy()
    error = abs(kept.vectors.astype(float) - rounded)
    assert (error <= 2**-22 * abs(rounded) + 2**-39 * abs(rounded).max(1, keepdims=True)).all()
    before = search(table, device, vectors[:9], 300)
    write(table, kept)
    assert (table.get(range(300)).vectors == kept.vectors).all()
    assert (search(table, device, vectors[:9], 300)[0] == before[0]).all()


def test_a_long_id_gives_its_length_and_as_much_as_there_is_room_for(device):
    table = make_table(device, np.array([[2], [1]], np.float32), ids=["0123456789abcdefg", "short"])
    ids, text = torch.empty(1, 2, dtype=torch.int64), torch.empty(1, 16, dtype=torch.uint8)
    queries, ids, scores, text = (t.to(device) for t in (torch.ones(1, 1), ids, torch.empty(1, 2), text))
    table.search(queries, [], ids, scores, text)
    assert (ids.tolist(), bytes(text[0, :13].tolist())) == ([[17, 5]], b"01234567short")


def test_each_search_during_changes_sees_one_state(device):
    def state(number):
        ids = list(range(number * 100, number * 100 + 300 + number % 3 * 2000))
        return Rows(ids, np.full((len(ids), 70), number, np.float32), {"state": [str(number)] * len(ids)})

    table = make_table(device, state(1).vectors, ids=state(1).ids, fields=state(1).fields)

    def change():
        for number in range(2, 60):
            write(table, state(number), state(number - 1).ids)

    (writer := threading.Thread(target=change)).start()
    queries, filters = np.ones((1, 70), np.float32), [where(table, ("state", "$gte", ["0"]))]
    while True:
        last = not writer.is_alive()
        scores, ids = search(table, device, queries, 300, filters)
        number = int(scores[0, 0]) // 70
        assert (scores == 70 * number).all()
        assert ids == [state(number).ids[:300]]
        if last:
            break
    assert number == 59
