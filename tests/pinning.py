"""Watches pinned memory. On the CPU a stand-in pins, and parameters count as a GPU's."""

import gc
import mmap

import pytest
import torch
from support import private_module

pinned, native = private_module("_state.pinned"), private_module("_native")


class Driver:
    """Counts what is pinned. As CUDA does, it refuses overlaps, and what it has not pinned."""

    def __init__(self, pin, unpin):
        self.regions, self.limit, self.waits = {}, 2**62, 0
        self.real_pin, self.real_unpin = pin, unpin

    def pin(self, gpu, address, size):
        assert size > 0 and address % mmap.PAGESIZE == 0
        assert all(address + size <= a or a + n <= address for a, n in self.regions.items())
        if self.bytes + size > self.limit:
            raise RuntimeError("cuda:0: CUDA error: out of memory")
        on_device = self.real_pin(gpu, address, size)
        self.regions[address] = size
        return on_device

    def unpin(self, gpu, address):
        del self.regions[address]
        self.real_unpin(gpu, address)

    def wait(self, gpu=None):
        self.waits += gpu is not None  # the tests' own waits name none

    @property
    def bytes(self):
        return sum(-(-size // mmap.PAGESIZE) * mmap.PAGESIZE for size in self.regions.values())


@pytest.fixture(name="driver")
def driver_fixture(device, monkeypatch):
    gc.collect()
    if device == "cpu":
        own = Driver(lambda gpu, address, size: address, lambda *_: None)
        monkeypatch.setattr(
            pinned, "_bytes_on_gpu", lambda m: torch.frombuffer(m, dtype=torch.uint8)
        )
        monkeypatch.setattr(pinned, "gpu_of", lambda param: None if param.is_meta else 0)
        monkeypatch.setattr(torch.cuda, "synchronize", own.wait)
    else:
        own = Driver(native.pin, native.unpin)
    monkeypatch.setattr(native, "pin", own.pin)
    monkeypatch.setattr(native, "unpin", own.unpin)
    yield own
    gc.collect()
    # After a failure its traceback still holds the tensors, and the real library would refuse them.
    for mapping in list(pinned._mappings.values()):
        mapping.__del__()
