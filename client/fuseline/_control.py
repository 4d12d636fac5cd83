"""The RPCs that manage layers and describe the server. Each blocks its thread."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2

from fuseline._endpoint import (
    PROBE_SECONDS,
    QUIET_SECONDS,
    RETRY_SECONDS,
    SERVICE,
    Endpoint,
    LazyChannel,
    backoff,
    time_left,
)
from fuseline._forks import GATE
from fuseline._upload import Upload
from fuseline.errors import (
    DeadlineExceededError,
    FuselineError,
    LayerNotFoundError,
    ResourceExhaustedError,
    UnavailableError,
    closed_error,
    error_for,
    silence_error,
)
from fuseline.v1 import fuseline_pb2 as pb

Response = TypeVar("Response", bound=Message)

_UPLOAD_MESSAGES_AHEAD = 4


class Control:
    """Reads are tried again while the server is unavailable. Writes are not, as they may have happened."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._channel = LazyChannel(endpoint, carries_data=False)
        self._upload_channel = LazyChannel(endpoint)
        self._replicas = [Control(replica) for replica in endpoint.replicas()]

    def server_info(
        self, deadline: float, *, ticket: bool = False, patience: float = RETRY_SECONDS
    ) -> pb.ServerInfoResponse:
        request = pb.ServerInfoRequest(want_ticket=ticket)
        return self._unary(SERVICE + "ServerInfo", request, pb.ServerInfoResponse, deadline, patience)

    def reaches(self, server_id: str, draining: bool = False) -> bool:
        """Whether that server answers soon. Each try connects anew, and so may reach another replica."""
        give_up = time.monotonic() + PROBE_SECONDS
        while time.monotonic() < give_up and not self._channel.closed:
            with closing(Control(self._endpoint)) as fresh:
                try:
                    if (
                        fresh.server_info(
                            min(give_up, time.monotonic() + PROBE_SECONDS / 3), patience=0
                        ).server_id
                        == server_id
                    ):
                        return True
                except ResourceExhaustedError:
                    return True
                except FuselineError as error:
                    if draining and isinstance(error, UnavailableError):
                        return True
            time.sleep(0.05)
        return False

    def layers(self, deadline: float) -> list[pb.Layer]:
        request = pb.ListLayersRequest()
        return list(self._unary(SERVICE + "ListLayers", request, pb.ListLayersResponse, deadline).layers)

    def serving(self, deadline: float) -> bool:
        request, kind = health_pb2.HealthCheckRequest(), health_pb2.HealthCheckResponse
        return self._unary("/grpc.health.v1.Health/Check", request, kind, deadline).status == kind.SERVING

    def delete_layer(self, name: str, deadline: float) -> None:
        def delete(server: Control, *_: object) -> pb.DeleteLayerResponse:
            request = pb.DeleteLayerRequest(name=name)
            return server._unary(SERVICE + "DeleteLayer", request, pb.DeleteLayerResponse, deadline, 0.0)

        self._write(delete, deadline, needless=LayerNotFoundError)

    def put_layer(
        self, upload: Upload, progress: Callable[[int], object] | None, deadline: float, wanted: Future[None]
    ) -> pb.Layer:
        """The weight is read on this thread. An exception from that, or the end of `wanted`, cancels."""
        sent = 0

        def report(servers: int, size: int) -> None:
            nonlocal sent
            before, sent = sent, sent + size
            if progress is not None:
                progress(sent // servers - before // servers)

        def put(server: Control, info: pb.ServerInfoResponse, servers: int) -> pb.Layer:
            requests = upload.requests(info.limits.max_message_bytes, partial(report, servers))
            try:
                with GATE.visit():
                    return server._upload(requests, info.server_id, deadline, wanted)
            except KeyboardInterrupt:
                server._upload_channel.disconnect()  # it may have been left locked
                raise

        return self._write(put, deadline)

    def _write(
        self,
        write: Callable[["Control", pb.ServerInfoResponse, int], Response],
        deadline: float,
        needless: type[FuselineError] | tuple[()] = (),
    ) -> Response:
        """On each distinct server in turn. A `needless` error is none, if another server took the write."""
        if not self._replicas:
            return write(self, self.server_info(deadline), 1)  # which waits out a reconnection
        servers: dict[str, tuple[Control, pb.ServerInfoResponse]] = {}
        errors: dict[str, FuselineError] = {}
        responses: dict[str, Response] = {}
        for replica in self._replicas:
            try:
                info = replica.server_info(deadline)
                servers.setdefault(info.server_id, (replica, info))
            except FuselineError as error:
                errors[replica._endpoint.target] = error
        for replica, info in servers.values():
            try:
                responses[replica._endpoint.target] = write(replica, info, len(servers))
            except FuselineError as error:
                errors[replica._endpoint.target] = error
            except BaseException as error:
                error.add_note(f"the write was taken by {', '.join(responses) or 'no server'}")
                raise
        failures = {target: error for target, error in errors.items() if not isinstance(error, needless)}
        if responses and not failures:
            return next(iter(responses.values()))
        causes = "; ".join(f"{target}: {error}" for target, error in (failures or errors).items())
        code = next(iter((failures or errors).values())).code
        raise error_for(code, f"the write was taken by {', '.join(responses) or 'no server'}; {causes}")

    def _upload(
        self, requests: Iterator[bytes], server_id: str, deadline: float, wanted: Future[None]
    ) -> pb.Layer:
        def wait_for(condition: Callable[..., bool]) -> None:
            while not condition(timeout=QUIET_SECONDS):
                if not (self.reaches(server_id, draining=True) or ended.is_set()):
                    raise silence_error(self._endpoint.target)

        ended = threading.Event()
        queued: SimpleQueue[bytes | None] = SimpleQueue()
        room = threading.Semaphore(_UPLOAD_MESSAGES_AHEAD)

        def messages() -> Iterator[bytes]:
            while (data := queued.get()) is not None:
                yield data
                room.release()

        try:
            method: Any = self._upload_channel.get().stream_unary(SERVICE + "PutLayer")
            upload = method.future(messages(), timeout=time_left(deadline), metadata=self._endpoint.metadata)
        except ValueError:  # gRPC's answer when the channel has been closed
            raise closed_error() from None
        try:
            upload.add_done_callback(lambda _: ended.set())
            upload.add_done_callback(lambda _: room.release())
            wanted.add_done_callback(lambda _: upload.cancel())
            for request in requests:
                wait_for(room.acquire)
                if upload.done():
                    break
                queued.put(request)
            queued.put(None)
            wait_for(ended.wait)
            if upload.code() != grpc.StatusCode.OK:
                raise self._error(upload, deadline, "; for a large layer, pass timeout=math.inf")
            return pb.PutLayerResponse.FromString(upload.result()).layer
        finally:
            upload.cancel()
            queued.put(None)

    def close(self) -> None:
        self._channel.close()
        self._upload_channel.close()
        for replica in self._replicas:
            replica.close()

    def _unary(
        self,
        path: str,
        request: Message,
        kind: type[Response],
        deadline: float,
        patience: float = RETRY_SECONDS,
    ) -> Response:
        if threading.current_thread() is threading.main_thread():
            return _away_from_signals(partial(self._unary, path, request, kind, deadline, patience))
        give_up, failures = min(time.monotonic() + patience, deadline), itertools.count(1)
        while True:
            try:
                with GATE.visit():
                    method: Any = self._channel.get().unary_unary(path)
                    data = method(request.SerializeToString(), time_left(deadline), self._endpoint.metadata)
            except grpc.RpcError as failure:
                pause = backoff(next(failures))
                if not self._unavailable(failure) or time.monotonic() + pause >= give_up:
                    raise self._error(failure, deadline) from None
                time.sleep(pause)
            except ValueError:
                raise closed_error() from None
            else:
                return kind.FromString(data)

    def _unavailable(self, failure: grpc.RpcError) -> bool:
        """A server that stops cancels the RPCs that it has not begun."""
        return failure.code().name == "UNAVAILABLE" or (
            failure.code().name == "CANCELLED" and not self._channel.closed
        )

    def _error(self, failure: grpc.RpcError, deadline: float, advice: str = "") -> FuselineError:
        if self._unavailable(failure):
            return UnavailableError(
                f"the server at {self._endpoint.target} is unavailable: {failure.details()}"
            )
        # Long before the deadline, this status is the server's own, and its message says why.
        if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED and time.monotonic() > deadline - 1:
            return DeadlineExceededError(f"the timeout passed before the server answered{advice}")
        return error_for(failure.code(), failure.details())


def _away_from_signals(work: Callable[[], Response]) -> Response:
    """On another thread, since a KeyboardInterrupt inside grpcio can leave its channel locked for good."""
    outcomes: SimpleQueue[Response | BaseException] = SimpleQueue()

    def run() -> None:
        try:
            outcomes.put(work())
        except BaseException as error:
            outcomes.put(error)

    threading.Thread(target=run, name="fuseline-call", daemon=True).start()
    if isinstance(outcome := outcomes.get(), BaseException):
        raise outcome
    return outcome
