"""The RPCs that manage layers and describe the server. Each blocks its thread."""

import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2

from fuseline.errors import DeadlineExceededError, FuselineError, UnavailableError, closed_error, error_for
from fuseline.forks import GATE
from fuseline.roads.endpoint import RETRY_SECONDS, SERVICE, Endpoint, LazyChannel, backoff, time_left
from fuseline.v1 import fuseline_pb2 as pb

Response = TypeVar("Response", bound=Message)

_UPLOAD_MESSAGES_AHEAD = 4


class Control:
    """Reads are tried again while the server is unavailable. Writes are not, as they may have happened."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._channel = LazyChannel(endpoint)

    def server_info(
        self, deadline: float, *, ticket: bool = False, patience: float = RETRY_SECONDS
    ) -> pb.ServerInfoResponse:
        request = pb.ServerInfoRequest(want_ticket=ticket)
        return self._unary(SERVICE + "ServerInfo", request, pb.ServerInfoResponse, deadline, patience)

    def layers(self, deadline: float) -> list[pb.Layer]:
        request = pb.ListLayersRequest()
        return list(self._unary(SERVICE + "ListLayers", request, pb.ListLayersResponse, deadline).layers)

    def serving(self, deadline: float) -> bool:
        request, kind = health_pb2.HealthCheckRequest(), health_pb2.HealthCheckResponse
        return self._unary("/grpc.health.v1.Health/Check", request, kind, deadline).status == kind.SERVING

    def delete_layer(self, name: str, deadline: float) -> None:
        self.server_info(deadline)  # waits out a reconnection
        request = pb.DeleteLayerRequest(name=name)
        self._unary(SERVICE + "DeleteLayer", request, pb.DeleteLayerResponse, deadline, patience=0.0)

    def put_layer(self, requests: Iterator[bytes], deadline: float, wanted: Future[None]) -> pb.Layer:
        """Upload. `requests` is run on this thread. An exception from it, or the end of `wanted`, cancels."""
        with GATE.visit():
            return self._upload(requests, deadline, wanted)

    def _upload(self, requests: Iterator[bytes], deadline: float, wanted: Future[None]) -> pb.Layer:
        queued: SimpleQueue[bytes | None] = SimpleQueue()
        room = threading.Semaphore(_UPLOAD_MESSAGES_AHEAD)

        def messages() -> Iterator[bytes]:
            while (data := queued.get()) is not None:
                yield data
                room.release()

        try:
            method: Any = self._channel.get().stream_unary(SERVICE + "PutLayer")
            upload = method.future(messages(), timeout=time_left(deadline), metadata=self._endpoint.metadata)
        except ValueError:  # gRPC's answer when the channel has been closed
            raise closed_error() from None
        try:
            upload.add_done_callback(lambda _: room.release())
            wanted.add_done_callback(lambda _: upload.cancel())
            for request in requests:
                room.acquire()
                if upload.done():
                    break
                queued.put(request)
            queued.put(None)
            if upload.code() != grpc.StatusCode.OK:
                raise self._error(upload, deadline, "; for a large layer, pass timeout=math.inf")
            return pb.PutLayerResponse.FromString(upload.result()).layer
        finally:
            upload.cancel()
            queued.put(None)

    def close(self) -> None:
        self._channel.close()

    def _unary(
        self,
        path: str,
        request: Message,
        kind: type[Response],
        deadline: float,
        patience: float = RETRY_SECONDS,
    ) -> Response:
        give_up, failures = min(time.monotonic() + patience, deadline), itertools.count(1)
        while True:
            try:
                with GATE.visit():
                    method: Any = self._channel.get().unary_unary(path)
                    data = method(request.SerializeToString(), time_left(deadline), self._endpoint.metadata)
            except grpc.RpcError as failure:
                pause = backoff(next(failures))
                if failure.code() != grpc.StatusCode.UNAVAILABLE or time.monotonic() + pause >= give_up:
                    raise self._error(failure, deadline) from None
                time.sleep(pause)
            except ValueError:
                raise closed_error() from None
            else:
                return kind.FromString(data)

    def _error(self, failure: grpc.RpcError, deadline: float, advice: str = "") -> FuselineError:
        if failure.code() == grpc.StatusCode.UNAVAILABLE:
            return UnavailableError(
                f"the server at {self._endpoint.target} is unavailable: {failure.details()}"
            )
        # Long before the deadline, this status is the server's own, and its message says why.
        if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED and time.monotonic() > deadline - 1:
            return DeadlineExceededError(f"the timeout passed before the server answered{advice}")
        return error_for(failure.code(), failure.details())
