"""The RPCs of the service."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import grpc

from fuseline import __version__
from fuseline.open_inference.v2 import open_inference_pb2 as pb
from fuseline_server.engine.registry import ResidentLayer
from fuseline_server.engine.requests import Operation
from fuseline_server.errors import LayerNotFound, Unavailable, Unsupported, VersionMismatch
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.health import Health
from fuseline_server.transports.intake import Intake
from fuseline_server.transports.open_inference import infer, models, stream
from fuseline_server.transports.rpc import Behaviour, Rpc, handler

SERVICE = "inference.GRPCInferenceService"

_UNSUPPORTED = {
    "ModelStatistics": "statistics are not served here; the server's Prometheus metrics have them",
    "RepositoryModelLoad": "there is no model repository; add a layer with `fuseline put`",
    "RepositoryModelUnload": "there is no model repository; remove a layer with `fuseline delete`",
    "TraceSetting": "tracing is not supported",
    "LogSettings": "the log is set up when the server starts, by --log-level and --log-format",
    **{
        f"{memory}SharedMemory{verb}": infer.NO_SHARED_MEMORY
        for memory in ("System", "Cuda")
        for verb in ("Status", "Register", "Unregister")
    },
}


class OpenInferenceTransport:
    def __init__(self, backend: Backend, intake: Intake, health: Health) -> None:
        self._backend = backend
        self._intake = intake
        self._health = health

    def handlers(self) -> dict[str, Any]:
        backend = self._backend
        behaviours: dict[str, Behaviour] = {
            "ServerMetadata": self._server_metadata,
            "RepositoryIndex": self._repository_index,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            **{name: partial(_refuse, reason) for name, reason in _UNSUPPORTED.items()},
        }
        return {
            "ServerLive": _probe(lambda: not backend.engine.lost.is_set()),
            "ServerReady": _probe(lambda: self._health.serving),
            "ModelInfer": handler(backend, Operation.DENSE, self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(partial(stream.serve, backend)),
            **{name: handler(backend, name, behaviour) for name, behaviour in behaviours.items()},
        }

    async def _infer(self, rpc: Rpc) -> pb.ModelInferResponse:
        return await infer.start(rpc, await self._intake.read(rpc, pb.ModelInferRequest))

    async def _server_metadata(self, _: Rpc) -> pb.ServerMetadataResponse:
        extensions = ("classification", "model_configuration")
        return pb.ServerMetadataResponse(name=models.PLATFORM, version=__version__, extensions=extensions)

    async def _repository_index(self, _: Rpc) -> pb.RepositoryIndexResponse:
        self._backend.engine.check_serving()
        return pb.RepositoryIndexResponse(
            models=[
                pb.ModelIndex(name=layer.name, version=layer.version, state="READY")
                for layer in self._backend.engine.library.layers()
            ]
        )

    async def _model_ready(self, rpc: Rpc) -> pb.Verdict:
        try:
            await self._read_model(rpc)
        except (LayerNotFound, VersionMismatch, Unavailable):
            return pb.Verdict(yes=False)
        return pb.Verdict(yes=self._health.serving)

    async def _model_metadata(self, rpc: Rpc) -> pb.ModelMetadataResponse:
        return models.metadata(*await self._read_model(rpc))

    async def _model_config(self, rpc: Rpc) -> pb.ModelConfigResponse:
        name, layers = await self._read_model(rpc)
        config = models.config(name, layers, infer.max_tensor_bytes(self._backend.settings))
        return pb.ModelConfigResponse(config=config)

    async def _read_model(self, rpc: Rpc) -> tuple[str, list[ResidentLayer]]:
        request = await self._intake.read(rpc, pb.ModelRequest)
        rpc.layer = models.split_name(request.name)[0]
        return request.name, models.find(self._backend.engine.library, request.name, request.version)


async def _refuse(reason: str, _: Rpc) -> NoReturn:
    raise Unsupported(reason)


def _probe(verdict: Callable[[], bool]) -> Any:
    """Like the health service, a probe needs no token and is not counted. Its request is never read."""

    async def answer(*_: object) -> bytes:
        return pb.Verdict(yes=verdict()).SerializeToString()

    return grpc.stream_unary_rpc_method_handler(answer)
