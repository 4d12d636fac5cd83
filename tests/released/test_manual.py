"""A release's snippets are programs written against it, and they must survive an upgrade.

So they run with this checkout's client, commands and kernels, as well as its server. Under the released
client they could not notice a lost name or argument, and test_clients.py covers that pairing already.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fuseline import Client
from tests import needs
from tests.docs.pages import blocks, pages
from tests.docs.snippets import can_run, run_page
from tests.harness import Server


def failures_of(some_pages, tree, folder):
    """The pages reuse names such as `fc`, so they take turns on a server that is emptied after each."""
    failures = []
    with Server() as server, Client(server.address) as client:
        for page in some_pages:
            (folder / page).mkdir(parents=True)
            try:
                run_page(page, server, folder / page, tree)
            except AssertionError as error:
                failures.append(f"=== {page}\n{error}\n")
            for layer in client.layers():
                client.delete_layer(layer.name)
    return "".join(failures)


def test_every_page_runs_from_top_to_bottom(release, tmp_path):
    """The pages are known only once the release is unpacked, so one test runs them all, two at a time."""
    runnable = [page for page in pages(release.root) if any(map(can_run, blocks(page, release.root)))]
    assert "README.md" in runnable
    with ThreadPoolExecutor() as pool:
        halves = [pool.submit(failures_of, runnable[first::2], release.root, tmp_path) for first in (0, 1)]
    if failures := "".join(half.result() for half in halves):
        pytest.fail(failures, pytrace=False)


def test_no_block_was_left_out_for_want_of_a_program(release):
    every_block = (block for page in pages(release.root) for block in blocks(page, release.root))
    left_out = [block for block in every_block if block.needs not in (None, "gpu") and not can_run(block)]
    if left_out:
        needs.missing("; ".join(f"the released {block} needs {block.needs} on PATH" for block in left_out))
