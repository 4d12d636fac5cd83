"""A user's program: `caller.py ADDRESS CLASS TRANSPORT` runs every check, and prints the outcomes as JSON.

It runs under each release's client as well as this checkout's, so it may use only what the oldest one made
public, and nothing from `tests`. All values are small whole numbers, which every device sums exactly.
"""

import asyncio
import contextlib
import json
import sys
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import ml_dtypes
import numpy as np

import fuseline

DTYPES = (np.float32, np.float16, ml_dtypes.bfloat16)
# At 256 float32 columns these are 1 KiB, 600 KiB and 39 MiB: the last has more chunks than are sent at once.
SMALL, MEDIUM, LARGE = 1, 600, 40_001
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def whole(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape, np.int8).astype(np.float32)


def same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (actual.dtype, actual.shape)
    assert np.array_equal(actual, expected), f"{np.sum(actual != expected)} of {actual.size} values differ"


def same_ranking(actual, scores, k):
    indices = np.argsort(-scores, kind="stable")[..., :k]
    same(actual[0], np.take_along_axis(scores, indices, -1))
    same(actual[1], indices)


@contextlib.contextmanager
def raises(kind, code):
    try:
        yield
    except kind as error:
        raised = error.code
    else:
        raised = None
    assert raised == grpc.StatusCode[code], f"expected {kind.__name__} with {code}, got {raised}"


