from pathlib import Path

import numpy as np
import pytest
import torch
from grpc_reflection.v1alpha import reflection_pb2

from fuseline import _codec as codec
from fuseline.v1 import fuseline_pb2 as pb
from tests.harness import wait_until
from tests.server.stubs import Stubs, dense_request, integers, refused, unique_name

W, B = integers(5, 8), integers(5)


@pytest.fixture(scope="module")
def fc(server):
    with Stubs(server.address) as stubs:
        return stubs.new_layer(W, B, epilogue="relu(y) / 2")


def expected(x):
    return np.maximum(x.astype(np.float32) @ W.T + B, 0) / 2


@pytest.mark.parametrize("shape", [(8,), (1, 8), (19, 8), (111, 8), (2, 3, 8), (0, 8), (3, 0, 8)])
def test_dense_keeps_the_leading_axes(stubs, fc, shape):
    x = integers(*shape)
    np.testing.assert_array_equal(stubs.dense(fc, x), expected(x), strict=True)


@pytest.mark.parametrize("shape", [(8,), (8, 1)])
def test_matvec_leaves_out_bias_and_epilogue(stubs, fc, shape):
    v = integers(*shape)
    np.testing.assert_array_equal(stubs.matvec(fc, v), W @ v, strict=True)


@pytest.mark.parametrize("sent", codec.FLOAT_TYPES)
@pytest.mark.parametrize("asked", [None, *codec.FLOAT_TYPES])
def test_the_output_has_the_inputs_dtype_unless_another_is_asked(stubs, fc, sent, asked):
    x = integers(3, 8, dtype=sent)
    y = stubs.dense(fc, x, output_dtype=codec.FLOAT_TYPES.get(asked))
    assert y.dtype == (sent if asked is None else asked)
    np.testing.assert_array_equal(y.astype(np.float32), expected(x))


def test_a_chain_keeps_float32_between_its_layers(stubs):
    up = stubs.new_layer(np.float32([[2.0**20]]))
    down = stubs.new_layer(np.float32([[2.0**-20]]))
    assert stubs.dense([up, down], np.float16([[3]])).tolist() == [[3]]


@pytest.mark.parametrize("rows", [0, 4, 100])
def test_top_k_is_descending_with_ties_to_the_lower_index(stubs, fc, rows):
    x = integers(rows, 8)
    values, indices = stubs.top_k(fc, x, 3)
    order = np.argsort(-expected(x), axis=1, kind="stable")[:, :3]
    np.testing.assert_array_equal(indices, order, strict=True)
    np.testing.assert_array_equal(values, np.take_along_axis(expected(x), order, 1), strict=True)


def test_numbers_are_answered_with_numbers(stubs, fc):
    request = pb.DenseLayerRequest(layer=fc, input=pb.Tensor(values=range(8)))
    response = stubs.rpc.DenseLayer(request)
    assert not response.output.data
    assert list(response.output.values) == expected(np.arange(8)).tolist()


def test_numbers_have_a_limit(stubs, fc):
    tensor = pb.Tensor(values=[0.0] * (1 << 16))
    request = pb.DenseLayerRequest(layer=fc, input=tensor).SerializeToString()
    # Protobuf merges messages that follow one another.
    with refused("RESOURCE_EXHAUSTED", "at most 4194304 values", "data"):
        stubs.channel.unary_unary("/fuseline.v1.Fuseline/DenseLayer")(request * 65)


def test_a_reply_gives_its_versions_and_times(stubs, fc):
    response = stubs.rpc.DenseLayer(dense_request(fc, integers(2, 8)))
    assert list(response.versions) == [stubs.layers()[fc].version]
    assert response.queue_seconds > 0
    assert response.compute_seconds > 0


def test_a_request_larger_than_a_batch_comes_back_whole(stubs):
    weight, x = integers(4096, 16), integers(2500, 16)
    np.testing.assert_array_equal(stubs.dense(stubs.new_layer(weight), x), x @ weight.T)


BAD_TENSORS = {
    "(..., 8), got (2, 7)": codec.encode(integers(2, 7)),
    "got (0, 7)": codec.encode(integers(0, 7)),
    "got (8, 0)": codec.encode(integers(8, 0)),
    "got ()": codec.encode(np.float32(1).reshape(())),
    "got int64": codec.encode(integers(2, 8, dtype=np.int64)),
    "unknown number 99": pb.Tensor(dtype=99, shape=[8], data=bytes(32)),
    "expected 64 bytes": pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, shape=[2, 8], data=bytes(63)),
    "negative": pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, shape=[-1, 8], data=bytes(32)),
    "got 32": pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, shape=[2**40, 8], data=bytes(32)),
    "too large": pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, shape=[2**62, 0, 8]),
    "got none": None,
}


