import time

from fuseline_server.telemetry.metrics import Metrics
from fuseline_server.telemetry.series import HISTOGRAM_LAYERS, IDLE_SECONDS
from tests.server.stubs import Stubs, integers, refused
from tests.weight_files import save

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


def test_layers_past_the_limit_share_their_histograms_and_are_still_counted(start_server, tmp_path):
    names = [f"fc{number}" for number in range(HISTOGRAM_LAYERS + 20)]
    save(tmp_path / "many.safetensors", {f"{name}.weight": W for name in names})
    server = start_server(tmp_path / "many.safetensors")
    with Stubs(server.address) as stubs:
        for name in names:
            stubs.dense(name, integers(8))
    samples = server.samples()

    def by_layer(name):
        found = (s for s in samples if s.name == f"fuseline_{name}" and s.labels["layer"] != "(none)")
        return {sample.labels["layer"]: sample.value for sample in found}

    assert by_layer("requests_total") == dict.fromkeys(names, 1)
    for histogram in ("request_duration_seconds", "queue_duration_seconds", "batch_rows"):
        assert by_layer(f"{histogram}_count") == {**dict.fromkeys(names[:HISTOGRAM_LAYERS], 1), "(other)": 20}


def test_an_idle_layer_gives_its_histograms_to_one_in_use(monkeypatch):
    def call_and_scrape(name):
        metrics.record("MatVec", name, "OK", 0.1)
        (family,) = (each for each in metrics.collect() if each.name == "fuseline_request_duration_seconds")
        return {sample.labels["layer"] for sample in family.samples}

    metrics = Metrics()
    for number in range(HISTOGRAM_LAYERS + 1):
        metrics.add_layer(str(number), "", 0)
        metrics.record("MatVec", str(number), "OK", 0.1)
    last = str(HISTOGRAM_LAYERS)
    assert last not in call_and_scrape(last)
    later = time.monotonic() + IDLE_SECONDS + 1
    monkeypatch.setattr(time, "monotonic", lambda: later)
    call_and_scrape("0")
    call_and_scrape(last)
    assert call_and_scrape(last) == {"0", last, "(other)"}
