"""Replicas of one small matrix, and callers that check every answer while something happens to them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from safetensors.numpy import save_file

from tests.harness import Server, wait_until

FEATURES = 64
# One matrix under two names, so that the metrics tell small calls from chunked ones.
ROWS = {"small": 1, "chunked": 4096}
# Small integers, so that every device's answer is exact and can be compared for equality.
WEIGHT = np.random.default_rng(0).integers(-8, 9, (FEATURES, FEATURES)).astype(np.float32)

_CALLERS = ("small", "small", "small", "chunked", "chunked")
_MOST_CALLS = 1_000_000


def start_replica(folder, *flags, weight=WEIGHT, ready=True):
    path = folder / "layers.safetensors"
    save_file({f"{name}.weight": weight for name in ROWS}, path)
    # With this limit a chunked call, of a megabyte, is eight chunks.
    flags = ["--max-message-bytes", "256KiB", "--drain-delay", 1, *flags]
    return Server(path, *flags, env={"OMP_NUM_THREADS": "1"}, ready=ready)


def calls_served(servers):
    """By server and then by layer. A chunk counts as its share of a call."""
    return np.array(
        [
            [s.metric("fuseline_batch_rows_sum", layer=name) / rows for name, rows in ROWS.items()]
            for s in servers
        ]
    )


class Load:
    """Each call has its own input, and its whole answer must come from one of `weights`. None may fail."""

    def __init__(self, client, weights=(WEIGHT,)):
        self._client, self._weights = client, weights
        self._stop = threading.Event()
        self._answers = np.zeros(len(_CALLERS), int)
        self._pool = ThreadPoolExecutor(len(_CALLERS))

    def __enter__(self):
        self._callers = [self._pool.submit(self._call, *caller) for caller in enumerate(_CALLERS)]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for caller in self._callers:
            caller.result()

    def until(self, condition, what, seconds=60):
        """Wait for the condition, and then for every caller to have some more answers."""
        self._wait(condition, what, seconds)
        goal = self._answers + 5
        self._wait(lambda: (self._answers >= goal).all(), f"answers after {what}", seconds)

    def until_all_serve(self, servers, seconds=60):
        before = calls_served(servers)
        self.until(
            lambda: (calls_served(servers) > before).all(), "calls of both sizes to each replica", seconds
        )

    def _wait(self, condition, what, seconds):
        wait_until(lambda: any(caller.done() for caller in self._callers) or condition(), seconds, what)
        for caller in self._callers:
            assert not caller.done(), caller.result()

    def _call(self, number, layer):
        random = np.random.default_rng(number)
        while not self._stop.is_set() and self._answers[number] < _MOST_CALLS:
            x = random.integers(-8, 9, (ROWS[layer], FEATURES)).astype(np.float32)
            y = self._client.dense(layer, x)
            # einsum, because BLAS's threads would spin on the cores that the replicas need.
            assert any(np.array_equal(y, np.einsum("ri,oi->ro", x, weight)) for weight in self._weights)
            self._answers[number] += 1
