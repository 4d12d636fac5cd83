import ml_dtypes
import numpy as np
import pytest

from fuseline import _codec as codec
from fuseline.v1 import fuseline_pb2 as pb
from tests.server.stubs import Stubs, integers, refused
from tests.server.tables.kit import FIELDS, RemoteTable, as_dictionary, ids_of, random_fields

pytestmark = pytest.mark.usefixtures("tidy")

INVALID, LIMIT, PRECONDITION = "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"


@pytest.mark.parametrize("dtype", codec.FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("keys", [[0, 5, 2**63 - 1, 3], ["a", "A", "\0", "é" * 512]], ids=["int", "str"])
def test_rows_come_back_as_they_were_written(stubs, dtype, keys):
    kind = type(keys[0]).__name__
    table = RemoteTable(stubs, fields=FIELDS).create(5, ids=kind, dtype=codec.FLOAT_TYPES[dtype])
    assert (table.count(), table.pages(), table.get(keys)) == (0, [], {})
    rng, expected = np.random.default_rng(0), {}
    for seed, sent in enumerate(codec.FLOAT_TYPES):
        rows = (
            [*keys[seed:], keys[-1]],
            integers(5 - seed, 5, dtype=sent),
            random_fields(rng, FIELDS, 5 - seed),
        )
        table.upsert(*rows)
        expected |= as_dictionary(*rows)
        assert table.contents() == table.get(keys, numbers=True) == expected
    assert table.delete([keys[1], keys[1], keys[2]]) == 2
    assert table.delete([keys[1]]) == table.delete([]) == 0
    reply = table.call("GetRows", ids=ids_of(keys[::-1]))
    assert (reply.rows.ids, reply.answered) == (ids_of([keys[3], keys[0]]), 4)
    assert codec.decode(reply.rows.vectors).dtype == dtype


def test_vectors_are_rounded_to_the_nearest_of_the_tables_type(stubs):
    vectors = np.random.default_rng(0).standard_normal((700, 300), np.float32)
    for dtype in (codec.FLOAT16, codec.BFLOAT16):
        table = RemoteTable(stubs).create(300, dtype=codec.FLOAT_TYPES[dtype])
        table.upsert(range(700), vectors)
        assert table.contents() == as_dictionary(range(700), vectors.astype(dtype))


def test_one_row_may_come_as_numbers_without_a_shape(stubs):
    table = RemoteTable(stubs, fields={"x": "float"}).create(2)
    rows = pb.Rows(ids=ids_of([4]), vectors=pb.Tensor(values=[1, 2]), fields={"x": pb.Column(ints=[3])})
    table.call("Upsert", rows=rows)
    table.call("Upsert")
    assert table.contents() == {4: ([1, 2], {"x": 3.0})}


def test_filters_narrow_counts_and_listings(stubs):
    table = RemoteTable(stubs, fields={"n": "int"}).create(1)
    table.upsert(range(200_000), np.zeros((200_000, 1), np.float32), {"n": [0, 1, 2, None] * 50_000})
    where = [pb.Condition(field="n", operator="$gte", ints=[1])]
    assert table.count(where=where) == 100_000
    assert len(pages := table.pages(where=where)) > 1
    assert sorted(key for page in pages for key in page) == [n for n in range(200_000) if n % 4 in (1, 2)]
    assert table.ids(where=where, among=ids_of([0, 1])) == [1]
    with refused(INVALID, "no field 'm'"):
        table.ids(where=[pb.Condition(field="m", ints=[1])])


def _with(value, dtype=np.float32):
    vectors = np.ones((3, 4), dtype)
    vectors[2, 1] = value
    return vectors


GOOD = np.ones((3, 4), np.float32)
LONG = "é" * (1 << 19) + "x"
BAD_ROWS = [
    (INVALID, "row 0: expected a vector of width 4, got 5", [1, 2, 3], np.ones((3, 5), np.float32), {}),
    (INVALID, "row 2: expected a vector for each of 2 ids, got 3", [1, 2], GOOD, {}),
    (INVALID, "shape (3, 4), got (1, 3, 4)", [1, 2, 3], GOOD[None], {}),
    (INVALID, "got int64", [1, 2, 3], GOOD.astype(np.int64), {}),
    (INVALID, "row 2: element 1 is NaN", [1, 2, 3], _with(np.nan), {}),
    (INVALID, "row 2: element 1 is NaN", [1, 2, 3], _with(np.nan, ml_dtypes.bfloat16), {}),
    (INVALID, "row 2: element 1 is infinite", [1, 2, 3], _with(-np.inf, np.float16), {}),
    (INVALID, "row 2: element 1 is 65520, which overflows float16", [1, 2, 3], _with(65520), {}),
    (INVALID, "row 1: an id must be from 0", [1, -1, -3], GOOD, {}),
    (INVALID, "row 0: the table's ids have the type int", ["1", "2", "3"], GOOD, {}),
    *(
        (code, phrase, [1, 2, 3], GOOD, {name: column})
        for code, phrase, name, column in [
            (
                INVALID,
                "row 1: the table has no field 'Text'; did",
                "Text",
                pb.Column(ints=[1, 2], absent=[0]),
            ),
            (
                INVALID,
                "row 1: field 'n' has the type int, got floats",
                "n",
                pb.Column(floats=[1, 2], absent=[0]),
            ),
            (INVALID, "field 'on' has the type bool, got ints", "on", pb.Column(ints=[1, 0, 1])),
            (INVALID, "got ints and floats", "x", pb.Column(ints=[1], floats=[1, 2, 3])),
            (INVALID, "has the type str, got lists", "text", pb.Column(strings="abc", lengths=[1, 1, 1])),
            (INVALID, "row 0: field 'tags': expected 3 lengths", "tags", pb.Column(strings="abc")),
            (INVALID, "row 2: field 'n': expected 3 values", "n", pb.Column(ints=[1, 2])),
            (INVALID, "field 'n': expected 0 values", "n", pb.Column(ints=[1], absent=[0, 1, 2])),
            (INVALID, "absent must hold positions below 3", "n", pb.Column(ints=[1, 2], absent=[3])),
            (INVALID, "ascending and each once", "n", pb.Column(ints=[1], absent=[1, 1])),
            (INVALID, "ascending and each once", "n", pb.Column(absent=[0, 1, 2, 2, 2])),
            (INVALID, "row 1: field 'tags': the lengths", "tags", pb.Column(strings="ab", lengths=[1, 2, 0])),
            (INVALID, "add up to 0 strings, got 1", "tags", pb.Column(strings="a", absent=[0, 1, 2])),
            (INVALID, "row 2: field 'x' is NaN", "x", [None, 1.0, np.nan]),
            (LIMIT, "row 2: field 'text': a string holds at most 1048576 bytes", "text", ["", None, LONG]),
            (LIMIT, "row 2: field 'tags': a string holds", "tags", [["a", "b"], [], ["", LONG]]),
            (LIMIT, "row 1: field 'tags': a list holds at most 16384", "tags", [None, [""] * 16385, []]),
        ]
    ),
]


def test_a_bad_row_is_named_and_changes_nothing(stubs):
    table = RemoteTable(stubs, fields=FIELDS).create(4, dtype=pb.DATA_TYPE_FLOAT16)
    kept = [1], _with(65519)[2:], {"text": [LONG[:-1]], "tags": [[""] * 16384]}
    table.upsert(*kept)
    for code, phrase, *rows in BAD_ROWS:
        with refused(code, phrase):
            table.upsert(*rows)
    with refused(INVALID, "got none"):
        table.call("Upsert", rows=pb.Rows(ids=ids_of([1])))
    with refused(INVALID, "expected 16 bytes"):
        tensor = pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, shape=[4], data=bytes(15))
        table.call("Upsert", rows=pb.Rows(ids=ids_of([1]), vectors=tensor))
    with refused(INVALID, "row 1: an id must be from 0"):
        table.delete([1, -1])
    assert table.contents() == as_dictionary([1], kept[1].astype(np.float16), kept[2])


