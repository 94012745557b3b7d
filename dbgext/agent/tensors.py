"""Reading the job's tensors while it runs on. Nothing here imports torch."""

import ctypes
import functools
import sys
from typing import Any

from dbgext.agent import torch_names as names
from dbgext.agent.atomic import call, has_gil, undisturbed
from dbgext.agent.torch_types import Tensor

_CHUNK_BYTES = 4 << 20  # The job waits for the GIL meanwhile.
_LEAST_SPAN = 1 << 20  # Elements that a view may span, however few it has.


def is_tensor(value: object) -> bool:
    # By type: isinstance would read `__class__`, which a proxy object may compute.
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def local_data(tensor: Any, may_be_empty: bool = False) -> Tensor | None:
    """Its dense local data, detached. None if reading that could run a collective or foreign code."""
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor and hasattr(type(tensor), names.LOCAL_SHARD):
        tensor = getattr(tensor, names.LOCAL_SHARD)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and not _is_flat_parameter(tensor):
        return None
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_neg():
        return None
    return tensor.detach() if may_be_empty or tensor.numel() else None


def _is_flat_parameter(tensor: object) -> bool:
    return type(tensor).__module__.startswith("torch.distributed.fsdp.")


def span(data: Tensor) -> int:
    """From its first element in memory to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(data.shape, data.stride(), strict=True))


def has_storage(data: Tensor) -> bool:
    """FSDP frees the storage of parameters."""
    return data.untyped_storage().nbytes() >= (data.storage_offset() + span(data)) * data.element_size()


def plain_data(tensor: object, most: int) -> Any | None:
    """Its local data, to be read from any thread. None if that is over `most` elements, or cannot be read."""
    data = local_data(tensor)
    if data is None or data.is_complex() or data.numel() > most or span(data) > max(most, _LEAST_SPAN):
        return None
    if data.is_cpu:
        return copy_on_host(data)
    return data if has_storage(data) else None


def copy_on_host(tensor: Tensor) -> Tensor | None:
    """Operators let go of the GIL, and FSDP could free the storage under them. None if it has done so meanwhile."""
    storage = tensor.untyped_storage()
    storage_size = storage.nbytes()
    if not has_gil() or not storage_size or not has_storage(tensor):
        return None
    move = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(("memmove", ctypes.pythonapi))
    copy: Tensor = sys.modules["torch"].empty(span(tensor), dtype=tensor.dtype, device="cpu")
    address, length = storage.data_ptr(), span(tensor) * tensor.element_size()
    start = address + tensor.storage_offset() * tensor.element_size()
    for at in range(0, length, _CHUNK_BYTES):
        chunk = functools.partial(move, copy.data_ptr() + at, start + at, min(_CHUNK_BYTES, length - at))
        now = zip(map(call, [storage.data_ptr]), map(call, [storage.nbytes]), strict=True)
        if_unchanged = filter(None, map({(address, storage_size): chunk}.get, now))  # Lazy: checked as it is moved.
        if not undisturbed(functools.partial(list, map(call, if_unchanged)))[0]:
            return None
    return copy.as_strided(tensor.shape, tensor.stride())
