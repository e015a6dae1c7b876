"""Host memory for the state or the gradient of a GPU's parameter.

torch's host allocator rounds sizes up to a power of two, and hands freed memory on without waiting
for our kernels. So each tensor has a mapping of its own, which the library pins.
"""

from __future__ import annotations

import mmap
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .. import _native
from .._torch_internals import local, spec_of, wrap_shard
from .storage import address_of


class Shortage(RuntimeError):
    """Pinned memory could not be had."""

    def explained(self, option: str, size: int, purpose: str) -> RuntimeError:
        return RuntimeError(
            f"{option}=True needs {size / 2**30:.2f} GiB ({size} bytes) of pinned host memory "
            f"for {purpose}, and could not get it: {self}"
        )


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized()) and torch.cuda.is_current_stream_capturing()


class _Mapping(mmap.mmap):
    gpu: int
    address = 0  # until it is pinned
    device_address: int
    process: int
    # At the interpreter's exit, this module's names may be gone before a mapping is.
    _is_exiting = staticmethod(sys.is_finalizing)

    def __del__(self) -> None:
        # CUDA cannot be called in a forked child, and may be gone at the interpreter's exit.
        if self.address and not self._is_exiting() and self.process == os.getpid():
            _dropped.append(self)
            _unpin_dropped()


_mappings: WeakValueDictionary[int, _Mapping] = WeakValueDictionary()
_gpus: set[int] = set()  # that have had any
# Unpinning waits for the GPU, which would spoil a graph that is being captured.
_dropped: list[_Mapping] = []


def _unpin_dropped() -> None:
    while _dropped and not is_capturing():
        mapping = _dropped.pop()
        address, mapping.address = mapping.address, 0
        _mappings.pop(address, None)
        _native.unpin(mapping.gpu, address)


def gpu_of(param: Tensor) -> int | None:
    shard = local(param)
    return shard.device.index if shard.is_cuda else None


def is_ours(tensor: Tensor) -> bool:
    return bool(_mappings) and address_of(tensor) in _mappings


def wait_for_steps() -> None:
    """The host must not touch pinned state while a kernel may still be stepping it."""
    for gpu in list(_gpus) if _mappings else ():
        torch.cuda.synchronize(gpu)


def available_bytes() -> int:
    """The system would rather kill the process than refuse a mapping, so this is asked first."""
    return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])


def expect_available(size: int) -> None:
    if size > (available := available_bytes()):
        raise Shortage(f"the machine has {available / 2**30:.2f} GiB available")


def empty_like(tensor: Tensor, gpu: int) -> Tensor:
    """`tensor` has elements, and they fill a block of memory."""
    _unpin_dropped()
    expect_available(tensor.nbytes)
    try:
        mapping = _Mapping(-1, tensor.nbytes)
        flat = torch.frombuffer(mapping, dtype=tensor.dtype)
        mapping.device_address = _native.pin(gpu, flat.data_ptr(), tensor.nbytes)
    except (OSError, RuntimeError) as error:
        raise Shortage(str(error)) from None
    mapping.gpu, mapping.process, mapping.address = gpu, os.getpid(), flat.data_ptr()
    _mappings[mapping.address] = mapping
    _gpus.add(gpu)
    return flat.as_strided(tensor.shape, tensor.stride()).detach()


def copy_of(value: Tensor, gpu: int) -> Tensor:
    shard, spec = local(value).detach(), spec_of(value)
    copy = empty_like(shard, gpu).copy_(shard)
    return copy if spec is None else wrap_shard(copy, spec, value.shape, value.stride())


def gpu_with(tensor: Tensor) -> int:
    return _mappings[address_of(tensor)].gpu


def _bytes_on_gpu(mapping: _Mapping) -> Tensor:
    data = (mapping.device_address, False)
    interface = {"shape": (len(mapping),), "typestr": "|u1", "data": data, "version": 2}
    # The tensor keeps this object, and so the mapping.
    owner = SimpleNamespace(mapping=mapping, __cuda_array_interface__=interface)
    return torch.as_tensor(owner, device=torch.device("cuda", mapping.gpu))


def seen_from_gpu(tensor: Tensor) -> Tensor:
    """The same memory as a tensor of its GPU, with a storage of its own."""
    flat = _bytes_on_gpu(_mappings[address_of(tensor)]).view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
