"""Starts the gateway processes, replaces those that die or hang, and speaks to all of them at once."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import FileIO

from fuseline_server.control import Channel
from fuseline_server.engine.engine import EngineService
from fuseline_server.engine.runner import Connection
from fuseline_server.errors import ServerError, StartupError, Unavailable
from fuseline_server.ledger import Ledger
from fuseline_server.messages import Boot
from fuseline_server.tasks import in_background

logger = logging.getLogger(__name__)

HUNG_SECONDS = 30
_PAUSE_AFTER_FAILED_START = 1.0
_EXIT_SECONDS = 2.0


@dataclass(eq=False)
class _Gateway:
    process: asyncio.subprocess.Process
    channel: Channel
    settled: asyncio.Event
    """Set once it has died, and the device has finished with its runs."""
    listening: bool = False
    clients: int = 0


class Supervisor:
    def __init__(self, count: int, ledger: Ledger) -> None:
        self._slots, self._ledger = range(1, 1 + count), ledger
        self._gateways: dict[int, _Gateway] = {}
        self._stopping = False

    def pids(self) -> list[int]:
        return [gateway.process.pid for gateway in list(self._gateways.values())]

    def listening(self) -> int:
        return sum(gateway.listening for gateway in list(self._gateways.values()))

    async def start(
        self,
        boot: Callable[[int, FileIO], Boot],
        connect: Callable[[socket.socket], Connection],
        service: Callable[[], EngineService],
    ) -> None:
        """Return once all listen. The arguments make a gateway's first message, and the engine's two ends."""
        self._boot, self._connect, self._service = boot, connect, service
        started = [asyncio.get_running_loop().create_future() for _ in self._slots]
        for slot, start in zip(self._slots, started, strict=True):
            in_background(self._keep(slot, start))
        in_background(self._ledger.watch(self._slots, HUNG_SECONDS, self._end_if_hung))
        for failure in await asyncio.gather(*started):
            if isinstance(failure, StartupError):
                raise failure
            if failure is not None:
                raise StartupError(f"a gateway could not start: {failure}")

    async def broadcast(self, name: str, *arguments: object) -> None:
        """A gateway that dies meanwhile is passed over: its replacement starts from the present state."""
        calls = []
        for gateway in self._gateways.values():
            with suppress(Unavailable):
                calls.append(gateway.channel.call(name, *arguments))
        await asyncio.gather(*calls, return_exceptions=True)

    async def hand_over(self, client: socket.socket) -> None:
        """Have the gateway with the fewest clients of the Unix socket serve one more."""
        if not self._gateways:
            return
        gateway = min(self._gateways.values(), key=lambda each: (not each.listening, each.clients))
        gateway.clients += 1
        try:
            await gateway.channel.call("serve_socket", FileIO(client.fileno(), closefd=False))
        except Unavailable:
            # The client takes the socket's end to mean that nothing more is written to its memory.
            await gateway.settled.wait()
        finally:
            gateway.clients -= 1

    async def stop(self) -> None:
        self._stopping = True
        for gateway in self._gateways.values():
            gateway.channel.notify("stop")
        processes = [gateway.process for gateway in self._gateways.values()]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(each.wait() for each in processes)), _EXIT_SECONDS)
        for process in processes:
            await _end(process)

    async def _keep(self, slot: int, started: asyncio.Future[BaseException | None]) -> None:
        while not self._stopping:
            try:
                await self._live(slot, started)
            except (OSError, ServerError, StartupError) as error:
                if not started.done():
                    started.set_result(error)
                    return
                logger.error("a gateway could not be replaced", extra={"cause": str(error)})
                await asyncio.sleep(_PAUSE_AFTER_FAILED_START)

    async def _live(self, slot: int, started: asyncio.Future[BaseException | None]) -> None:
        """One process, from its start until all that it held has been given back."""
        with ExitStack() as far_ends:
            pairs = [
                socket.socketpair(type=kind) for kind in (socket.SOCK_STREAM,) * 2 + (socket.SOCK_SEQPACKET,)
            ]
            runs, *control = [far_ends.enter_context(far).fileno() for _, far in pairs]
            process = await _spawn(control)
            channel = await Channel.open(pairs[1][0], pairs[2][0])
            # Nothing is awaited between these two, so every change is in the first message or follows it.
            channel.send(self._boot(slot, FileIO(runs, closefd=False)))
            gateway = self._gateways[slot] = _Gateway(process, channel, asyncio.Event())
        connection, service = self._connect(pairs[0][0]), self._service()
        serving = asyncio.create_task(channel.serve(service))
        try:
            await channel.call("listen")
            gateway.listening = True
            if not started.done():
                started.set_result(None)
            await process.wait()
            if not self._stopping:
                logger.error("a gateway has died, and is replaced", extra={"status": process.returncode})
        finally:
            await _end(process)
            del self._gateways[slot]
            self._ledger.clear(slot)
            in_background(self._settle(gateway, serving, connection, service))

    async def _settle(
        self, gateway: _Gateway, serving: asyncio.Task[None], connection: Connection, service: EngineService
    ) -> None:
        while connection.runs or not connection.closed:
            await asyncio.sleep(0.01)
        gateway.settled.set()
        await serving
        await service.close()

    def _end_if_hung(self, slot: int, silent: bool) -> None:
        if silent and (gateway := self._gateways.get(slot)) and gateway.process.returncode is None:
            logger.error("a gateway has been silent for %d seconds", HUNG_SECONDS)
            gateway.process.kill()


async def _spawn(descriptors: list[int]) -> asyncio.subprocess.Process:
    # With -P and this path it finds the same modules as this process, and none in the current folder.
    command = [sys.executable, "-P", "-m", "fuseline_server.gateway.process", str(os.getpid())]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    return await asyncio.create_subprocess_exec(
        *command,
        *map(str, descriptors),
        stdin=subprocess.DEVNULL,
        env=environment,
        pass_fds=descriptors,
    )


async def _end(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
