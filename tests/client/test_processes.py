"""Clients in processes that fork, end and are killed."""

import subprocess
import sys

import pytest

from fuseline import Client
from tests.client.kit import IN, LARGE, assert_same, fc
from tests.harness import ROOT, server_environment, wait_until
from tests.server.stubs import integers


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, cwd=ROOT, env=server_environment(), stderr=subprocess.PIPE, text=True)


def errors_of(process):
    try:
        errors = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return errors


@pytest.mark.parametrize("mode", ["idle", "busy"])
def test_after_a_fork_parent_and_child_each_have_their_own_connection(server, layer, transport, mode):
    errors_of(python("-m", "tests.client.forker", server.address, layer, transport, mode))


def test_a_program_that_never_closes_its_client_ends_quietly_and_without_torch(server, layer, transport):
    program = f"""
import sys, numpy, fuseline
client = fuseline.Client({server.address!r}, transport={transport!r})
kept = client.dense({layer!r}, client.empty(({LARGE}, {IN}))), client.matvec({layer!r}, [1] * {IN})
assert "torch" not in sys.modules
"""
    assert errors_of(python("-c", program)) == ""


def test_a_client_killed_in_mid_call_leaks_nothing(gated, transport):
    def regions():
        maps = [each for process in gated.family() for each in process.memory_maps(grouped=False)]
        return [each for each in maps if "memfd:fuseline" in each.path]

    program = f"""
import fuseline
client = fuseline.Client({gated.address!r}, transport={transport!r})
client.dense("gated", client.empty(({LARGE}, {IN})))
"""
    with gated.switch("gate"), python("-c", program) as process:
        gated.wait_until_held()
        assert bool(regions()) == (transport == "shm")
        process.kill()
    for name in ("fuseline_shared_memory_bytes", "fuseline_queue_depth", "fuseline_queue_bytes"):
        wait_until(lambda name=name: gated.metric(name) == 0, what=f"{name} to be 0")
    assert not regions()
    with Client(gated.address, transport=transport) as client:
        assert_same(client.dense("gated", x := integers(LARGE, IN)), fc(x))


def test_a_child_forked_in_the_middle_of_an_upload_raises_and_the_upload_goes_on(gated, monkeypatch):
    # With an RPC in progress, the threads that grpcio starts in a child may crash it before it runs any code.
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    program = f"""
import os, sys, fuseline
client = fuseline.Client({gated.address!r})

def fork(_):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    try:
        client.dense("fc", [1] * {IN})
    except fuseline.FailedPreconditionError as error:
        print(error, file=sys.stderr, flush=True)
    os._exit(0)

client.put_layer("forked", [[2]], progress=fork, replace=True)
assert client.dense("forked", [3]) == 6
"""
    assert "'spawn' or 'forkserver'" in errors_of(python("-c", program))
