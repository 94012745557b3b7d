"""An exact digest and a small sketch of a tensor, made block by block where the tensor lives."""

import functools
import math
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dbgext.agent import tensors
from dbgext.agent.torch_types import Tensor

_BLOCK = 1 << 18  # Elements. It bounds the memory.
_MOST_COPIED = 1 << 22  # A smaller tensor on a device is copied to the host, which needs no kernel.
_BUCKETS = 8
_CHAIN = 0x2545F4914F6CDD1D  # Odd.


class Fingerprint(NamedTuple):
    digest: str
    norm: float
    sketch: list[float]


class Fingerprinter:
    """`check` raises once the reading must stop."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._keys = functools.cache(_keys)

    def of(self, data: Tensor) -> Fingerprint | None:
        """None if the job has freed it meanwhile."""
        torch = sys.modules["torch"]
        device = torch.device("cpu") if data.numel() <= _MOST_COPIED else data.device
        factors, signs = self._keys(str(device))
        digest: Tensor = torch.zeros((), dtype=torch.int64, device=device)
        squares: Tensor = torch.zeros((), dtype=torch.float64, device=device)
        sketch: Tensor = torch.zeros(_BUCKETS, dtype=torch.float64, device=device)
        for number, view in enumerate(_blocks(data)):
            self._check()
            if (block := tensors.plain_data(view, _BLOCK)) is None:
                return None
            block = block.to(device).reshape(-1)
            size, bits = block.numel(), block.view(getattr(torch, f"int{8 * block.element_size()}"))
            # Sums of integers wrap around, in any order and on any device alike.
            digest.mul_(_CHAIN).add_((bits.to(torch.int64) * factors[:size]).sum())
            signed = block.to(torch.float64) * signs[:size]
            squares.add_(torch.linalg.vector_norm(signed).square())
            padded = torch.nn.functional.pad(signed, (0, -size % _BUCKETS)) if size % _BUCKETS else signed
            sketch.add_(padded.view(_BUCKETS, -1).sum(1), alpha=1 if zlib.crc32(b"%d" % number) & 1 else -1)
        return Fingerprint(f"{int(digest.item()) % (1 << 64):016x}", math.sqrt(squares.item()), sketch.tolist())


def _keys(device: str) -> tuple[Tensor, Tensor]:
    """The same on every rank, and not from the job's generator."""
    torch = sys.modules["torch"]
    generator = torch.Generator("cpu").manual_seed(0)
    drawn = torch.randint(1 << 62, (_BLOCK,), generator=generator, dtype=torch.int64, device="cpu")
    return (drawn * 2 + 1).to(device), ((drawn >> 40) % 2 * 2 - 1).to(torch.float64).to(device)


def _blocks(data: Tensor) -> Iterator[Tensor]:
    """Views that cover it, each of which is short in memory too."""
    extent = max(data.numel(), tensors.span(data))
    if extent <= _BLOCK:
        yield data
        return
    dim = max((dim for dim in range(data.dim()) if data.shape[dim] > 1), key=data.stride().__getitem__)
    size = data.shape[dim]
    rows = max(size * _BLOCK // extent, 1)
    for start in range(0, size, rows):
        yield from _blocks(data.narrow(dim, start, min(rows, size - start)))
