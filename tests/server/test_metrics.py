from tests.server.stubs import integers, refused

W = integers(5, 8)


def test_calls_and_refusals_are_counted_by_method_layer_and_code(server, stubs):
    name = stubs.new_layer(W)
    assert f'fuseline_batch_rows_count{{layer="{name}"}}' not in server.metrics_text()
    stubs.dense(name, integers(3, 8))
    stubs.dense(name, integers(8))
    stubs.matvec(name, integers(8))
    with refused("INVALID_ARGUMENT"):
        stubs.top_k(name, integers(7), 1)

    samples = [sample for sample in server.samples() if sample.labels.get("layer") == name]
    counts = {(s.labels["method"], s.labels["code"]): s.value for s in samples if s.name.endswith("_total")}
    assert counts == {
        ("PutLayer", "OK"): 1,
        ("DenseLayer", "OK"): 2,
        ("MatVec", "OK"): 1,
        ("TopK", "INVALID_ARGUMENT"): 1,
    }
    assert server.metric("fuseline_request_duration_seconds_count", layer=name, method="DenseLayer") == 2
    for histogram in ("queue", "gpu", "transfer"):
        assert server.metric(f"fuseline_{histogram}_duration_seconds_bucket", layer=name, le="60.0") == 3
        assert server.metric(f"fuseline_{histogram}_duration_seconds_sum", layer=name) > 0
    rows = [server.metric("fuseline_batch_rows_bucket", layer=name, le=le) for le in ("1.0", "2.0", "4.0")]
    assert rows == [2, 2, 3]
    assert server.metric("fuseline_resident_bytes", layer=name) == stubs.layers()[name].resident_bytes


def test_made_up_and_deleted_names_are_no_labels(server, stubs):
    name = stubs.new_layer(W)
    stubs.dense(name, integers(8))
    stubs.delete(name)
    before = server.metric("fuseline_requests_total", layer="(none)", code="NOT_FOUND")
    for absent in (name, "made-up"):
        with refused("NOT_FOUND"):
            stubs.dense(absent, integers(8))
    assert server.metric("fuseline_requests_total", layer="(none)", code="NOT_FOUND") == before + 2
    assert not {sample.labels.get("layer") for sample in server.samples()} & {name, "made-up"}
