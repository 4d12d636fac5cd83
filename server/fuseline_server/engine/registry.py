"""Adds, replaces and deletes models while calls go on, and keeps the gateways' catalogs in step."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from fuseline_server.catalog.spec import LayerSpec, Origin
from fuseline_server.catalog.state import StateFolder
from fuseline_server.engine.chunked_calls import ChunkedCalls
from fuseline_server.engine.loader import Loader
from fuseline_server.errors import LayerExists, LayerNotFound, LayerReadOnly, Overloaded
from fuseline_server.models.model import Model, ModelInfo
from fuseline_server.names import quote
from fuseline_server.tasks import in_background, uninterrupted
from fuseline_server.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

MAX_LAYERS = 4096
_MOST_RETIRED = 4
_RELEASE_POLL_SECONDS = 0.1


class Registry:
    def __init__(
        self,
        models: dict[int, Model],
        loader: Loader,
        store: StateFolder | None,
        calls: ChunkedCalls,
        metrics: Metrics,
        broadcast: Callable[..., Awaitable[None]],
    ) -> None:
        """`models` is what runs may name. `broadcast` calls a method of every gateway, and waits for all."""
        self.served: dict[str, ModelInfo] = {}
        self.unnamed: dict[int, ModelInfo] = {}
        """Versions that only the later chunks of a call can have: about to be served, or retired."""
        self._models, self._loader, self._store = models, loader, store
        self._calls, self._metrics, self._broadcast = calls, metrics, broadcast
        self._writing = asyncio.Lock()

    async def load(self, spec: LayerSpec) -> ModelInfo:
        """Serve a layer that is already on disk."""
        model = await self._loader.prepare(spec)
        await self._switch(spec.name, model)
        return model.info

    def check_put(self, spec: LayerSpec, replace: bool) -> None:
        if (name := spec.name) not in self.served:
            if len(self.served) >= MAX_LAYERS:
                raise Overloaded(f"the server already has its limit of {MAX_LAYERS} layers")
        elif not replace:
            raise LayerExists(f"layer '{name}' already exists; set replace to swap it")
        else:
            _check_writable(self.served[name])
        self._loader.check_room(spec, sum(model.info.resident_bytes for model in self._models.values()))

    async def put(self, spec: LayerSpec, replace: bool) -> ModelInfo:
        """Until the new layer is prepared and stored, the old one serves; any failure leaves it so."""
        async with self._changing():
            self.check_put(spec, replace)
            try:
                model = await self._loader.prepare(spec)
                staged = None
                if self._store is not None:
                    # A cancellation that comes before this has ended leaves its file to be swept away.
                    staged = await uninterrupted(asyncio.to_thread(self._store.stage, spec))
                await uninterrupted(self._commit_put(model, staged))
            except BaseException:
                in_background(self._trim_after_failure())
                raise
            await self._loader.trim()
            return model.info

    async def delete(self, name: str) -> None:
        async with self._changing():
            if name not in self.served:
                raise LayerNotFound(f"no layer is named {quote(name)}")
            _check_writable(self.served[name])
            await uninterrupted(self._commit_delete(name))

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        async with self._writing:
            try:
                yield
            finally:
                if self._store is not None:
                    await uninterrupted(asyncio.to_thread(self._store.sweep))

    async def _commit_put(self, model: Model, staged: Path | None) -> None:
        info = model.info
        if self._store is not None:
            await asyncio.to_thread(self._store.commit, info.name, staged)
        event = "layer replaced" if info.name in self.served else "layer added"
        await self._switch(info.name, model)
        fields = {
            "layer": info.name,
            "version": info.version,
            "shape": f"{info.out_features}x{info.in_features}",
        }
        logger.info(
            event,
            extra={**fields, "dtype": info.dtype, "epilogue": info.epilogue, "bytes": info.resident_bytes},
        )

    async def _commit_delete(self, name: str) -> None:
        if self._store is not None:
            await asyncio.to_thread(self._store.commit, name, None)
        await self._switch(name, None)
        self._metrics.remove_layer(name)
        logger.info("layer deleted", extra={"layer": name})

    async def _switch(self, name: str, model: Model | None) -> None:
        old = self.served.get(name)
        if model is None:
            del self.served[name]
        else:
            info = model.info
            # Every gateway knows it before any serves it, since a call's next chunk may reach any.
            self._models[info.id], self.unnamed[info.id] = model, info
            await self._broadcast("introduce", info)
            self.served[name] = self.unnamed.pop(info.id)
            self._metrics.add_layer(name, info.version, info.resident_bytes)
        if old is not None:
            self.unnamed[old.id] = old
        await self._broadcast("switch", name, model and model.info.id)
        if old is not None:
            # Unless calls still use it, its memory is back when the change is acknowledged.
            await asyncio.wait([in_background(self._release(old.id))], timeout=_RELEASE_POLL_SECONDS)

    async def _release(self, number: int) -> None:
        # Each gateway told of the chunks that it had taken before it acknowledged the switch.
        while self._calls.uses(number) and number in list(self.unnamed)[-_MOST_RETIRED:]:
            await asyncio.sleep(_RELEASE_POLL_SECONDS)
        del self.unnamed[number]
        await self._broadcast("forget", number)
        del self._models[number]
        await self._loader.trim()

    async def _trim_after_failure(self) -> None:
        # The error's traceback holds the unused layer until the caller has been answered, in a cycle.
        await asyncio.sleep(_RELEASE_POLL_SECONDS)
        gc.collect()
        await self._loader.trim()


def _check_writable(info: ModelInfo) -> None:
    if info.origin != Origin.UPLOAD.value:
        raise LayerReadOnly(
            f"layer '{info.name}' comes from the server's {info.origin}, "
            "so it cannot be replaced or deleted over RPC"
        )
