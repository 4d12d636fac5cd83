"""A front end's process. It imports no torch, and lives until its standard input, a socket, is closed."""

import asyncio
import contextlib
import json
import os
import pickle
import signal
import socket
from typing import Any, TypeAlias

import grpc
import uvloop

from fuseline_server.allocator import keep_freed_pages
from fuseline_server.errors import StartupError
from fuseline_server.logs import configure_logs
from fuseline_server.settings import Settings
from fuseline_server.transports import port
from fuseline_server.transports.front_ends.arena import ArenaWriter
from fuseline_server.transports.front_ends.pipe import Frame, Pipe

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_MOST_SETTINGS_BYTES = 1 << 16


class _AnyMethod(grpc.GenericRpcHandler):
    def __init__(self, engine: socket.socket, arena: ArenaWriter) -> None:
        self._engine = engine
        self._arena = arena

    def service(self, handler_call_details: Any) -> Any:
        async def relay(_: object, context: Context) -> None:
            code, details = await self._relay(handler_call_details.method, context)
            context.set_code(code)
            context.set_details(details)

        return grpc.stream_stream_rpc_method_handler(relay)

    async def _relay(self, method: str, context: Context) -> tuple[grpc.StatusCode, str]:
        try:
            near, far = socket.socketpair()
        except OSError:
            return grpc.StatusCode.RESOURCE_EXHAUSTED, "the server has as many calls as its open-file limit"
        try:
            with contextlib.closing(Pipe(near)) as pipe:
                with far:
                    socket.send_fds(self._engine, [b"."], [far.fileno()])
                return await _Relay(pipe, context, self._arena).run(method)
        except OSError:
            return grpc.StatusCode.UNAVAILABLE, "the server is shutting down, or has cut the call off"
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            return grpc.StatusCode.CANCELLED, "the caller has gone"


class _Relay:
    """Nothing is read from the client until the engine asks, so what it refuses takes no memory here."""

    def __init__(self, pipe: Pipe, context: Context, arena: ArenaWriter) -> None:
        self._pipe = pipe
        self._context = context
        self._arena = arena
        self._may_place = False
        self._pulls = asyncio.Semaphore(0)
        self._first_send = asyncio.Lock()
        self._has_sent = False

    async def run(self, method: str) -> tuple[grpc.StatusCode, str]:
        pipe, context = self._pipe, self._context
        metadata = [
            pair for pair in map(tuple, context.invocation_metadata() or ()) if isinstance(pair[1], str)
        ]
        await pipe.send(Frame.OPEN, json.dumps([method, context.time_remaining(), metadata]).encode())
        requests = asyncio.create_task(self._relay_requests())
        try:
            while True:
                kind, body = await pipe.receive()
                if kind == Frame.STATUS:
                    code, details = json.loads(body)
                    return grpc.StatusCode[code], details
                if kind == Frame.PULL:
                    self._may_place = bool(body)
                    self._pulls.release()
                elif self._has_sent:
                    await context.write(body)
                else:
                    async with self._first_send:
                        self._has_sent = True
                        await context.write(body)
                del body
        finally:
            requests.cancel()

    async def _relay_requests(self) -> None:
        # Either end's going is seen by `run` too, which ends the RPC.
        with contextlib.suppress(OSError, grpc.aio.BaseError, asyncio.InvalidStateError):
            await self._pulls.acquire()
            if await self._relay_request():
                await self._pulls.acquire()
                while await self._relay_request():
                    pass
            async with self._first_send:
                if not self._has_sent:
                    # A caller that has left reads like one that has finished, but this then raises.
                    await self._context.send_initial_metadata(())
            await self._pipe.send(Frame.END)

    async def _relay_request(self) -> bool:
        if isinstance(data := await self._context.read(), bytes):
            if not (self._may_place and await self._arena.send(self._pipe, data)):
                await self._pipe.send(Frame.MESSAGE, data)
            return True
        return False


async def _serve(engine: socket.socket, settings: Settings, arena: int) -> None:
    server = port.new_server(settings, shared=True)
    try:
        port.bind(server, settings)
    except StartupError as error:
        engine.send(str(error).encode())
        return
    server.add_generic_rpc_handlers([_AnyMethod(engine, ArenaWriter(arena))])
    await server.start()
    engine.send(b"ready")
    with contextlib.suppress(ConnectionError):
        await asyncio.to_thread(engine.recv, 1)
    await server.stop(port.GOODBYE_SECONDS)


def main() -> None:
    # A terminal or a supervisor may signal the whole group, and this must outlast the drain.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    engine = socket.socket(fileno=0)
    pickled, (arena,), _, _ = socket.recv_fds(engine, _MOST_SETTINGS_BYTES, 1)
    settings: Settings = pickle.loads(pickled)
    configure_logs(settings.log_format, settings.log_level)
    keep_freed_pages()
    uvloop.run(_serve(engine, settings, arena))
    os._exit(0)


if __name__ == "__main__":
    main()
