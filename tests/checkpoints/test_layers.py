import numpy as np
import pytest

from fuseline.checkpoints import CheckpointError, discover_layers, open_checkpoint, pick_layer
from tests.weight_files import gpt2, random, save, save_sharded


@pytest.fixture
def checkpoint(tmp_path):
    return lambda tensors, name="model.npz": open_checkpoint(save(tmp_path / name, tensors))


def by_name(layers):
    return {layer.name: layer for layer in layers}


@pytest.mark.parametrize("name", ["model.npz", "model.safetensors", "model.pt"])
def test_matrices_are_found_and_the_rest_passed_over(checkpoint, name):
    tensors = {
        "fc.weight": random(3, 5),
        "fc.bias": random(3),
        "embedding.weight": random(9, 5),
        "norm.weight": random(5),
        "norm.bias": random(5),
        "image_norm.weight": random(4, 6),
        "image_norm.bias": random(4, 6),
        "conv.weight": random(2, 2, 3, 3),
        "quantized.weight": np.ones((3, 5), np.int8),
        "position_ids": np.arange(8)[None],
        "mask": np.ones((1, 1, 4, 4), bool),
        "temperature": np.array(0.5),
    }
    layers = by_name(discover_layers([checkpoint(tensors, name)]))
    assert set(layers) == {"fc", "embedding"}
    np.testing.assert_array_equal(layers["fc"].weight[:], tensors["fc.weight"])
    np.testing.assert_array_equal(layers["fc"].bias, tensors["fc.bias"])
    assert layers["embedding"].bias is None


@pytest.mark.parametrize(
    ("tensors", "shape", "bias"),
    [
        ({"arr_0": random(3, 5)}, (3, 5), None),
        ({"arr_0": random(5)}, (1, 5), None),
        ({"table": random(3, 5), "ids": np.arange(3)}, (3, 5), None),
        ({"weight": random(2, 5), "bias": np.array([[1.0], [2.0]])}, (2, 5), [1, 2]),
        ({"coef_": random(5, dtype=np.float64), "intercept_": np.array(2.5)}, (1, 5), [2.5]),
        ({"weight": random(5), "bias": np.array(2.5)}, (1, 5), [2.5]),
        ({"coef": random(3, 5), "intercept": np.array(0)}, (3, 5), [0, 0, 0]),
        (
            {"coef_": random(1, 5), "intercept_": np.array([4.0]), "classes_": np.array(["a", "b"])},
            (1, 5),
            [4],
        ),
    ],
)
def test_a_lone_layer_takes_the_files_stem(checkpoint, tensors, shape, bias):
    (layer,) = discover_layers([checkpoint(tensors, "ridge.v2.npz")])
    assert (layer.name, layer.weight.shape) == ("ridge.v2", shape)
    np.testing.assert_array_equal(
        layer.weight[:].ravel(), next(iter(tensors.values())).ravel().astype(np.float32)
    )
    assert bias == (None if layer.bias is None else layer.bias.tolist())


def test_a_matrix_is_not_served_without_what_may_be_its_bias(checkpoint):
    with pytest.raises(CheckpointError, match=r"config.*'W' \(float32 \[3, 5\]\), 'b'"):
        discover_layers([checkpoint({"W": random(3, 5), "b": random(3)})])


@pytest.mark.parametrize("beside", [{"fc.bias": random(3)}, {"fc.weight_scale": random(3, 1)}])
def test_what_lies_beside_a_quantised_weight_is_not_served_in_its_place(checkpoint, beside):
    model = checkpoint({"fc.weight": np.ones((3, 5), np.int8), **beside})
    for load in (lambda: discover_layers([model]), lambda: pick_layer(model, "fc")):
        with pytest.raises(CheckpointError, match=r"'fc\.weight' \(int8"):
            load()


def test_shards_named_one_by_one_do_not_lose_a_bias(tmp_path):
    folder = save_sharded(tmp_path / "model", {"fc.weight": random(3, 5)})
    rest = save(folder / "model-00002.safetensors", {"fc.bias": random(3), "head.weight": random(2, 3)})
    shards = [open_checkpoint(path) for path in (folder / "model-00001.safetensors", rest)]
    with pytest.raises(CheckpointError, match=r"'fc\.bias' is in .*00002.*name the folder"):
        discover_layers(shards)
    assert set(by_name(discover_layers(shards, ["head"]))) == {"head"}