def is_shared(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        start, stop = (int(address, 16) for address in span.split("-"))
        if start <= array.ctypes.data < stop:
            return permissions.endswith("s")
    return False


def put_dense(client, name, outputs=32, inputs=256):
    """Upload a layer, and return the function that it should compute."""
    weight, bias = whole(outputs, inputs), whole(outputs)
    client.put_layer(name, weight, bias, "2 * relu(y)")
    return lambda x: 2 * np.maximum(x @ weight.T + bias, 0)


@check
def server_info_and_health(client, name):
    info = client.server_info()
    assert client.health()
    assert info.writable
    assert all((info.version, info.server_id, info.device, info.device_name, info.kernel_path))
    assert info.limits["max_message_bytes"] == 512 << 20


@check
def small_calls(client, name):
    layer = put_dense(client, name)
    for shape in ((256,), (SMALL, 256), (2, 3, 256), (0, 256)):
        same(client.dense(name, whole(*shape)), layer(whole(*shape)))


@check
def medium_calls(client, name):
    layer = put_dense(client, name)
    # The first two lie on either side of 64 KiB, where the released client changes how it sends a call.
    for rows in (64, 65, MEDIUM):
        same(client.dense(name, whole(rows, 256)), layer(whole(rows, 256)))


@check
def many_chunks_of_input(client, name):
    layer, x = put_dense(client, name), whole(LARGE, 256)
    same(client.dense(name, x), layer(x))


@check
def many_chunks_of_output(client, name):
    layer, x = put_dense(client, name, 1024, 8), whole(LARGE // 4, 8)
    same(client.dense(name, x), layer(x))


@check
def dtypes(client, name):
    layer = put_dense(client, name)
    for x in (whole(SMALL, 256), whole(MEDIUM, 256)):
        for dtype in DTYPES:
            same(client.dense(name, x.astype(dtype)), layer(x).astype(dtype))
            same(client.dense(name, x, dtype=dtype), layer(x).astype(dtype))


@check
def matvec(client, name):
    weight = whole(32, 256)
    client.put_layer(name, weight, whole(32), "relu(y)")
    for v in (whole(256), whole(256, 1)):
        same(client.matvec(name, v), weight @ v)


@check
def matvec_of_a_wide_row(client, name):
    """A lone row above 1.5 MiB is sent in pieces, and these weights take several messages."""
    weight, v = whole(3, 600_001), whole(600_001)
    client.put_layer(name, weight)
    for _ in range(2):  # a client knows the layer's shape only from its second call on
        same(client.matvec(name, v), weight @ v)


@check
def top_k(client, name):
    layer = put_dense(client, name)
    for rows in (SMALL, MEDIUM, LARGE // 4):
        x = whole(rows, 256)
        same_ranking(client.top_k(name, x, 5), layer(x), 5)


@check
def chains(client, name):
    names = [f"{name}/up", f"{name}/down"]
    up, down = put_dense(client, names[0], 64, 256), put_dense(client, names[1], 16, 64)
    for rows in (SMALL, MEDIUM, LARGE // 4):
        x = whole(rows, 256)
        same(client.dense(names, x), down(up(x)))
        same_ranking(client.top_k(names, x, 3), down(up(x)), 3)


@check
def buffers_in_place(client, name):
    layer, rows = put_dense(client, name), LARGE // 4
    x, out = client.empty((rows, 256)), client.empty((rows, 32), "float32")
    # An ordinary array would give the same answers, so they alone cannot show that memory is shared.
    assert is_shared(x) == is_shared(out) == (client.transport == "shm")
    x[:] = whole(rows, 256)
    assert client.dense(name, x, out=out) is out
    same(out, layer(x))

    out[:] = -1
    client.dense(name, x[5:1005], out=out[7:1007])
    same(out[7:1007], layer(x[5:1005]))
    assert (out[:7] == -1).all()
    assert (out[1007:] == -1).all()


@check
def many_threads(client, name):
    layer = put_dense(client, name)

    def call_repeatedly(thread):
        for turn in range(20):
            x = whole(MEDIUM if turn == thread else 1 + thread % 3, 256, seed=100 * thread + turn)
            same(client.dense(name, x), layer(x))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call_repeatedly, range(16)))


@check
def put_list_and_delete(client, name):
    weight, scale, x = whole(8, 4), whole(8, seed=1), whole(3, 4)
    for dtype, precision in zip(DTYPES, ("fast", "high", "high"), strict=True):
        sent = []
        info = client.put_layer(
            name, weight.astype(dtype), 1, "y * scale", {"scale": scale}, precision, progress=sent.append
        )
        assert (info.name, info.out_features, info.in_features, info.origin) == (name, 8, 4, "upload")
        assert (info.dtype, info.epilogue, info.precision) == (np.dtype(dtype).name, "y * scale", precision)
        assert sum(sent) == weight.astype(dtype).nbytes
        assert info in client.layers()
        same(client.dense(name, x), (x @ weight.T + 1) * scale)

        client.delete_layer(name)
        assert name not in [layer.name for layer in client.layers()]
        with raises(fuseline.LayerNotFoundError, "NOT_FOUND"):
            client.dense(name, x)


@check
def version_change_between_calls(client, name):
    """Another client replaces the layer, so this one has only the server's replies to learn it from."""
    with fuseline.Client(sys.argv[1], transport="grpc") as other:
        for rows in (SMALL, MEDIUM, LARGE // 4):
            x, old = whole(rows, 256), None
            for seed, outputs in enumerate((32, 32, 48)):
                weight = whole(outputs, 256, seed=seed)
                new = other.put_layer(name, weight, replace=True).version
                same(client.dense(name, x), x @ weight.T)
                same(client.dense(name, x, version=new), x @ weight.T)
                if old:
                    with raises(fuseline.FailedPreconditionError, "FAILED_PRECONDITION"):
                        client.dense(name, x, version=old)
                old = new


@check
def typed_errors(client, name):
    layer = put_dense(client, name)
    for rows in (SMALL, MEDIUM, LARGE // 4):
        x = whole(rows, 256)
        with raises(fuseline.LayerNotFoundError, "NOT_FOUND"):
            client.dense(f"{name}/absent", x)
        with raises(fuseline.InvalidArgumentError, "INVALID_ARGUMENT"):
            client.dense(name, x[:, 1:])
        with raises(fuseline.InvalidArgumentError, "INVALID_ARGUMENT"):
            client.dense([name, name], x)
        with raises(fuseline.InvalidArgumentError, "INVALID_ARGUMENT"):
            client.top_k(name, x, 33)
        with raises(fuseline.DeadlineExceededError, "DEADLINE_EXCEEDED"):
            client.dense(name, x, timeout=0)
        same(client.dense(name, x), layer(x))
    with raises(fuseline.LayerExistsError, "ALREADY_EXISTS"):
        client.put_layer(name, whole(2, 2))
    with raises(fuseline.InvalidArgumentError, "INVALID_ARGUMENT"):
        client.put_layer(f"{name}/bad", whole(2, 2), epilogue="softmax(y)")
    with raises(fuseline.LayerNotFoundError, "NOT_FOUND"):
        client.delete_layer(f"{name}/absent")


class Awaited:
    """An `AsyncClient` behind blocking methods. Calls from several threads become tasks of one event loop."""

    def __init__(self, client):
        self._client = client
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def transport(self):
        return self._client.transport

    def __getattr__(self, method):
        def call(*arguments, **options):
            coroutine = getattr(self._client, method)(*arguments, **options)
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

        return call


def main(address, client_class, transport):
    client = getattr(fuseline, client_class)(address, timeout=30, transport=transport)
    if client_class == "AsyncClient":
        client = Awaited(client)
    prefix, failures = uuid.uuid4().hex, {}
    with contextlib.closing(client):
        for name, function in CHECKS.items():
            try:
                function(client, f"{prefix}/{name}")
                assert client.transport == transport
                failures[name] = None
            except Exception:
                failures[name] = traceback.format_exc()
        for layer in client.layers():
            if layer.name.startswith(prefix):
                client.delete_layer(layer.name)
    print(json.dumps({"package": fuseline.__file__, "failures": failures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
