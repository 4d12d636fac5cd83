"""Prepares layers on a thread and stream of its own, so that calls keep their latency."""

import asyncio
import logging
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from fuseline_kernels import FusedLinear, WeightSource
from fuseline_kernels.weights import Weights
from fuseline_server.allocator import return_free_pages
from fuseline_server.catalog.spec import LayerSpec
from fuseline_server.catalog.versions import VersionedWeight
from fuseline_server.engine.device import Device, is_out_of_memory
from fuseline_server.engine.incoming_weight import IncomingWeight
from fuseline_server.engine.slots import Slots
from fuseline_server.errors import (
    InternalError,
    InvalidRequest,
    LimitExceeded,
    Overloaded,
    ServerError,
    Unavailable,
)
from fuseline_server.models.layer import Layer
from fuseline_server.models.model import Model

logger = logging.getLogger(__name__)

_STAGED_BYTES = 32 << 20


class Loader:
    def __init__(
        self, device: Device, slots: Slots, on_device_lost: Callable[[BaseException], object]
    ) -> None:
        self._device = device
        self._slots = slots
        self._on_device_lost = on_device_lost
        self._thread = ThreadPoolExecutor(1, "loader", initializer=device.new_stream(0).enter)
        self._incoming: weakref.WeakSet[IncomingWeight] = weakref.WeakSet()

    def check_room(self, spec: LayerSpec, taken: int) -> None:
        """Refuse a layer that cannot fit beside the bytes that are `taken`, from its shape alone."""
        (outputs, inputs), total = spec.weight.shape, self._device.total_memory
        size = self._device.weight_bytes(outputs, inputs, spec.weight.dtype, spec.precision == "fast")
        if size + taken > total:
            raise (LimitExceeded if size > total else Overloaded)(
                f"layer '{spec.name}' would take {size} bytes, but the device's memory is {total}, "
                f"of which layers take {taken}"
            )

    async def open(self, weight: IncomingWeight) -> None:
        """Give an upload a place to wait. If that is the GPU, it is moved when a layer needs the room."""
        self._incoming.add(weight)
        await asyncio.to_thread(weight.open, self._device)

    async def prepare(self, spec: LayerSpec) -> Model:
        outcome = await asyncio.wrap_future(self._thread.submit(self._try_to_prepare, spec, True))
        if isinstance(outcome, Overloaded):
            # Memory is borrowed only to save time, and what was to spare then may have been taken since.
            for weight in list(self._incoming):
                await asyncio.to_thread(weight.leave_gpu)
            await self.trim()
            outcome = await asyncio.wrap_future(self._thread.submit(self._try_to_prepare, spec, False))
        if isinstance(outcome, ServerError):
            raise outcome
        return outcome

    def trim(self) -> asyncio.Future[None]:
        """Give back the memory of layers that have gone, after whatever is being prepared now."""
        return asyncio.wrap_future(self._thread.submit(self._trim))

    def _try_to_prepare(self, spec: LayerSpec, may_borrow: bool) -> Model | ServerError:
        # Errors are returned, not raised: a traceback would keep the half-built layer's memory.
        try:
            return self._prepare(spec, may_borrow)
        except ValueError as error:
            return InvalidRequest(f"layer '{spec.name}': {error}")
        except Exception as error:
            try:
                self._device.synchronize()
            except Exception as sticky:
                self._on_device_lost(sticky)
                return Unavailable("the server has lost its device")
            if is_out_of_memory(error):
                out_features, in_features = spec.weight.shape
                return Overloaded(
                    f"out of memory on {self._device.torch_device} for layer '{spec.name}' "
                    f"({out_features} x {in_features})"
                )
            logger.error("a layer could not be prepared", extra={"layer": spec.name}, exc_info=error)
            return InternalError()

    def _prepare(self, spec: LayerSpec, may_borrow: bool) -> Model:
        device = self._device.torch_device
        weight = VersionedWeight(spec)
        source = self._staged(weight) if may_borrow else weight
        module = FusedLinear(
            source, spec.bias, spec.epilogue, dict(spec.vectors), spec.precision, device=device
        )
        if source is not weight:
            # Or the next layer would be carved from it, and keep all of it.
            del source
            self._device.trim()
        return Layer(spec.name, weight.version(), spec.origin.value, module)

    def _staged(self, weight: WeightSource) -> WeightSource | torch.Tensor:
        """Packing reads a weight twice. If the GPU can spare the room, a large one is fetched only once."""
        weights = Weights(weight)
        size = weights.out_features * weights.in_features * weights.dtype.itemsize
        loan = self._device.borrow(size) if size > _STAGED_BYTES else None
        if loan is None:
            return weight
        staged = loan.view(weights.dtype).view(weights.out_features, weights.in_features)
        for start, block in weights.blocks(staged.device):
            staged[start : start + len(block)] = block
        return staged

    def _trim(self) -> None:
        try:
            self._slots.trim()
        except Exception as error:
            self._on_device_lost(error)
        return_free_pages()
