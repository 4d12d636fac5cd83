"""NVIDIA's client, as its users call it."""

import contextlib
import queue

import pytest

from tests import needs

needs.package("tritonclient", "dev")

import tritonclient.grpc as triton  # noqa: E402
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402


def inputs(x, name="x"):
    return [triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)]


@contextlib.contextmanager
def refused(code, phrase):
    with pytest.raises(InferenceServerException) as caught:
        yield
    assert (caught.value.status(), phrase in caught.value.message()) == (f"StatusCode.{code}", True), (
        caught.value
    )


class Stream:
    """An open ModelStreamInfer, whose results and errors can be waited for."""

    def __init__(self, address, **options):
        self.client = triton.InferenceServerClient(address)
        self._outcomes = queue.SimpleQueue()
        self.client.start_stream(lambda result, error: self._outcomes.put(error or result), **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_stream(cancel_requests=True)
        self.client.close()

    def send(self, model, x, **options):
        self.client.async_stream_infer(model, inputs(x), **options)

    def receive(self):
        return self._outcomes.get(timeout=60)
