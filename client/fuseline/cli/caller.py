"""One caller of the load generator."""

import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline._codec import Array
from fuseline.errors import FuselineError

if TYPE_CHECKING:
    from fuseline.cli.load import Load

# Without a pause, a server that refuses at once would be asked as fast as the loop can spin.
_PAUSE_AFTER_ERROR_SECONDS = 0.01


@dataclass
class Tally:
    bytes_per_call: int
    latencies: "array[float]" = field(default_factory=lambda: array("d"))
    seconds: float = 0.0
    errors: Counter[str] = field(default_factory=Counter)
    wrong: int = 0


class Caller:
    """Sends an input that no other caller has, so that an answer meant for another is seen to be wrong."""

    def __init__(self, client: Any, load: "Load", in_features: int, seed: int) -> None:
        shape = (in_features,) if load.method == "matvec" else (load.rows, in_features)
        x = np.random.default_rng(seed).random(shape, np.float32).astype(load.dtype, copy=False)
        if load.in_place:
            x, values = client.empty(x.shape, x.dtype), x
            x[...] = values
        self._options: dict[str, Array] = {}
        self._call = self._bind(client, load, x)
        self._expected = [np.array(part) for part in self._call()]
        if load.in_place and load.method != "top-k":
            self._options["out"] = client.empty(self._expected[0].shape, self._expected[0].dtype)
        self._bytes_per_call = x.nbytes + sum(part.nbytes for part in self._expected)

    def run(self, measured: float, end: float, stop: threading.Event) -> Tally:
        """Call until `end`, and at least once from `measured` on."""
        tally = Tally(self._bytes_per_call)
        first = None
        while not stop.is_set():
            if "out" in self._options:
                self._options["out"][..., 0] = np.nan  # The last answer must not pass for the next.
            began = time.monotonic()
            if first is None and began >= measured:
                first = began
            elif first is not None and began >= end:
                tally.seconds = began - first
                break
            try:
                answer = self._call()
            except FuselineError as error:
                tally.errors[error.code.name] += 1
                stop.wait(_PAUSE_AFTER_ERROR_SECONDS)
                continue
            if first is not None:
                tally.latencies.append(time.monotonic() - began)
            tally.wrong += not all(map(_same_bits, answer, self._expected))
        return tally

    def _bind(self, client: Any, load: "Load", x: Array) -> Callable[[], tuple[Array, ...]]:
        layers = load.layers[0] if len(load.layers) == 1 else list(load.layers)
        if load.method == "top-k":
            return lambda: tuple(client.top_k(layers, x, load.k))
        method = getattr(client, load.method)
        return lambda: (method(layers, x, **self._options),)


def _same_bits(one: Array, other: Array) -> bool:
    bits = f"u{one.itemsize}"
    return np.array_equal(one.view(bits), other.view(bits))
