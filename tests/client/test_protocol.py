"""The server's end of the stream and of shared memory, as a client in another language would meet it."""

import os

import grpc
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from fuseline import _framing as framing
from fuseline.v1 import fuseline_pb2 as pb
from tests.client.kit import IN, OUT, assert_same, fc
from tests.client.peers import GrpcPeer, SocketPeer, dense
from tests.harness import wait_until
from tests.server.stubs import integers, refused

X = integers(IN)
REGION = 4096
INPUT, OUTPUT = pb.Span(region=7, size=4 * IN), pb.Span(region=7, offset=1024, size=4 * OUT)


@pytest.fixture(params=[GrpcPeer, SocketPeer])
def peer(request, gated):
    with request.param(gated) as peer:
        yield peer


@pytest.fixture
def local(gated):
    with SocketPeer(gated) as peer:
        yield peer
    wait_until(lambda: not gated.metric("fuseline_shared_memory_bytes"), what="the regions to be freed")


def assert_serves(peer):
    code, output = peer.ask(dense(99), X.tobytes())
    assert code == "OK"
    assert_same(output, fc(X))


def test_each_call_of_a_message_has_its_own_status_timeout_and_cancellation(gated, peer):
    x = integers(6, IN)
    calls = [dense(1), dense(2, layer="missing"), dense(3, timeout_micros=1), dense(4), dense(5), dense(6)]
    with gated.switch("gate"):
        peer.send(payload=X.tobytes(), calls=[dense(9, layer="gated")])
        gated.wait_until_held()
        peer.send(payload=x.tobytes(), calls=calls, cancel=[4, 1234])
        gated.wait_for_queue(5)
    answers = peer.answers(7)
    codes = [answers[call.id][0] for call in calls]
    assert codes == ["OK", "NOT_FOUND", "DEADLINE_EXCEEDED", "CANCELLED", "OK", "OK"]
    for number in (1, 5, 6):
        assert_same(answers[number][1], fc(x[number - 1]))


