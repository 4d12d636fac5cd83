"""The server's life: load, serve, drain."""

import asyncio
import gc
import logging
import signal
import sys
import time
from contextlib import AsyncExitStack, suppress

import uvloop

from fuseline import __version__
from fuseline_server import catalog
from fuseline_server.engine.devices import open_device
from fuseline_server.engine.engine import Engine
from fuseline_server.errors import ServerError, StartupError
from fuseline_server.layers import LayerSpec
from fuseline_server.metrics import Metrics, serve_metrics
from fuseline_server.settings import Settings
from fuseline_server.transports.access import Access
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.server import Server

logger = logging.getLogger(__name__)


def check(settings: Settings) -> int:
    specs = catalog.discover(settings.files, settings.only, settings.config)
    if settings.state_dir is not None:
        specs += catalog.StateFolder.read(settings.state_dir, {spec.name for spec in specs})
    report = catalog.report(specs)
    with suppress(BrokenPipeError):  # as under `| head`
        print(report, flush=True)
    return 0


def serve(settings: Settings) -> int:
    """Run until a signal (0) or the loss of the device or a front end (1)."""
    # The runner needs the GIL for microseconds at a time, and by default may wait 5 ms for it.
    sys.setswitchinterval(0.0005)
    return uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> int:
    access = Access(settings)
    specs = catalog.discover(settings.files, settings.only, settings.config)
    state = None if settings.state_dir is None else catalog.StateFolder(settings.state_dir)
    if state is not None:
        specs += state.load({spec.name for spec in specs})
    device = open_device(settings.device)
    metrics = Metrics()
    metrics.describe_device(__version__, device.torch_device, device.name, device.kernel_path)
    engine = Engine(device, settings, metrics)
    engine.library.store = state
    server = Server(Backend(engine, metrics, access, settings))

    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    endings = [asyncio.create_task(event.wait()) for event in (signalled, engine.lost, server.broken)]

    async with AsyncExitStack() as stack:
        stack.push_async_callback(server.stop)
        port = await server.start()
        metrics_port = serve_metrics(metrics, settings.metrics_host, settings.metrics_port)
        logger.info("listening", extra={"host": settings.host, "port": port, "metrics_port": metrics_port})

        loading = asyncio.create_task(_load(engine, specs))
        await asyncio.wait([loading, *endings], return_when=asyncio.FIRST_COMPLETED)
        if not loading.cancel() and not engine.lost.is_set():
            loading.result()
            # What exists now lives as long as the process, and full collections need not walk it.
            gc.collect()
            gc.freeze()
            engine.start()
            server.health.set_serving(True)
            logger.info("serving", extra={"port": port, "layers": len(engine.library.layers())})
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            await _drain(server, engine, settings)
    engine.stop()
    logger.info("stopped")
    return 1 if engine.lost.is_set() or server.broken.is_set() else 0


async def _load(engine: Engine, specs: list[LayerSpec]) -> None:
    # Taken off the list as they load, since each keeps its file open.
    while specs:
        spec, started = specs.pop(0), time.monotonic()
        try:
            layer = await engine.library.load(spec)
        except ServerError as error:
            raise StartupError(str(error)) from None
        fields = {"layer": spec.name, "version": layer.version, "resident_bytes": layer.module.resident_bytes}
        fields["seconds"] = round(time.monotonic() - started, 2)
        logger.info("loaded %s", catalog.describe(spec), extra=fields)
    await engine.library.trim()


async def _drain(server: Server, engine: Engine, settings: Settings) -> None:
    server.health.set_serving(False)
    logger.info("draining", extra={"calls": len(engine.admission.jobs)})
    if not engine.lost.is_set():
        await asyncio.sleep(settings.drain_delay)
    engine.refuse_new_calls()
    try:
        # Without a device every call has its answer already, and only needs to be sent.
        async with asyncio.timeout(1.0 if engine.lost.is_set() else settings.drain_timeout):
            await server.drain()
            await engine.wait_until_idle()
    except TimeoutError:
        logger.warning("stopping with calls still open", extra={"calls": len(engine.admission.jobs)})
