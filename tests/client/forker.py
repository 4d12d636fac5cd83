"""Forks while its client is idle or busy. Exits 0 if parent and children all got their own answers."""

import multiprocessing
import sys
import threading

from fuseline import Client, FailedPreconditionError
from tests.client.kit import IN, LARGE, SMALL, assert_same, fc
from tests.server.stubs import integers

address, layer, transport, mode = sys.argv[1:]
client = Client(address, timeout=30, transport=transport)


# Worked out now, since OpenBLAS itself hangs if the process forks while it multiplies.
INPUTS = [integers(LARGE, IN, seed=seed) for seed in range(6)]
ANSWERS = [fc(x) for x in INPUTS]


def check(seed):
    for rows in (SMALL, LARGE):
        assert_same(client.dense(layer, INPUTS[seed][:rows]), ANSWERS[seed][:rows])


def child(seed):
    try:
        check(seed)
    except FailedPreconditionError as error:
        # Only a fork in the middle of an RPC may leave the child without gRPC.
        if mode == "idle" or "forked" not in str(error):
            raise
    client.close()


def keep_busy():
    while not stop.is_set():
        check(0)
    finished.set()


stop, finished = threading.Event(), threading.Event()
check(0)
if mode == "busy":
    threading.Thread(target=keep_busy, daemon=True).start()
children = [
    multiprocessing.get_context("fork").Process(target=child, args=(n,), daemon=True) for n in (1, 2, 3)
]
for process in children:
    process.start()
    check(4)
for process in children:
    process.join(60)
    assert process.exitcode == 0, process.exitcode
stop.set()
assert mode == "idle" or finished.wait(60)
check(5)