def test_a_bad_row_is_found_deep_in_a_large_request(stubs):
    table, vectors = RemoteTable(stubs).create(64, ids="str"), np.ones((9000, 64), np.float32)
    keys = list(map(str, range(9000)))
    for bad, size in (("", 0), ("é" * 512 + "x", 1025)):
        with refused(INVALID, f"row 8999: an id must have 1 to 1024 bytes of UTF-8, got {size}"):
            table.upsert([*keys[1:], bad], vectors)
    vectors[[8000, 8500], 63] = np.inf
    with refused(INVALID, "row 8000: element 63 is infinite"):
        table.upsert(keys, vectors)
    assert table.count() == 0


@pytest.mark.parametrize(
    ("code", "phrase", "schema"),
    [
        (INVALID, "width must be from 1 to 16384, got 0", {"width": 0}),
        (LIMIT, "at most 16384", {"width": 16385}),
        (INVALID, "dot, cosine or l2, got 'L1'", {"metric": "L1"}),
        (INVALID, "got 'int64'", {"dtype": pb.DATA_TYPE_INT64}),
        (INVALID, "int or str, got 'float'", {"ids": "float"}),
        (INVALID, "field 'a' must be int, float", {"fields": {"a": "date"}}),
        (INVALID, "got '$a'", {"fields": {"$a": "int"}}),
        (INVALID, "got ''", {"fields": {"": "int"}}),
        (INVALID, "1 to 256 bytes", {"fields": {"é" * 129: "int"}}),
        (LIMIT, "at most 256 fields", {"fields": {str(n): "int" for n in range(257)}}),
    ],
)
def test_a_bad_schema_is_refused(stubs, code, phrase, schema):
    table = RemoteTable(stubs)
    with refused(code, phrase):
        table.call("CreateTable", name=table.name, schema=pb.Schema(**{"width": 2, **schema}))
    assert table.name not in stubs.layers()


