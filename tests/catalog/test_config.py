import numpy as np
import pytest
import torch

from fuseline_server.catalog import describe, discover, report
from fuseline_server.errors import StartupError
from tests.weight_files import random, save

CONFIG = """\
# Größe: 3 × 5
layers:
  encoder:
    file: weights/params.npz  # relative to this file
    weight: W_enc
    transpose: true
    bias: b_enc
    vectors: {threshold: threshold}
    epilogue: where(y > threshold, y, 0)
    precision: fast
"""
TENSORS = {"W_enc": random(5, 3), "b_enc": random(3), "threshold": random(3, seed=1)}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "weights").mkdir()
    save(tmp_path / "weights/params.npz", TENSORS)
    save(tmp_path / "fc.npz", {"fc.weight": random(2, 3), "fc.bias": random(2)})

    def load(content):
        (tmp_path / "layers.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return discover([], [], tmp_path / "layers.yaml")

    return load


@pytest.mark.parametrize(
    "content",
    [
        CONFIG,
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("\n", "  \n").rstrip(),
        f"---\n{CONFIG}...\n",
        CONFIG.replace("true", "'Yes'").replace("fast", "Fast"),
        CONFIG.replace("where(y > threshold, ", "|\n      where(y > threshold,\n        "),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "spaces", "markers", "case", "block"],
)
def test_a_config_as_people_save_it(load, content):
    (layer,) = load(content)
    assert (layer.name, layer.epilogue, layer.precision) == ("encoder", "where(y > threshold, y, 0)", "fast")
    np.testing.assert_array_equal(layer.weight.rows(0, 3), TENSORS["W_enc"].T)
    np.testing.assert_array_equal(layer.bias, TENSORS["b_enc"])
    np.testing.assert_array_equal(layer.vectors["threshold"], TENSORS["threshold"])


def test_scalars_stay_as_they_were_typed(load):
    layers = load(
        "layers:\n  1.10: {file: fc.npz, epilogue: 2}\n  no: {file: fc.npz, bias: 0.5}\n  007: {file: fc.npz}"
    )
    assert [layer.name for layer in layers] == ["1.10", "no", "007"]
    assert layers[0].epilogue == "2"
    assert layers[1].bias.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("spelling", ["-inf", "-.inf", "-.Inf", "-.INF"])
def test_infinity_may_be_spelt_as_yaml_does(load, spelling):
    (layer,) = load(f"layers:\n  a: {{file: fc.npz, bias: {spelling}, vectors: {{top: .inf, half: .5}}}}")
    assert (layer.bias[0], layer.vectors["top"][0], layer.vectors["half"][0]) == (-np.inf, np.inf, 0.5)


def test_an_entry_says_where_a_tables_numbers_begin(load, tmp_path):
    (tmp_path / "t.csv").write_text("9,0,1\n7,0.5,2\n3,1.5,4\n")
    (layer,) = load("layers:\n  t: {file: t.csv, header_rows: 1, index_columns: 1}")
    assert layer.weight.rows(0, 2).tolist() == [[0.5, 2], [1.5, 4]]
    with pytest.raises(StartupError, match="header_rows: expected a whole number"):
        load("layers:\n  t: {file: t.csv, header_rows: true}")


def test_entries_share_keys_through_anchors(load):
    first, second = load(
        "layers:\n  a: &base {file: fc.npz, epilogue: relu(y)}\n  b: {epilogue: -y, <<: *base}"
    )
    assert (first.epilogue, second.epilogue) == ("relu(y)", "-y")
    assert torch.equal(first.bias, second.bias)


@pytest.mark.parametrize("none", ["null", "false"])
def test_a_bias_that_is_left_behind_is_pointed_out(load, none):
    forgot, meant = load(
        f"layers:\n  a: {{file: fc.npz, weight: fc.weight}}\n  b: {{file: fc.npz, bias: {none}}}"
    )
    assert forgot.bias is None
    assert meant.bias is None
    assert "'fc.bias' is not used" in describe(forgot)
    assert report([forgot, meant]).count("is not used") == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epilogue:", "epilog:", ":9: layers.encoder.epilog: unknown key 'epilog'; did you mean 'epilogue'?"),
        ("layers:", "layer:", "did you mean 'layers'?"),
        ("W_enc", "W_ecn", "layers.encoder: .*no tensor 'W_ecn'; did you mean 'W_enc'?"),
        ("params.npz", "param.npz", "no such file or folder; did you mean 'params.npz'?"),
        ("    file:", "    # file:", "layers.encoder: the key 'file' is missing"),
        ("true", "maybe", "layers.encoder.transpose: expected true or false; got 'maybe'"),
        ("true", "false", "fits the other axis.*transpose"),
        ("fast", "low", "layers.encoder.precision: expected high or fast; got 'low'"),
        ("precision: fast", "bias: threshold", ":10: layers.encoder.bias: is given twice, first on line 7"),
        ("where(y > threshold, y, 0)", "", "layers.encoder.epilogue: expected one value; got nothing"),
        ("where(", "wher(", "layers.encoder: .*wher"),
        ("where(y > threshold, y, 0)", "y + x", "layers.encoder: the epilogue uses x, which needs in = out"),
        ("{threshold: threshold}", "[threshold]", "layers.encoder.vectors: expected .*got a list"),
        ("  encoder:", "  - encoder:", "layers: expected .*got a list"),
        ("encoder", "../encoder", "a layer's name must"),
        ("    weight", "\tweight", ":5: is not valid YAML.*not tabs"),
        ("weight: ", "weight:\N{NO-BREAK SPACE}", "no-break spaces"),
        ("{threshold: threshold}", "{threshold: threshold", "is not valid YAML"),
        ("fast", "fast\n---\nlayers: {}", "expected a single document"),
        (
            "where(y > threshold, y, 0)",
            "|\n      y  # all\n      / 2",
            ":9: .*epilogue: has a comment inside",
        ),
        ("weights/params", "~no-such-user/params", "no such file"),
        ("b_enc", "~no-such-user/bias.npy", "no such file"),
        ("  encoder:", "  encoder: &self\n    <<: {<<: *self}", "merges an entry into itself"),
        (CONFIG, "# nothing yet\n", "is empty"),
    ],
)
def test_a_mistake_is_refused_with_its_key_and_cause(load, tmp_path, old, new, message):
    with pytest.raises(StartupError, match=message) as caught:
        load(CONFIG.replace(old, new))
    assert str(caught.value).startswith(str(tmp_path / "layers.yaml"))
    assert "\n" not in str(caught.value)


def test_another_encoding_is_refused_by_name(load):
    with pytest.raises(StartupError, match="save it as UTF-8"):
        load(CONFIG.encode("cp1252"))
