"""Training checkpoints: what lies beside the weights is passed over, and none of it runs."""

import argparse
import collections
import datetime
import pathlib
import shutil

import numpy as np
import pytest
import torch

from fuseline.checkpoints import CheckpointError, discover_layers, open_checkpoint

MODEL = torch.nn.Sequential(torch.nn.Linear(3, 2)).requires_grad_(False)


class Settings(dict):
    pass


class Custom(torch.Tensor):
    pass


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def load(path, content, **options):
    torch.save(content, path, **options)
    return discover_layers([open_checkpoint(path)])


@pytest.mark.parametrize("archive", [True, False])
@pytest.mark.parametrize("key", ["state_dict", "net"])
def test_extras_are_passed_over_and_never_run(tmp_path, key, archive):
    (kept := tmp_path / "kept").mkdir()
    extras = {
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs")),
        "best": np.float64(0.25),
        "random": np.random.RandomState(0).get_state(),
        "history": collections.defaultdict(list, loss=[1.0]),
        "recent": collections.deque([1, 2]),
        "settings": Settings(a=1, b=range(3)),
        "when": datetime.datetime(2020, 1, 1),
        "loss": torch.nn.MSELoss() if archive else None,
        "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []},
        "calls": [Call(shutil.rmtree, str(kept)), Call(eval, "1 / 0")],
    }
    content = {key: Settings(MODEL.state_dict()), **extras}
    (layer,) = load(tmp_path / "m.pt", content, _use_new_zipfile_serialization=archive)
    np.testing.assert_array_equal(layer.weight[:], MODEL[0].weight)
    np.testing.assert_array_equal(layer.bias, MODEL[0].bias)
    assert not layer.notes
    assert kept.exists()
    assert not any("Namespace" in str(allowed) for allowed in torch.serialization.get_safe_globals())


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (MODEL, {}, r"pickled torch\.nn.*Sequential.*state_dict"),
        (MODEL, {"_use_new_zipfile_serialization": False}, r"pickled nn\.Module"),
        ({"model": MODEL, "losses": torch.ones(9)}, {}, r"pickled torch\.nn.*Sequential"),
        ({"fc.weight": torch.ones(2, 3), "fc.bias": np.ones(2)}, {}, r"'fc\.bias' \(pickled numpy"),
        ({"fc.weight": torch.ones(2, 3).as_subclass(Custom)}, {}, "class of its own.*Custom"),
        (MODEL.state_dict(), {"pickle_protocol": 4}, "pickle protocol 4"),
        (MODEL.state_dict(), {"pickle_protocol": 5, "_use_new_zipfile_serialization": False}, "protocol 5"),
    ],
)
def test_a_refusal_names_the_true_cause(tmp_path, content, options, message):
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path / "m.pt", content, **options)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_as_a_program(tmp_path):
    torch.jit.save(torch.jit.trace(MODEL, torch.ones(3)), tmp_path / "m.pt")
    with pytest.raises(CheckpointError, match="is a TorchScript program"):
        open_checkpoint(tmp_path / "m.pt")
