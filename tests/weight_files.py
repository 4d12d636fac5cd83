"""Weight files for tests, each written by its format's own library."""

import json

import ml_dtypes
import numpy as np
import safetensors.numpy
import torch

from tests import needs


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def as_torch(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def save(path, tensors):
    """Write `tensors` in the format that the path's name asks for, and return the path."""
    array = next(iter(tensors.values()), None)
    if path.suffix == ".npy":
        np.save(path, array)
    elif path.suffix == ".csv":
        np.savetxt(path, array, delimiter=",")
    elif path.suffix in (".fvecs", ".bvecs"):
        path.write_bytes(b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in array))
    elif path.suffix in (".fbin", ".u8bin", ".i8bin"):
        path.write_bytes(np.array(array.shape, "<u4").tobytes() + array.tobytes())
    elif path.suffix == ".parquet":
        needs.package("pyarrow", "dev")
        from pyarrow import parquet, table

        parquet.write_table(table({name: list(rows) for name, rows in tensors.items()}), path)
    elif path.suffix == ".npz":
        (np.savez_compressed if "compressed" in path.name else np.savez)(path, **tensors)
    elif path.suffix == ".safetensors":
        safetensors.numpy.save_file({name: array.copy() for name, array in tensors.items()}, path)
    else:
        state = {name: as_torch(array) for name, array in tensors.items()}
        torch.save(state, path, _use_new_zipfile_serialization="legacy" not in path.name)
    return path


def save_sharded(folder, tensors, index="model.safetensors.index.json", suffix=".safetensors"):
    """A Hugging Face folder with one tensor a shard, which parts every weight from its bias."""
    folder.mkdir()
    shards = {name: f"model-{number:05}{suffix}" for number, name in enumerate(tensors, 1)}
    for name, shard in shards.items():
        save(folder / shard, {name: tensors[name]})
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder


def gpt2():
    """GPT-2's tensors in small: its Conv1D layers are stored [in, out], and `attn.c_proj` is square."""
    shapes = {
        "wte.weight": (11, 4),
        "wpe.weight": (6, 4),
        "h.0.ln_1.weight": (4,),
        "h.0.ln_1.bias": (4,),
        "h.0.attn.bias": (1, 1, 6, 6),
        "h.0.attn.c_proj.weight": (4, 4),
        "h.0.attn.c_proj.bias": (4,),
        "h.0.mlp.c_fc.weight": (4, 16),
        "h.0.mlp.c_fc.bias": (16,),
        "h.0.mlp.c_proj.weight": (16, 4),
        "h.0.mlp.c_proj.bias": (4,),
    }
    return {
        f"transformer.{name}": random(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())
    }
