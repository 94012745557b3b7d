"""Copying a tensor of the job's to the host's memory, from a thread of ours, while the job may free or fill it."""

import contextlib
import sys
import time
from collections.abc import Iterator

from dbgext.agent import captures, tensors
from dbgext.agent import torch_names as names
from dbgext.agent.torch_types import Tensor
from dbgext.protocol.errors import DbgextError

# Of the memory that a view spans, which can be far more than it holds. On a device, each piece waits for the stream.
_HOST_PIECE_BYTES, _DEVICE_PIECE_BYTES = 2 << 20, 64 << 20
_POLL_S = 0.002
_FREED = "its memory is freed, as FSDP does between uses"


def numpy_dtype(data: Tensor) -> object:
    """The torch type that holds its values, and that numpy has too."""
    torch = sys.modules["torch"]
    if data.is_floating_point() and data.element_size() < 4 and data.dtype != torch.float16:
        return torch.float32
    return torch.complex64 if data.is_complex() and data.element_size() < 8 else data.dtype


def to_host(data: Tensor, patience: float) -> Tensor:
    copy: Tensor = sys.modules["torch"].empty(data.shape, dtype=numpy_dtype(data), device="cpu")
    copy_into(copy, data, patience)
    return copy


def copy_into(copy: Tensor, data: Tensor, patience: float) -> None:
    if not data.numel():
        return
    if not tensors.has_storage(data):
        raise DbgextError(_FREED)
    with contextlib.nullcontext() if data.is_cpu else _caught_up(data, patience):
        _copy_in_pieces(copy, data)


def _copy_in_pieces(copy: Tensor, data: Tensor) -> None:
    if tensors.span(data) * data.element_size() > (_HOST_PIECE_BYTES if data.is_cpu else _DEVICE_PIECE_BYTES):
        dim = max(range(data.dim()), key=lambda each: (data.shape[each] > 1) * data.stride()[each])
        half = data.shape[dim] // 2
        for start, length in ((0, half), (half, data.shape[dim] - half)):
            _copy_in_pieces(copy.narrow(dim, start, length), data.narrow(dim, start, length))
    elif (piece := tensors.copy_on_host(data) if data.is_cpu else _from_device(data)) is not None:
        copy.copy_(piece.conj() if data.is_conj() else piece)
    else:
        raise DbgextError(_FREED)


@contextlib.contextmanager
def _caught_up(data: Tensor, patience: float) -> Iterator[None]:
    """A copy would wait for the stream too, but could not be given up."""
    cuda = sys.modules["torch.cuda"]
    if data.device.type != "cuda":
        raise DbgextError(f"it is on a device of the type {data.device.type}. Add .cpu()")
    with captures.none_beginning(), cuda.device(data.device):
        if captures.is_under_way():
            raise DbgextError("the rank is capturing a CUDA graph. Try again")
        stream, deadline = cuda.current_stream(), time.monotonic() + patience
        queued = stream if stream.query() or not patience else stream.record_event()
        while not queued.query():
            if time.monotonic() > deadline:
                raise DbgextError(f"its GPU has not done the queued work in {patience:.3g} s, and may hang")
            time.sleep(_POLL_S)
        yield


def _from_device(data: Tensor) -> Tensor | None:
    """By address, and with no kernel: one that met freed memory would end the job. None if it was freed meanwhile."""
    names.READBACK.require()
    torch, storage = sys.modules["torch"], data.untyped_storage()
    address, size = storage.data_ptr(), data.element_size()
    if not address:
        return None
    start = address + data.storage_offset() * size
    copied = names.STORAGE_AT.get()(start, data.device, tensors.span(data) * size).cpu()
    piece: Tensor = torch.empty(0, dtype=data.dtype, device="cpu").set_(copied, 0, data.shape, data.stride())
    return piece if storage.data_ptr() == address else None
