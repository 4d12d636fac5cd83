"""An upload that has to leave the GPU half way. Host memory stands in for the loan."""

import errno
import tempfile
import weakref

import numpy as np
import pytest
import torch

from fuseline_server.engine.cpu import CpuDevice
from fuseline_server.engine.incoming_weight import IncomingWeight
from tests.server.stubs import integers

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable")

WEIGHT = integers(2500, 4099)
DATA = WEIGHT.data.cast("B")


class Lender(CpuDevice):
    def borrow(self, size):
        loan = torch.empty(size, dtype=torch.uint8)
        self.loan = weakref.ref(loan)
        return loan


@pytest.fixture
def lender():
    return Lender()


@pytest.fixture
def weight(tmp_path, lender):
    weight = IncomingWeight(WEIGHT.shape, torch.float32, tmp_path)
    weight.open(lender)
    yield weight
    weight.close()


@pytest.mark.parametrize("arrived", [0, 35_000_001, len(DATA)])
def test_a_weight_that_leaves_the_gpu_keeps_every_byte(weight, lender, arrived):
    weight.append(DATA[:arrived])
    weight.leave_gpu()
    weight.append(DATA[arrived:])
    assert weight.borrowed
    assert lender.loan() is None
    assert np.array_equal(weight.rows(0, len(WEIGHT)), WEIGHT)


def test_a_weight_stays_on_the_gpu_when_the_disk_is_full(weight, lender, monkeypatch):
    def full_disk(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full_disk)
    weight.append(DATA)
    weight.leave_gpu()
    assert lender.loan() is not None
    assert np.array_equal(weight.rows(0, len(WEIGHT)), WEIGHT)
