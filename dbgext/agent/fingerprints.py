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


class _Bench(NamedTuple):
    """On one device. The buffers serve all blocks: new ones would take longer than the sums."""

    factors: Tensor
    signs: Tensor
    integers: Tensor
    floats: Tensor


class Fingerprinter:
    """`check` raises once the reading must stop."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._bench_on = functools.cache(_make_bench)

    def of(self, data: Tensor) -> Fingerprint | None:
        """None if the job has freed it meanwhile."""
        torch = sys.modules["torch"]
        device = "cpu" if data.numel() <= _MOST_COPIED else str(data.device)
        bench = self._bench_on(device)
        digest: Tensor = torch.zeros((), dtype=torch.int64, device=device)
        squares: Tensor = torch.zeros((), dtype=torch.float64, device=device)
        sketch: Tensor = torch.zeros(_BUCKETS, dtype=torch.float64, device=device)
        for number, view in enumerate(_blocks(data)):
            self._check()
            if (block := tensors.plain_data(view, _BLOCK)) is None:
                return None
            block = block.to(device).reshape(-1)
            digest.mul_(_CHAIN).add_(_hash(block, bench))
            signed = _with_signs(block, bench)
            squares.add_(torch.linalg.vector_norm(signed).square())
            sketch.add_(signed.view(_BUCKETS, -1).sum(1), alpha=1 if zlib.crc32(b"%d" % number) & 1 else -1)
        return Fingerprint(f"{int(digest.item()) % (1 << 64):016x}", math.sqrt(squares.item()), sketch.tolist())


def _hash(block: Tensor, bench: _Bench) -> Tensor:
    """Sums of integers wrap around, in any order and on any device alike. Words of 32 bits leave room to carry."""
    words = block.view(getattr(sys.modules["torch"], f"int{min(8 * block.element_size(), 32)}"))
    return bench.integers[: words.numel()].copy_(words).mul_(bench.factors[: words.numel()]).sum()


def _with_signs(block: Tensor, bench: _Bench) -> Tensor:
    """Padded to fill the buckets."""
    size = block.numel()
    padded = bench.floats[: size + -size % _BUCKETS]
    padded[:size].copy_(block).mul_(bench.signs[:size])
    padded[size:].zero_()
    return padded


def _make_bench(device: str) -> _Bench:
    """Its random numbers are the same on every rank, and not from the job's generator."""
    torch = sys.modules["torch"]
    generator = torch.Generator("cpu").manual_seed(0)
    drawn = torch.randint(1 << 62, (2 * _BLOCK,), generator=generator, dtype=torch.int64, device="cpu")
    signs = ((drawn[:_BLOCK] >> 40) % 2 * 2 - 1).to(torch.float64).to(device)
    factors = (drawn * 2 + 1).to(device)
    return _Bench(factors, signs, torch.empty_like(factors), torch.empty_like(signs))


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