def test_the_version_covers_the_schema_alone(stubs):
    table = RemoteTable(stubs, fields={"a": "int", "b": "str"}).create(2)
    version = table.info.version
    table.upsert([1], integers(1, 2), versions=[version])
    assert stubs.layers()[table.name].version == version
    twin = RemoteTable(stubs, fields={"b": "str", "a": "int"}).create(2, metric="cosine", ids="int")
    assert twin.info.version == version
    with refused("ALREADY_EXISTS", "set replace"):
        table.create(2)
    assert table.create(2, replace=True, metric="l2").count() == 0
    with refused(PRECONDITION, "is at version"):
        table.upsert([1], integers(1, 2), versions=[version])
    with refused(PRECONDITION, "is at version"):
        table.get([1], versions=[version])


def test_tables_and_layers_do_not_stand_in_for_each_other(stubs):
    table, layer = RemoteTable(stubs).create(2), RemoteTable(stubs, stubs.new_layer(integers(2, 2)))
    with refused(PRECONDITION, "is a layer, so a table cannot replace it"):
        layer.create(2, replace=True)
    with refused(PRECONDITION, "is a table, so a layer cannot replace it"):
        stubs.put(table.name, integers(2, 2), replace=True)
    with refused(PRECONDITION, "is a table, and a block calls only layers"):
        stubs.put_block("calls.a.table", "f(x)", {"f": table.name})
    stubs.delete(table.name)
    nameless = RemoteTable(stubs)
    nameless.name = ""
    for other, code, phrase in (
        (layer, PRECONDITION, "not a table"),
        (table, "NOT_FOUND", "no table"),
        (nameless, "INVALID_ARGUMENT", "expected the name of a table"),
    ):
        for call, *arguments in [
            (other.upsert, [1], integers(1, 2)),
            (other.delete, [1]),
            (other.get, [1]),
            (other.count,),
            (other.ids,),
        ]:
            with refused(code, phrase):
                call(*arguments)


def test_writes_need_the_right_to_upload_and_replies_keep_to_the_limits(start_server, tmp_path):
    (tmp_path / "admin").write_text("secret")
    limits = ("--max-message-bytes", "64KiB", "--max-queue-bytes", "96KiB", "--front-ends", 1)
    server = start_server("--admin-token-file", tmp_path / "admin", *limits)
    with Stubs(server.address, "secret") as admin, Stubs(server.address) as anyone:
        table = RemoteTable(admin, fields={"text": "str"}).create(64, ids="str")
        seen, expected = RemoteTable(anyone, table.name, table.fields), {}
        for start in range(0, 400, 20):
            keys = [f"{n:😀>200}" for n in range(start, start + 20)]
            rows = keys, integers(20, 64, seed=start), {"text": ["x" * 40_000, *"abcdefghijklmnopqrs"]}
            table.upsert(*rows)
            expected |= as_dictionary(*rows)
        assert sorted(seen.ids()) == sorted(expected)
        keys = list(expected)
        assert {k: v for at in range(0, 400, 70) for k, v in seen.get(keys[at : at + 70]).items()} == expected
        with refused(LIMIT, "needs 102400 bytes", "--max-queue-bytes"):
            table.upsert(map(str, range(400)), integers(400, 64, dtype=np.float16))
        for call, *arguments in [
            (seen.create, 2),
            (seen.upsert, ["a"], integers(1, 64)),
            (seen.delete, keys[:1]),
        ]:
            with refused("PERMISSION_DENIED"):
                call(*arguments)
        assert seen.count() == server.metric("fuseline_table_rows", layer=table.name) == 400
        assert server.metric("fuseline_requests_total", method="ListIds", layer=table.name, code="OK") == 1
