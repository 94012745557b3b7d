"""Sums of the job's tensors, at a bounded cost."""

import functools
import sys
from collections.abc import Callable
from typing import cast

from dbgext.agent import torch_names as names
from dbgext.agent.torch_types import Tensor

# Elements that one reading may take. A device reads a hundred times as fast.
_MOST_ON_HOST, _MOST_ON_DEVICE = 1 << 18, 1 << 26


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


def in_two_parts(flat_data: Tensor) -> list[Tensor]:
    """Their sums. Before a softmax or a normalisation, gradients add up to 0, and would keep a single sum as it is."""
    return list(map(total, flat_data.tensor_split([flat_data.numel() * 3 // 8])))


def norms(datas: list[Tensor]) -> list[Tensor]:
    """In one call for each kind, which on a device is one kernel."""
    torch = sys.modules["torch"]
    found: dict[int, Tensor] = {}
    kinds: dict[tuple[object, object], list[int]] = {}
    for place, data in enumerate(datas):
        kinds.setdefault((data.device, data.dtype), []).append(place)
    for (_, dtype), places in kinds.items():
        is_wide = dtype == torch.float64
        results = _norm_of_each()([datas[place] for place in places], dtype=None if is_wide else torch.float32)
        found |= dict(zip(places, [each.to(torch.float32) for each in results] if is_wide else results, strict=True))
    return [found[place] for place in range(len(datas))]


@functools.cache
def _norm_of_each() -> Callable[..., list[Tensor]]:
    return cast(Callable[..., list[Tensor]], names.NORM_OF_EACH.get())
