"""Clients and servers are upgraded at different times, so each must work with a release of the other."""

import json
from itertools import product
from pathlib import Path

import pytest

from tests.released import caller
from tests.released.releases import CURRENT

PAIRINGS = product(("released_client", "released_server"), ("Client", "AsyncClient"), ("grpc", "shm"))


@pytest.fixture(scope="module", params=list(PAIRINGS), ids="-".join)
def failures(request, release, released_server, server):
    """One process runs all the checks for a pairing."""
    old_side, client_class, transport = request.param
    tree, peer = (release, server) if old_side == "released_client" else (CURRENT, released_server)
    report = json.loads(tree.python(caller.__file__, peer.address, client_class, transport))
    assert Path(report["package"]).is_relative_to(tree.root / "client")
    return report["failures"]


@pytest.mark.parametrize("check", caller.CHECKS)
def test_a_program_works_across_releases(failures, check):
    if failures[check]:
        pytest.fail(failures[check], pytrace=False)
