import json
import resource
import shutil
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fuseline_server.catalog import StateFolder
from fuseline_server.catalog.spec import LayerSpec, Origin
from fuseline_server.catalog.state_format import file_name
from fuseline_server.catalog.versions import VersionedWeight
from fuseline_server.errors import Overloaded, StartupError

FORMAT_1 = Path(__file__).parent / "state_format_1"


@dataclass
class Source:
    tensor: torch.Tensor

    def __post_init__(self):
        self.shape, self.dtype = self.tensor.shape, self.tensor.dtype

    def rows(self, start, stop):
        return self.tensor[start:stop]


def spec(name="fc", value=1.0, shape=(3, 5), **more):
    return LayerSpec(name, Source(torch.full(shape, value)), **more)


def stored(path):
    return {layer.name: layer.weight.rows(0, 1)[0, 0].item() for layer in StateFolder.read(path)}


@pytest.fixture
def state(tmp_path):
    with closing(StateFolder(tmp_path / "new" / "state")) as folder:
        yield folder


@contextmanager
def room_for(size):
    """Past this size a write fails, as on a full disk. Python ignores the signal that comes with it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("shape", [(1, 1), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_layer_comes_back_with_its_version(state, dtype, shape):
    weight = torch.randn(shape[::-1], dtype=dtype).T
    vectors = {"weight": torch.randn(shape[0]).half(), "größe": torch.randn(shape[0])}
    saved = LayerSpec("fc", Source(weight), torch.tensor(-torch.inf), vectors, "y * weight + größe", "fast")
    state.save(saved)

    (loaded,) = state.load()
    assert (loaded.origin, loaded.epilogue, loaded.precision) == (Origin.UPLOAD, saved.epilogue, "fast")
    assert VersionedWeight(loaded).version() == VersionedWeight(saved).version()
    tensors = safetensors.torch.load_file(state.path / file_name("fc"))
    assert set(tensors) == {"weight", "bias", "vectors.weight", "vectors.größe"}
    assert torch.equal(tensors["weight"], weight.float() if dtype == torch.float64 else weight)


def test_format_1_stays_readable():
    (layer,) = StateFolder.read(FORMAT_1)
    assert (layer.name, layer.epilogue, layer.precision) == ("block.0/fc", "relu(y) * scale", "high")
    assert layer.weight.dtype == torch.bfloat16
    assert layer.weight.rows(0, 2).tolist() == [[1, 2, 3], [-4, 5, 0.5]]
    assert layer.bias.tolist() == [0.25, -1]
    assert layer.vectors["scale"].tolist() == [2, 3]


def test_saving_replaces_and_deleting_removes(state):
    for layer in (spec("a"), spec("b", 2.0), spec("a", 3.0)):
        state.save(layer)
    assert stored(state.path) == {"a": 3, "b": 2}
    state.delete("b")
    state.delete("b")
    assert stored(state.path) == {"a": 3}


def test_names_neither_leave_the_folder_nor_collide():
    names = [
        "fc",
        "FC",
        "a/b",
        "a_b",
        "../up",
        "/etc/x",
        "..",
        ".lock",
        "a\0b",
        "n" * 200,
        "n" * 199,
        "é" * 300,
    ]
    files = [file_name(name) for name in names]
    assert len({file.casefold() for file in files}) == len(names)
    assert all(Path(file).name == file and file[0] != "." and len(file.encode()) < 255 for file in files)


def test_a_full_disk_changes_nothing(state):
    state.save(spec())
    before = sorted(state.path.iterdir())
    with room_for(10_000), pytest.raises(Overloaded, match=r"disk .* is full") as caught:
        state.save(spec(value=2.0, shape=(100, 100)))
    assert str(state.path) not in str(caught.value)
    assert sorted(state.path.iterdir()) == before
    assert stored(state.path) == {"fc": 1}


def test_one_folder_has_one_server_but_can_be_checked(state):
    state.save(spec())
    (writing := state.path / "tmp1234.fuseline-partial").write_bytes(b"half")
    (notes := state.path / "notes.txt").write_text("someone else's")
    with pytest.raises(StartupError, match="in use by another server"):
        StateFolder(state.path)
    assert stored(state.path) == {"fc": 1}
    assert writing.exists()

    state.close()
    StateFolder(state.path).close()
    assert not writing.exists()
    assert notes.exists()


def test_reading_an_absent_folder_creates_nothing(tmp_path):
    assert StateFolder.read(tmp_path / "absent") == []
    assert not any(tmp_path.iterdir())


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="cannot be used: Not a directory"):
        StateFolder(tmp_path / "file")


def test_an_upload_that_a_file_would_hide_is_refused(state):
    state.save(spec())
    with pytest.raises(StartupError, match=f"'fc' .* also uploaded.*{file_name('fc')}"):
        state.load(reserved={"fc"})


def newer(path):
    path.write_bytes(
        path.read_bytes().replace(*(json.dumps({"fuseline_format": n})[1:-1].encode() for n in "12"))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (newer, "has state format 2, and this release reads format 1"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: shutil.copy(path, path.with_name("copy.safetensors")), "must be called"),
        (
            lambda path: safetensors.torch.save_file({"weight": torch.ones(1, 1)}, path),
            "is not an uploaded layer",
        ),
    ],
)
def test_a_file_that_cannot_be_trusted_stops_the_start_and_is_kept(state, change, message):
    state.save(spec())
    change(state.path / file_name("fc"))
    before = {path: path.read_bytes() for path in state.path.iterdir()}
    with pytest.raises(StartupError, match=message):
        state.load()
    assert {path: path.read_bytes() for path in state.path.iterdir()} == before
