"""Adds, replaces and deletes layers while calls go on."""

import asyncio
import gc
import logging
import weakref
from collections.abc import Coroutine
from typing import Protocol

from fuseline_server.engine.loader import Loader
from fuseline_server.engine.plans import Planner
from fuseline_server.engine.registry import Registry, ResidentLayer
from fuseline_server.engine.spool import Spool
from fuseline_server.errors import LayerExists, LayerReadOnly, LimitExceeded, Overloaded
from fuseline_server.layers import LayerSpec, Origin, check_name
from fuseline_server.metrics import Metrics

logger = logging.getLogger(__name__)

MAX_LAYERS = 4096
_RELEASE_POLL_SECONDS = 0.1


class Store(Protocol):
    """Where uploads outlive the process. Each call blocks, and takes effect wholly or not at all."""

    def save(self, spec: LayerSpec) -> None: ...

    def delete(self, name: str) -> None: ...


class Library:
    def __init__(
        self, registry: Registry, planner: Planner, loader: Loader, metrics: Metrics, memory: int
    ) -> None:
        self.store: Store | None = None
        self._registry = registry
        self._planner = planner
        self._loader = loader
        self._metrics = metrics
        self._memory = memory
        self._writing = asyncio.Lock()
        self._releases: set[asyncio.Task[None]] = set()

    def layers(self) -> list[ResidentLayer]:
        return self._registry.layers()

    def find(self, name: str, version: str = "") -> ResidentLayer:
        return self._registry.find(name, version)

    async def load(self, spec: LayerSpec) -> ResidentLayer:
        """Serve a layer that is already on disk."""
        layer = await self._loader.prepare(spec)
        self._publish(layer)
        return layer

    async def trim(self) -> None:
        await self._loader.trim()

    def check_put(self, name: str, replace: bool, resident_bytes: int = 0) -> None:
        """Refuse what can be refused before an upload's bytes have come."""
        check_name(name)
        if resident_bytes > self._memory:
            raise LimitExceeded(
                f"layer '{name}' would take {resident_bytes} bytes, but the device's memory is {self._memory}"
            )
        old = self._registry.get(name)
        if old is None:
            if len(self._registry) >= MAX_LAYERS:
                raise Overloaded(f"the server already has its limit of {MAX_LAYERS} layers")
        elif not replace:
            raise LayerExists(f"layer '{name}' already exists; set replace to swap it")
        else:
            _check_writable(old)

    async def open(self, spool: Spool) -> None:
        await self._loader.open(spool)

    def discard(self, spool: Spool) -> None:
        """Give back what an upload waited in, in the background."""

        async def close() -> None:
            # Deleting a large file takes a while.
            await asyncio.to_thread(spool.close)
            if spool.borrowed:
                await self._loader.trim()

        self._in_background(close())

    async def put(self, spec: LayerSpec, replace: bool) -> ResidentLayer:
        """Until the new layer is prepared and stored, the old one serves; any failure leaves it so."""
        async with self._writing:
            self.check_put(spec.name, replace)
            try:
                layer = await self._loader.prepare(spec)
                old = self._watch(spec.name)
                await _uninterrupted(self._commit_put(spec, layer))
            except BaseException:
                self._in_background(self._trim_after_failure())
                raise
            await self._release(old)
            return layer

    async def delete(self, name: str) -> None:
        async with self._writing:
            _check_writable(self._registry.find(name))
            old = self._watch(name)
            await _uninterrupted(self._commit_delete(name))
            await self._release(old)

    async def _commit_put(self, spec: LayerSpec, layer: ResidentLayer) -> None:
        if self.store is not None:
            await asyncio.to_thread(self.store.save, spec)
        event = "layer replaced" if self._registry.get(layer.name) else "layer added"
        self._publish(layer)
        module = layer.module
        logger.info(
            event,
            extra={
                "layer": layer.name,
                "version": layer.version,
                "shape": f"{module.out_features}x{module.in_features}",
                "dtype": str(module.dtype).removeprefix("torch."),
                "epilogue": module.epilogue,
                "bytes": module.resident_bytes,
            },
        )

    async def _commit_delete(self, name: str) -> None:
        if self.store is not None:
            await asyncio.to_thread(self.store.delete, name)
        self._registry.remove(name)
        self._planner.forget()
        self._metrics.remove_layer(name)
        logger.info("layer deleted", extra={"layer": name})

    def _publish(self, layer: ResidentLayer) -> None:
        self._registry.put(layer)
        self._planner.forget()
        self._metrics.add_layer(layer.name, layer.version, layer.module.resident_bytes)

    def _watch(self, name: str) -> weakref.ref[ResidentLayer] | None:
        layer = self._registry.get(name)
        return None if layer is None else weakref.ref(layer)

    async def _release(self, old: weakref.ref[ResidentLayer] | None) -> None:
        if old is not None and old() is not None:
            self._in_background(self._trim_once_unused(old))
        await self._loader.trim()

    async def _trim_once_unused(self, old: weakref.ref[ResidentLayer]) -> None:
        while old() is not None:
            await asyncio.sleep(_RELEASE_POLL_SECONDS)
            if self._registry.expire():
                self._planner.forget()
        await self._loader.trim()

    async def _trim_after_failure(self) -> None:
        # The error's traceback holds the unused layer until the caller has been answered, in a cycle.
        await asyncio.sleep(_RELEASE_POLL_SECONDS)
        gc.collect()
        await self._loader.trim()

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)


def _check_writable(layer: ResidentLayer) -> None:
    if layer.origin is not Origin.UPLOAD:
        raise LayerReadOnly(
            f"layer '{layer.name}' comes from the server's {layer.origin.value}, "
            "so it cannot be replaced or deleted over RPC"
        )


async def _uninterrupted(commit: Coroutine[None, None, None]) -> None:
    """Finish even if the caller leaves, or the store and the registry would disagree."""
    task = asyncio.create_task(commit)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