@pytest.mark.parametrize("cause", BAD_TENSORS)
def test_a_bad_input_names_its_cause_and_the_next_call_works(stubs, fc, cause):
    with refused("INVALID_ARGUMENT", cause):
        stubs.rpc.DenseLayer(pb.DenseLayerRequest(layer=fc, input=BAD_TENSORS[cause]))
    np.testing.assert_array_equal(stubs.dense(fc, integers(8)), expected(integers(8)))


def test_bad_requests_name_their_cause(stubs, fc):
    x = integers(8)
    with refused("NOT_FOUND", "'absent'"):
        stubs.dense([fc, "absent"], x)
    with refused("NOT_FOUND", "\\n"):
        stubs.dense("\n" + "é" * 100_000, x)
    with refused("INVALID_ARGUMENT", "name of a layer"):
        stubs.dense("", x)
    with refused("INVALID_ARGUMENT", "gives 5 features", "expects 8"):
        stubs.dense([fc, fc], x)
    with refused("RESOURCE_EXHAUSTED", "at most 16 layers"):
        stubs.dense([fc] * 17, x)
    with refused("INVALID_ARGUMENT", "(8,) or (8, 1)", "(8, 2)"):
        stubs.matvec(fc, integers(8, 2))
    with refused("INVALID_ARGUMENT", "output", "int64"):
        stubs.dense(fc, x, output_dtype=pb.DATA_TYPE_INT64)
    for k in (-1, 0, 6):
        with refused("INVALID_ARGUMENT", "from 1 to 5", f"got {k}"):
            stubs.top_k(fc, x, k)
    with refused("INVALID_ARGUMENT", "not a valid DenseLayerRequest"):
        stubs.channel.unary_unary("/fuseline.v1.Fuseline/DenseLayer")(b"\xff\xff\xff")


def test_k_has_a_limit(stubs):
    limit = stubs.info().limits.max_top_k
    with refused("RESOURCE_EXHAUSTED", str(limit)):
        stubs.top_k(stubs.new_layer(integers(limit + 1, 1)), integers(1), limit + 1)


def test_a_call_can_insist_on_a_version(stubs):
    name, x = unique_name(), integers(8)
    old = stubs.put(name, W).version
    np.testing.assert_array_equal(stubs.dense(name, x, versions=[old]), W @ x)
    new = stubs.put(name, -W, replace=True).version
    with refused("FAILED_PRECONDITION", old, new):
        stubs.dense(name, x, versions=[old])
    with refused("INVALID_ARGUMENT", "versions"):
        stubs.dense(name, x, versions=[new, new])
    np.testing.assert_array_equal(stubs.dense(name, x, versions=[""]), -W @ x)


def test_the_server_says_where_it_runs(server, stubs):
    info, on_cpu = stubs.info(), not torch.cuda.is_available()
    assert info.device == ("cpu" if on_cpu else "cuda:0")
    assert (info.kernel_path == "cpu") == on_cpu
    assert ("serving on the CPU" in server.log) == on_cpu
    assert server.metric("fuseline_serving_on_cpu") == on_cpu
    assert server.metric("fuseline_server_info", device=info.device, kernel_path=info.kernel_path) == 1
    assert info.writable
    assert stubs.health() == "SERVING"


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_describes_the_service(stubs, version):
    request, response = reflection_pb2.ServerReflectionRequest, reflection_pb2.ServerReflectionResponse
    path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    reflect = stubs.channel.stream_stream(path, request.SerializeToString, response.FromString)
    listed, found = reflect(
        iter([request(list_services=""), request(file_containing_symbol="fuseline.v1.Fuseline")])
    )
    names = {service.name for service in listed.list_services_response.service}
    assert {"fuseline.v1.Fuseline", "grpc.health.v1.Health"} <= names
    assert b"DenseLayerRequest" in found.file_descriptor_response.file_descriptor_proto[0]


def test_the_pinned_memory_of_a_large_call_is_given_back(server, stubs):
    def largest_pool_region():
        lines = Path(f"/proc/{server.pid}/maps").read_text().splitlines()
        ranges = (line.split()[0].split("-") for line in lines if "memfd:pool" in line)
        return max((int(stop, 16) - int(start, 16) for start, stop in ranges), default=0)

    x = np.ones((10_000, 2048), np.float32)
    assert (stubs.dense(stubs.new_layer(x[:1]), x) == 2048).all()
    assert largest_pool_region() >= x.nbytes
    wait_until(lambda: largest_pool_region() < x.nbytes, what="the pool to shrink")
