"""The stream's protocol spoken with the plain generated classes, over gRPC and over the Unix socket."""

import contextlib
import mmap
import os
import queue
import socket

import numpy as np
from grpc import StatusCode

from fuseline.v1 import fuseline_pb2 as pb
from tests.client.kit import IN
from tests.server.stubs import Stubs

CODES = {code.value[0]: code.name for code in StatusCode}


def dense(number, rows=1, layer="fc", **fields):
    """A call's header. Unless it is given a span, its input is in the payload."""
    usual = {"method": pb.METHOD_DENSE_LAYER, "dtype": pb.DATA_TYPE_FLOAT32, "columns": IN}
    usual["payload_bytes"] = 0 if "input" in fields else 4 * rows * IN
    return pb.Call(id=number, layers=[layer], rows=rows, **{**usual, **fields})


class Peer(contextlib.ExitStack):
    def answers(self, count):
        """The next replies by id, each as its code's name, and its output or else its message."""
        found = {}
        while len(found) < count:
            response = self.receive()
            payload = response.payload
            for reply in response.replies:
                output, payload = payload[: reply.payload_bytes], payload[reply.payload_bytes :]
                found[reply.id] = CODES[reply.code], reply.message or np.frombuffer(output, np.float32)
        return found

    def ask(self, call, payload=b""):
        self.send(payload=payload, calls=[call])
        return self.answers(1)[call.id]


class GrpcPeer(Peer):
    def __init__(self, server, stubs=None):
        """It has a connection of its own, unless it is given `stubs`."""
        super().__init__()
        self._outgoing = queue.SimpleQueue()
        stubs = stubs or self.enter_context(Stubs(server.address))
        self.responses = stubs.rpc.Stream(iter(self._outgoing.get, None), timeout=60)
        self.callback(self.finish)
        self.greeting = self.receive().greeting

    def send(self, **fields):
        self._outgoing.put(pb.StreamRequest(**fields))

    def finish(self):
        self._outgoing.put(None)

    def receive(self):
        return next(self.responses)


class SocketPeer(Peer):
    def __init__(self, server, ticket=None):
        super().__init__()
        with Stubs(server.address) as stubs:
            info = stubs.rpc.ServerInfo(pb.ServerInfoRequest(want_ticket=True))
        self.socket = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.socket.settimeout(60)
        self.socket.connect(info.socket_path)
        self.ticket = ticket or info.ticket
        self.send(ticket=self.ticket)
        self.greeting = self.receive().greeting

    def send(self, **fields):
        self.socket.send(pb.StreamRequest(**fields).SerializeToString())

    def receive(self):
        data, self.descriptors, _, _ = socket.recv_fds(self.socket, 1 << 20, 1)
        for descriptor in self.descriptors:
            self.callback(os.close, descriptor)
        return pb.StreamResponse.FromString(data)

    def allocate(self, number, size):
        """A region, as float32."""
        self.send(allocate=[pb.Allocation(id=number, size=size)])
        assert self.answers(1)[number][0] == "OK"
        return np.frombuffer(mmap.mmap(self.descriptors[0], size), np.float32)
