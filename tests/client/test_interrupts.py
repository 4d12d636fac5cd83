"""Ctrl-C may land anywhere in a call, and must leave the client fit for the next."""

import sys

import pytest

from fuseline import Client, _call
from tests.client.kit import IN, MEDIUM, OUT, SMALL, assert_same, fc
from tests.server.stubs import integers

# Python reports an interrupt that lands in a finalizer, and goes on.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
X = integers(7_000, IN)  # two chunks over gRPC
Y = fc(X)


class Interrupter:
    """Interrupts each piece of work at the first place where it has interrupted none."""

    def __init__(self):
        self._places, self.finished = set(), False
        # CPython drops a hook that raises, and may still be using it then.
        self._hook = self._watch

    def run(self, work):
        self.finished = True
        try:
            sys.setprofile(self._hook)
            work()
        except KeyboardInterrupt:
            pass
        except RuntimeError as error:
            # `Thread.start` itself turns some interrupts into this.
            if not isinstance(error.__context__, KeyboardInterrupt):
                raise
        finally:
            sys.setprofile(None)
        assert self._places

    def _watch(self, frame, event, _):
        # Signal handlers run where a Python function starts or resumes, and where a built-in one returns.
        place = (frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti)
        if event in ("call", "c_return") and place not in self._places:
            self._places.add(place)
            self.finished = False
            print(f"interrupted at {frame.f_code.co_filename}:{frame.f_lineno}")
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("transport", "rows"), [("grpc", SMALL), ("grpc", len(X)), ("shm", SMALL), ("shm", MEDIUM)]
)
def test_wherever_an_interrupt_lands_in_a_call_the_next_gets_its_own_answer(gated, transport, rows):
    interrupter, other = Interrupter(), -X[:rows]
    with Client(gated.address, timeout=20, transport=transport) as client:
        client.dense("fc", other)
        while not interrupter.finished:
            interrupter.run(lambda: client.dense("fc", other))
            assert_same(client.dense("fc", X[:rows]), Y[:rows])
        gated.wait_until_empty()


def test_so_it_does_after_a_call_in_place(gated, monkeypatch):
    monkeypatch.setattr(_call, "_CONFIRM_SECONDS", 0.01)
    interrupter, other = Interrupter(), -X[:MEDIUM]
    with Client(gated.address, timeout=20, transport="shm") as client:
        abandoned, out = client.empty((MEDIUM, OUT)), client.empty((MEDIUM, OUT))
        client.dense("fc", other)
        while not interrupter.finished:
            interrupter.run(lambda: client.dense("fc", other, out=abandoned))
            out[...] = -1
            assert_same(client.dense("fc", X[:MEDIUM], out=out), Y[:MEDIUM])


@pytest.mark.parametrize(("transport", "first"), [("grpc", "dense"), ("shm", "dense"), ("auto", "layers")])
def test_and_after_the_call_that_connects(gated, transport, first):
    interrupter = Interrupter()
    while not interrupter.finished:
        with Client(gated.address, timeout=20, transport=transport) as client:
            interrupter.run(client.layers if first == "layers" else lambda: client.dense("fc", X[1]))
            assert_same(client.dense("fc", X[0]), Y[0])
            assert client.health()