MALFORMED = {
    "expected the method": dense(1, method=pb.METHOD_UNSPECIFIED),
    "expected the dtype": dense(1, dtype=77),
    "got int64": dense(1, dtype=pb.DATA_TYPE_INT64, columns=IN // 2),
    f"expected {8 * IN} bytes": dense(1, rows=2),
    "got 8": dense(1, payload_bytes=8),
    "too large for any array": dense(1, rows=1 << 63, columns=0, payload_bytes=0),
    "one row for METHOD_MAT_VEC": dense(1, 2, method=pb.METHOD_MAT_VEC, columns=IN // 2),
    "got both": dense(1, input=INPUT, payload_bytes=4),
}


@pytest.mark.parametrize("phrase", MALFORMED)
def test_a_malformed_call_is_refused_and_the_stream_goes_on(peer, phrase):
    code, message = peer.ask(MALFORMED[phrase], X.tobytes())
    assert (code, phrase in message) == ("INVALID_ARGUMENT", True), message
    assert_serves(peer)


def test_a_stream_that_the_client_closes_still_gets_its_answers(gated):
    with GrpcPeer(gated) as peer:
        with gated.switch("gate"):
            peer.send(payload=X.tobytes(), calls=[dense(1, layer="gated")])
            peer.finish()
            gated.wait_until_held()
        assert_same(peer.answers(1)[1][1], fc(X))
        assert not list(peer.responses)
        assert peer.responses.code() == grpc.StatusCode.OK


def test_a_client_that_reads_nothing_makes_the_server_stop_reading(gated, local):
    rows, sent = 256, 0
    local.socket.settimeout(1)
    with pytest.raises(TimeoutError):  # noqa: PT012
        for sent in range(2_000):
            local.send(payload=bytes(4 * rows * IN), calls=[dense(sent, rows)])
            if sent % 32 == 0:
                gated.wait_for_queue(0)  # so that replies pile up, and not calls behind a slow device
    assert gated.metric("fuseline_queue_bytes") < 32 << 20
    local.socket.settimeout(60)
    assert {code for code, _ in local.answers(sent).values()} == {"OK"}


def test_a_payload_may_come_in_pieces_with_other_messages_between(gated):
    def send_pieces(number, x):
        data = x.tobytes()
        peer.send(payload=data[:7], pieced_bytes=len(data))
        peer.send(payload=X.tobytes(), calls=[dense(100 + number)])
        peer.send(payload=data[7:], pieced_bytes=len(data), calls=[dense(number, len(x), "gated")])

    inputs = [integers(100, IN, seed=seed) for seed in range(4)]
    with GrpcPeer(gated) as peer:
        # The second round finds the buffers made.
        for _ in range(2):
            with gated.switch("gate"):
                for number, x in enumerate(inputs):
                    send_pieces(number, x)
                wait_until(lambda: gated.metric("fuseline_queue_depth") >= len(inputs))
            answers = peer.answers(2 * len(inputs))
            for number, x in enumerate(inputs):
                assert_same(answers[number][1], fc(x).ravel())
                assert_same(answers[100 + number][1], fc(X))


@pytest.mark.parametrize(
    ("code", "second"),
    [
        ("INVALID_ARGUMENT", {"payload": bytes(9), "pieced_bytes": 16}),
        ("INVALID_ARGUMENT", {"payload": bytes(4), "pieced_bytes": 12}),
        ("INVALID_ARGUMENT", {"payload": bytes(4), "pieced_bytes": 16, "calls": [dense(1)]}),
        ("RESOURCE_EXHAUSTED", None),
    ],
)
def test_pieces_that_do_not_add_up_end_the_stream(gated, code, second):
    with GrpcPeer(gated) as peer:
        peer.send(payload=bytes(8), pieced_bytes=16 if second else peer.greeting.max_pieced_bytes + 1)
        peer.send(**second or {})
        with refused(code, "pieces"):
            peer.receive()


def test_spans_are_refused_over_grpc(gated):
    with GrpcPeer(gated) as peer:
        assert "only on the server's Unix socket" in peer.ask(dense(1, input=INPUT))[1]


BAD_SPANS = {
    "outside region 7": (pb.Span(region=7, offset=REGION - 4, size=4 * IN), OUTPUT),
    "bytes 18446744073709551612 to": (INPUT, pb.Span(region=7, offset=(1 << 64) - 4, size=4 * OUT)),
    "no region 8": (INPUT, pb.Span(region=8, size=4 * OUT)),
    "a multiple of 4": (pb.Span(region=7, offset=2, size=4 * IN), OUTPUT),
    "overlap": (INPUT, pb.Span(region=7, offset=4 * IN - 4, size=4 * OUT)),
    f"takes {4 * OUT} bytes": (INPUT, pb.Span(region=7, offset=1024, size=4)),
}


@pytest.mark.parametrize("phrase", BAD_SPANS)
def test_a_bad_span_is_refused_and_nothing_is_written(local, phrase):
    memory = local.allocate(7, REGION)
    memory[:IN] = X
    before, (source, target) = memory.copy(), BAD_SPANS[phrase]
    code, message = local.ask(dense(1, input=source, output=target))
    assert (code, phrase in message) == ("INVALID_ARGUMENT", True), message
    assert_same(memory, before)

    assert local.ask(dense(1, input=INPUT, output=OUTPUT))[0] == "OK"
    before[256 : 256 + OUT] = fc(X)
    assert_same(memory, before)


def test_a_region_dropped_in_mid_call_is_freed_after_it(gated, local):
    memory = local.allocate(7, REGION)
    memory[:IN] = X
    with gated.switch("gate"):
        local.send(calls=[dense(1, layer="gated", input=INPUT, output=OUTPUT)])
        gated.wait_until_held()
        local.send(release=[7, 7, 8])
        assert "no region 7" in local.ask(dense(2, input=INPUT))[1]
        assert gated.metric("fuseline_shared_memory_bytes") == REGION
    assert local.answers(1)[1][0] == "OK"
    assert_same(memory[256 : 256 + OUT], fc(X))
    wait_until(lambda: not gated.metric("fuseline_shared_memory_bytes"), what="the region to be freed")


def test_a_region_cannot_be_resized_or_named_by_another_client(gated, local):
    local.allocate(7, REGION)
    for size in (0, 2 * REGION):
        with pytest.raises(PermissionError):
            os.ftruncate(local.descriptors[0], size)
    with SocketPeer(gated) as other:
        assert "no region 7" in other.ask(dense(1, input=INPUT))[1]


def test_an_impossible_region_is_refused(local):
    local.allocate(7, REGION)
    local.send(allocate=[pb.Allocation(id=n, size=size) for n, size in ((7, 1), (8, 0), (9, 1 << 60))])
    codes = {number: code for number, (code, _) in local.answers(3).items()}
    assert codes == {7: "INVALID_ARGUMENT", 8: "INVALID_ARGUMENT", 9: "RESOURCE_EXHAUSTED"}
    assert_serves(local)


def test_a_ticket_admits_once(gated, local):
    assert local.greeting.server_id
    for ticket in (local.ticket, b"made up"):
        with SocketPeer(gated, ticket) as second:
            assert not second.greeting.server_id


def test_a_packet_that_does_not_parse_ends_only_its_own_connection(gated, local):
    with SocketPeer(gated) as other:
        other.allocate(7, REGION)
        other.socket.send(b"\x0a\xff")
        assert other.socket.recv(1) == b""
    assert_serves(local)


@given(
    st.lists(st.binary(max_size=9).flatmap(lambda b: st.sampled_from([b, b * 127, b * 40_000])), max_size=3)
)
def test_framing_is_ordinary_protobuf(pieces):
    whole = pb.StreamRequest(payload=b"".join(pieces), cancel=[1])
    assert framing.pack(pb.StreamRequest(cancel=[1]), pieces, "payload") == whole.SerializeToString()
    # Another encoder may put the payload last.
    reordered = b"".join(
        pb.StreamRequest(**f).SerializeToString() for f in ({"cancel": [1]}, {"payload": whole.payload})
    )
    for data in (whole.SerializeToString(), reordered):
        assert framing.unpack(data, message := pb.StreamRequest(), "payload") == whole.payload
        assert message.cancel == [1]
    with pytest.raises(DecodeError):
        framing.unpack(
            whole.SerializeToString()[:-4] if whole.payload else b"\x0a", pb.StreamRequest(), "payload"
        )
