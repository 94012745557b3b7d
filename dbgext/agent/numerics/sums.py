"""Sums of the job's tensors, at a bounded cost."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType

from dbgext.agent import torch_names as names
from dbgext.agent.torch_types import Tensor

# Elements that one reading may take. A device reads a hundred times as fast.
_MOST_ON_HOST, _MOST_ON_DEVICE = 1 << 20, 1 << 26


@functools.cache
def _guards() -> list[Callable[[], AbstractContextManager[object]]]:
    return [names.NO_TORCH_FUNCTION.get(), names.NO_TORCH_DISPATCH.get()]


class Aside:
    """Our operators stay out of the job's modes, which count, trace or redirect them."""

    def __enter__(self) -> None:
        self._guards = [guard() for guard in _guards()]
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)


def budget(data: Tensor) -> int:
    return _MOST_ON_HOST if data.is_cpu else _MOST_ON_DEVICE


def flat(data: Tensor) -> Tensor | None:
    """In the order of memory. None if that would take a large copy."""
    if not data.is_contiguous():
        data = data.permute(sorted(range(data.dim()), key=data.stride().__getitem__, reverse=True))
    return data.reshape(-1) if data.is_contiguous() or data.numel() <= _MOST_ON_HOST else None


def is_float(data: Tensor) -> bool:
    """Not of 8 bits, which have no arithmetic."""
    return data.is_floating_point() and data.element_size() > 1


def total(data: Tensor) -> Tensor:
    return data.sum(dtype=sys.modules["torch"].float32)


def tilted_total(flat_data: Tensor) -> Tensor:
    """One part less the other. Before a softmax or a normalisation, gradients add up to 0, and keep a plain sum."""
    cut = flat_data.numel() * 3 // 8
    return total(flat_data[cut:]).add_(total(flat_data[:cut]), alpha=-1)


def norm(data: Tensor) -> Tensor:
    torch = sys.modules["torch"]
    precision = torch.float32 if data.element_size() < 4 else None
    result: Tensor = torch.linalg.vector_norm(data, dtype=precision)
    return result.to(torch.float32)
