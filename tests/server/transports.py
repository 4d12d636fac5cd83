"""A dense call on any transport, as a future that can be cancelled and that fails with a `FuselineError`."""

import asyncio
import threading

import grpc

from fuseline import AsyncClient
from fuseline import _codec as codec
from fuseline.errors import error_for
from tests.server.stubs import Stubs

# "grpc" is the open stream for a small call, and chunks for a large one.
TRANSPORTS = ("unary", "grpc", "shm", "in-place")


class Caller:
    def __init__(self, server, kind):
        self._kind, self._widths = kind, {}
        self._stubs = Stubs(server.address)
        self._client = AsyncClient(server.address, transport="grpc" if kind in TRANSPORTS[:2] else "shm")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def disconnect(self):
        self._stubs.channel.close()
        self._submit(self._client.close()).result()

    def __exit__(self, *_):
        self.disconnect()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self, layers, x, timeout=120):
        call = self._unary if self._kind == "unary" else self._dense
        return self._submit(call(layers, x, timeout))

    def dense(self, layers, x):
        return self.start(layers, x).result()

    def _submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _dense(self, layers, x, timeout):
        out = None
        if self._kind == "in-place":
            last = layers if isinstance(layers, str) else layers[-1]
            if last not in self._widths:
                self._widths = {layer.name: layer.out_features for layer in await self._client.layers()}
            out = await self._client.empty((*x.shape[:-1], self._widths[last]), x.dtype)
            shared = await self._client.empty(x.shape, x.dtype)
            shared[...] = x
            x = shared
        return await self._client.dense(layers, x, out=out, timeout=timeout)

    async def _unary(self, layers, x, timeout):
        call, done = self._stubs.start_dense(layers, x, timeout=timeout), asyncio.Event()
        call.add_done_callback(lambda _: self._loop.call_soon_threadsafe(done.set))
        try:
            await done.wait()
            return codec.decode(call.result().output)
        except grpc.RpcError:
            raise error_for(call.code(), call.details()) from None
        finally:
            call.cancel()
