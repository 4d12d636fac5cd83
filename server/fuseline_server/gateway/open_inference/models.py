"""Layers as the protocol's models: their names, versions and descriptions."""

from collections.abc import Sequence

from fuseline.open_inference.v2 import open_inference_pb2 as pb
from fuseline_server.errors import InvalidRequest, LayerNotFound, LimitExceeded
from fuseline_server.gateway.catalog import Catalog
from fuseline_server.models.model import ModelInfo
from fuseline_server.models.plan import MAX_CHAIN_LAYERS

INPUT, OUTPUT = "x", "y"
PLATFORM = "fuseline"

# Joins the names of a chain, and its versions. No layer's name can hold it.
JOINT = "+"
# Triton numbers versions, and many of its clients ask for "1" in order to get the only one.
_CURRENT_VERSION = ("", "1")


def split_name(name: str) -> tuple[str, ...]:
    return tuple(name.split(JOINT, MAX_CHAIN_LAYERS))


def find(catalog: Catalog, name: str, version: str) -> list[ModelInfo]:
    """The layers of a model, at the version asked for."""
    names = split_name(name)
    versions = () if version in _CURRENT_VERSION else split_name(version)
    if len(names) > MAX_CHAIN_LAYERS:
        raise LimitExceeded(f"a chain holds at most {MAX_CHAIN_LAYERS} layers, got more")
    if len(versions) not in (0, len(names)):
        raise InvalidRequest(
            f"expected one version for each of {len(names)} layer(s), joined by {JOINT}; got {len(versions)}"
        )
    if not names[0]:
        raise LayerNotFound("no layer is named ''")
    return catalog.find(names, versions)


def metadata(name: str, layers: Sequence[ModelInfo]) -> pb.ModelMetadataResponse:
    return pb.ModelMetadataResponse(
        name=name,
        versions=[JOINT.join(layer.version for layer in layers)],
        platform=PLATFORM,
        inputs=[pb.TensorMetadata(name=INPUT, datatype="FP32", shape=(-1, layers[0].in_features))],
        outputs=[pb.TensorMetadata(name=OUTPUT, datatype="FP32", shape=(-1, layers[-1].out_features))],
    )


def config(name: str, layers: Sequence[ModelInfo], tensor_bytes: int) -> pb.ModelConfig:
    """`tensor_bytes` is the largest tensor that a message can carry."""
    inputs, outputs = layers[0].in_features, layers[-1].out_features
    return pb.ModelConfig(
        name=name,
        platform=PLATFORM,
        # Zero would mean that the model has no batch axis.
        max_batch_size=max(1, tensor_bytes // (4 * max(inputs, outputs))),
        input=[pb.ModelInput(name=INPUT, data_type=pb.DATA_TYPE_FP32, dims=[inputs])],
        output=[pb.ModelOutput(name=OUTPUT, data_type=pb.DATA_TYPE_FP32, dims=[outputs])],
    )
