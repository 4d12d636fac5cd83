"""Triton's ModelStreamInfer: many requests on one stream, batched like any others and answered in order."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from functools import partial

import grpc
from google.protobuf.message import DecodeError

from fuseline.open_inference.v2 import open_inference_pb2 as pb
from fuseline_server.engine.requests import Operation
from fuseline_server.errors import DeadlineExceeded, InvalidRequest, ServerError, Unavailable
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.open_inference import infer
from fuseline_server.transports.rpc import Rpc
from fuseline_server.transports.status import status_of

# The stream is not read while so many requests are unanswered, or so many bytes are unsent.
_MAX_OPEN_REQUESTS = 1024
_BACKLOG_BYTES = 16 << 20
# A reply may take this long to be read, and a second more for each MiB.
_STALL_SECONDS = 30.0


@dataclass(slots=True)
class _Turn:
    """A request's place in the order of replies."""

    rpc: Rpc
    id: str = ""
    work: "asyncio.Future[pb.ModelInferResponse] | None" = None
    reply: bytes = b""
    code: grpc.StatusCode = grpc.StatusCode.OK
    cause: str = ""


async def serve(backend: Backend, _: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
    try:
        backend.access.check_read(context.invocation_metadata())
        backend.engine.check_serving()
    except ServerError as error:
        code, message = status_of(error)
        backend.metrics.record("ModelStreamInfer", "", code.name, 0.0)
    else:
        code, message = await _OpenStream(backend, context).run()
    context.set_code(code)
    context.set_details(message)


class _OpenStream:
    def __init__(self, backend: Backend, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        self._backend = backend
        self._context = context
        self._turns: deque[_Turn] = deque()
        self._unsent_bytes = 0
        self._progress = asyncio.Event()
        self._closed = False
        # Triton's switch for ending the stream at its first failure, with that failure's status.
        self._strict = ("triton_grpc_error", "true") in map(tuple, context.invocation_metadata() or ())

    async def run(self) -> tuple[grpc.StatusCode, str]:
        """Answer until the client has no more requests, or the server drains. Returns the final status."""
        reader = asyncio.create_task(self._read())
        draining = asyncio.create_task(self._backend.draining.wait())
        for task in (reader, draining):
            task.add_done_callback(lambda _: self._progress.set())
        try:
            while self._turns or not (reader.done() or draining.done()):
                if not (self._turns and self._turns[0].reply):
                    await self._wait()
                    continue
                turn = self._turns[0]
                if self._strict and turn.code is not grpc.StatusCode.OK:
                    return turn.code, turn.cause
                await self._send(turn)
            if not reader.done() or reader.result():
                raise Unavailable("the server is shutting down")
            return grpc.StatusCode.OK, ""
        except ServerError as error:
            return status_of(error)
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            return grpc.StatusCode.CANCELLED, "the caller has gone"
        finally:
            reader.cancel()
            draining.cancel()
            self._close()

    async def _read(self) -> bool:
        """Start requests as they come. Returns whether the client may still have had more to send."""
        while isinstance(data := await self._context.read(), bytes):
            self._start(data)
            del data  # or the message would live until the next one comes
            if self._backend.draining.is_set():
                return True
            while len(self._turns) >= _MAX_OPEN_REQUESTS or self._unsent_bytes > _BACKLOG_BYTES:
                await self._wait()
        return False

    async def _wait(self) -> None:
        self._progress.clear()
        await self._progress.wait()

    def _start(self, data: bytes) -> None:
        turn = _Turn(Rpc(self._backend, self._context))
        turn.rpc.method = Operation.DENSE
        self._turns.append(turn)
        try:
            message = pb.ModelInferRequest.FromString(data)
            turn.id = message.id[: infer.MAX_ID_LENGTH]
            turn.work = infer.start(turn.rpc, message)
            turn.work.add_done_callback(partial(self._on_done, turn))
        except DecodeError:
            self._answer(turn, InvalidRequest("the request is not a valid ModelInferRequest message"))
        except Exception as error:
            self._answer(turn, error)

    def _on_done(self, turn: _Turn, work: "asyncio.Future[pb.ModelInferResponse]") -> None:
        turn.work = None
        self._answer(
            turn, asyncio.CancelledError() if work.cancelled() else work.exception() or work.result()
        )

    def _answer(self, turn: _Turn, outcome: pb.ModelInferResponse | BaseException) -> None:
        if isinstance(outcome, BaseException):
            turn.code, turn.cause = status_of(outcome)
            outcome = pb.ModelInferResponse(id=turn.id)
        rpc = turn.rpc
        self._backend.metrics.record(rpc.method, rpc.layer, turn.code.name, time.monotonic() - rpc.started)
        if not self._closed:
            outcome.parameters["triton_final_response"].bool_param = True
            reply = pb.ModelStreamInferResponse(error_message=turn.cause, infer_response=outcome)
            turn.reply = reply.SerializeToString()
            self._charge(len(turn.reply))

    async def _send(self, turn: _Turn) -> None:
        try:
            async with asyncio.timeout(_STALL_SECONDS + len(turn.reply) / (1 << 20)):
                await self._context.write(turn.reply)
        except TimeoutError:
            raise DeadlineExceeded("the stream's replies are not being read") from None
        self._turns.popleft()
        self._charge(-len(turn.reply))

    def _charge(self, size: int) -> None:
        """Unsent replies count against the server's queue, so slow readers cannot make its memory grow."""
        self._unsent_bytes += size
        self._backend.engine.admission.hold(size)
        self._progress.set()

    def _close(self) -> None:
        self._closed = True
        self._charge(-self._unsent_bytes)
        for turn in self._turns:
            if turn.work is not None:
                turn.work.cancel()
        self._turns.clear()
