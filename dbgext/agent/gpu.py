"""Which GPU the rank computes on, and where its NCCL listens. Nothing here starts CUDA or makes a context."""

import contextlib
import ctypes
import functools
import os
import sys

from dbgext.agent import settings, torch_api
from dbgext.agent.torch_types import Device
from dbgext.protocol.messages.common import Params
from dbgext.protocol.messages.devices import GpuUse

_DEFAULT_RAS_ADDRESS = "localhost:28028"
_UNNAMED_BACKEND = "undefined"  # torch then takes NCCL for tensors on a GPU.


def has_started_cuda() -> bool:
    try:
        return bool(sys.modules["torch.cuda"].is_initialized())
    except (KeyError, AttributeError):  # Not imported, or only half.
        return False


def memory(device: Device | None) -> tuple[int, int]:
    """Bytes that tensors take, and that the GPU has. Both are counted on the host. By default, of the current GPU."""
    cuda = sys.modules["torch.cuda"]
    index = device.index if device and device.type == "cuda" else cuda.current_device()
    allocated = cuda.memory_stats_as_nested_dict(index)["allocated_bytes"]["all"]["current"]
    return allocated, _size_of(index)


@functools.cache
def _size_of(device: int) -> int:
    return int(sys.modules["torch.cuda"].get_device_properties(device).total_memory)


def describe(_params: Params) -> GpuUse:
    if not has_started_cuda():
        return {"uuid": None, "ras_address": None}
    return {"uuid": _uuid(), "ras_address": _ras_address()}


def _uuid() -> str | None:
    with contextlib.suppress(OSError, AttributeError):  # Not NVIDIA's driver.
        if (device := _own_device(_devices_in_use())) is not None:
            return str(sys.modules["torch.cuda"].get_device_properties(device).uuid)
    return None


def _devices_in_use() -> list[int]:
    """Those on which the job has a context. The current device would not do: each thread has its own."""
    driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    found = []
    for device in range(sys.modules["torch.cuda"].device_count()):
        flags, is_active = ctypes.c_uint(), ctypes.c_int()
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active.value:
            found.append(device)
    return found


def _own_device(in_use: list[int]) -> int | None:
    """None where that would be a guess, which could blame a rank for another's GPU."""
    local_rank = settings.local_rank(os.environ)
    if local_rank in in_use:
        return local_rank
    if len(in_use) > 1:  # Many jobs leave a stray context on the first device.
        in_use = [device for device in in_use if device != 0]
    return in_use[0] if len(in_use) == 1 else None


def _ras_address() -> str | None:
    backends = [torch_api.backend_name(group) for group in torch_api.groups().values()]
    # Before any group too: the rank may hold the GIL from its first one on.
    uses_nccl = not backends or any("nccl" in backend or backend == _UNNAMED_BACKEND for backend in backends)
    if not uses_nccl or os.environ.get("NCCL_RAS_ENABLE") == "0":
        return None
    return os.environ.get("NCCL_RAS_ADDR") or _DEFAULT_RAS_ADDRESS
