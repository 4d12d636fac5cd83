"""The RPCs that list and change layers, and that describe the server."""

from collections.abc import Callable
from typing import Any

from fuseline import __version__, codec
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_kernels import MAX_TOP_K
from fuseline_server.engine.plans import MAX_CHAIN_LAYERS, TORCH_DTYPES
from fuseline_server.engine.registry import ResidentLayer
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.intake import Intake
from fuseline_server.transports.rpc import Rpc, handler
from fuseline_server.transports.upload import Uploads

_DATA_TYPES = {TORCH_DTYPES[dtype]: code for dtype, code in codec.FLOAT_TYPES.items()}


class ManagementTransport:
    def __init__(
        self, backend: Backend, intake: Intake, offer_ticket: Callable[[], tuple[str, bytes]] | None
    ) -> None:
        self._backend = backend
        self._library = backend.engine.library
        self._intake = intake
        self._offer_ticket = offer_ticket
        self._uploads = Uploads(backend)

    def handlers(self) -> dict[str, Any]:
        methods = (
            ("PutLayer", self._put_layer, True),
            ("DeleteLayer", self._delete_layer, True),
            ("ListLayers", self._list_layers, False),
            ("ServerInfo", self._server_info, False),
        )
        return {name: handler(self._backend, name, call, writes=writes) for name, call, writes in methods}

    async def _put_layer(self, rpc: Rpc) -> pb.PutLayerResponse:
        return pb.PutLayerResponse(layer=_describe(await self._uploads.receive(rpc)))

    async def _delete_layer(self, rpc: Rpc) -> pb.DeleteLayerResponse:
        rpc.layer = (await self._intake.read(rpc, pb.DeleteLayerRequest)).name
        await self._library.delete(rpc.layer)
        return pb.DeleteLayerResponse()

    async def _list_layers(self, rpc: Rpc) -> pb.ListLayersResponse:
        await self._intake.read(rpc, pb.ListLayersRequest)
        return pb.ListLayersResponse(layers=[_describe(layer) for layer in self._library.layers()])

    async def _server_info(self, rpc: Rpc) -> pb.ServerInfoResponse:
        request = await self._intake.read(rpc, pb.ServerInfoRequest)
        settings, device = self._backend.settings, self._backend.engine.device
        response = pb.ServerInfoResponse(
            version=__version__,
            server_id=self._backend.server_id,
            device=str(device.torch_device),
            device_name=device.name,
            kernel_path=device.kernel_path,
            writable=self._backend.access.writable,
            limits=pb.Limits(
                max_message_bytes=settings.max_message_bytes,
                max_queue_bytes=settings.max_queue_bytes,
                max_queue_calls=settings.max_queue_calls,
                max_top_k=MAX_TOP_K,
                max_chain_layers=MAX_CHAIN_LAYERS,
                max_shared_bytes=settings.max_shared_memory_bytes,
            ),
        )
        if request.want_ticket and self._offer_ticket is not None:
            response.socket_path, response.ticket = self._offer_ticket()
        return response


def _describe(layer: ResidentLayer) -> pb.Layer:
    module = layer.module
    return pb.Layer(
        name=layer.name,
        version=layer.version,
        in_features=module.in_features,
        out_features=module.out_features,
        dtype=_DATA_TYPES[module.dtype],
        epilogue=module.epilogue,
        precision=pb.PRECISION_FAST if module.precision == "fast" else pb.PRECISION_HIGH,
        resident_bytes=module.resident_bytes,
        origin=layer.origin.value,
    )
