"""Reading the job's tensors while it runs on. Nothing here imports torch."""

import ctypes
import functools
import sys
from typing import Any

from dbgext.agent import torch_names as names
from dbgext.agent.atomic import call, has_gil, undisturbed

_CHUNK_BYTES = 4 << 20  # The job waits for the GIL meanwhile.
_LEAST_SPAN = 1 << 20  # Elements that a view may span, however few it has.


def is_tensor(value: object) -> bool:
    # By type: isinstance would read `__class__`, which a proxy object may compute.
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def plain_data(tensor: Any, most: int) -> Any | None:
    """Its dense local data, or None if that is over `most` elements, or could run a collective or foreign code."""
    torch = sys.modules["torch"]
    tensor = vars(tensor).get(names.LOCAL_SHARD, tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_complex() or tensor.is_neg():
        return None
    tensor = tensor.detach()
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    if not 0 < tensor.numel() <= most or span > max(most, _LEAST_SPAN):
        return None
    storage = tensor.untyped_storage()
    if (size := storage.nbytes()) < (tensor.storage_offset() + span) * tensor.element_size():
        return None  # FSDP frees the storage of parameters.
    return _copy(tensor, span, size) if tensor.device.type == "cpu" else tensor


def _copy(tensor: Any, span: int, storage_size: int) -> Any | None:
    """Operators let go of the GIL, and FSDP could free the storage under them. None if it has done so meanwhile."""
    if not has_gil():
        return None
    move = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(("memmove", ctypes.pythonapi))
    storage, copy = tensor.untyped_storage(), sys.modules["torch"].empty(span, dtype=tensor.dtype, device="cpu")
    address, length = storage.data_ptr(), span * tensor.element_size()
    start = address + tensor.storage_offset() * tensor.element_size()
    for at in range(0, length, _CHUNK_BYTES):
        chunk = functools.partial(move, copy.data_ptr() + at, start + at, min(_CHUNK_BYTES, length - at))
        now = zip(map(call, [storage.data_ptr]), map(call, [storage.nbytes]), strict=True)
        if_unchanged = filter(None, map({(address, storage_size): chunk}.get, now))  # Lazy: checked as it is moved.
        if not undisturbed(functools.partial(list, map(call, if_unchanged)))[0]:
            return None
    return copy.as_strided(tensor.shape, tensor.stride())