@pytest.mark.parametrize("only", [[], ["*"], ["*.c_fc"], ["*.attn.c_proj"], ["transformer.wte", "*.attn.*"]])
def test_gpt2_is_not_loaded_the_wrong_way_round(checkpoint, only):
    with pytest.raises(CheckpointError, match=r"wrong axis.*transpose.*--only \(transformer.wte, "):
        discover_layers([checkpoint(gpt2())], only)


def test_gpt2s_tied_head_can_be_picked(checkpoint):
    (layer,) = discover_layers([checkpoint(gpt2())], ["transformer.wte"])
    np.testing.assert_array_equal(layer.weight[:], gpt2()["transformer.wte.weight"])


def test_gpt2s_square_matrix_needs_its_orientation_said(checkpoint):
    model, weight = checkpoint(gpt2()), "transformer.h.0.attn.c_proj.weight"
    with pytest.raises(CheckpointError, match="transpose"):
        pick_layer(model, "proj", weight=weight)
    for transpose, expected in ((True, gpt2()[weight].T), (False, gpt2()[weight])):
        np.testing.assert_array_equal(
            pick_layer(model, "proj", weight=weight, transpose=transpose).weight[:], expected
        )


def test_only_picks_across_files_and_each_glob_must_match(checkpoint):
    files = [checkpoint(gpt2()), checkpoint({"head.weight": random(2, 4)}, "head.npz")]
    assert set(by_name(discover_layers(files, ["*.w?e", "head"]))) == {
        "transformer.wte",
        "transformer.wpe",
        "head",
    }
    for slip in ("wte", "transformer.wte.weight", "Transformer.wte", "transfomer.wte"):
        with pytest.raises(CheckpointError, match=r"did you mean 'transformer\.wte'"):
            discover_layers(files, ["head", slip])


def test_a_layer_is_assembled_from_tensors_files_and_numbers(checkpoint, tmp_path):
    model = checkpoint({"W_enc": random(5, 3), "mask": np.array([True, False, True])})
    save(tmp_path / "b.npy", {"b": random(1, 3, dtype=">f8")})
    vectors = {"mask": "mask", "scale": "-1.5"}
    layer = pick_layer(
        model, "sae", weight="W_enc", transpose=True, bias="b.npy", vectors=vectors, folder=tmp_path
    )
    np.testing.assert_array_equal(layer.weight[:], random(5, 3).T)
    np.testing.assert_array_equal(layer.bias, random(1, 3)[0])
    assert {name: vector.tolist() for name, vector in layer.vectors.items()} == {
        "mask": [1, 0, 1],
        "scale": [-1.5] * 3,
    }


def test_a_layers_own_bias_comes_with_it_unless_its_weight_is_named(checkpoint):
    model = checkpoint({"a.weight": random(3, 5), "a.bias": random(3), "b.weight": random(2, 3)})
    np.testing.assert_array_equal(pick_layer(model, "a").bias, random(3))
    for options, unused in (({"bias": False}, None), ({"weight": "a.weight"}, "a.bias")):
        layer = pick_layer(model, "a", **options)
        assert (layer.bias, layer.unused_bias) == (None, unused)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"holds 2 layers and none is called 'new'.*a\.weight, b\.weight"),
        ({"weight": "a"}, r"no tensor 'a'; did you mean 'a\.weight'"),
        ({"weight": "a.wieght"}, r"did you mean 'a\.weight'"),
        ({"weight": "a.weight", "bias": "Shift"}, "did you mean 'shift'"),
        ({"weight": "a.weight", "bias": "shift"}, r"expected \[3\] or a scalar.*other axis.*transpose"),
        ({"weight": "a.weight", "vectors": {"v": "b.weight"}}, r"the vector 'v' .* expected \[3\]"),
        ({"weight": "a.weight", "bias": "names"}, "real numbers"),
        ({"weight": "cube"}, "one or two axes"),
        ({"weight": "line\nbreak"}, r"'line\\nbreak'"),
    ],
)
def test_a_wrong_pick_names_the_cause(checkpoint, options, message):
    tensors = {
        "a.weight": random(3, 5),
        "b.weight": random(3, 3),
        "shift": random(5),
        "cube": random(2, 2, 2),
    }
    with pytest.raises(CheckpointError, match=message):
        pick_layer(checkpoint({**tensors, "names": np.array(["x", "y", "z"])}), "new", **options)
