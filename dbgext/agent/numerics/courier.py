"""Bringing numbers from a device to the host, which never waits for them.

They are copied into pinned memory behind the job's own work. Whether they have come is read off that memory, so that
looking needs no CUDA call, and is safe on any thread and on a device that hangs.
"""

import ctypes
import functools
import itertools
import sys
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from dbgext.agent.torch_types import Tensor

MOST_NUMBERS = 2047
_SLOT_BYTES = 4 * (MOST_NUMBERS + 1)
_SLOTS = 64  # For how many steps the host may be ahead. Beyond that, steps go unchecked.
_BLANK_BYTE = 0x8B
_BLANK = int.from_bytes(bytes([_BLANK_BYTE]) * 4, "little")
_SEALS = 1 << 20  # Whole numbers that float32 holds.

Deliver: TypeAlias = Callable[[list[float]], None]


class _Slot(NamedTuple):
    number: int
    seal: int  # The device writes it after the numbers. It tells them from what an earlier step or a fault has left.
    places: list[int]  # Of its numbers, among the parcel's.


@dataclass
class _Parcel:
    numbers: list[float]
    deliver: Deliver
    slots: list[_Slot] = field(default_factory=list)


_under_way: deque[_Parcel] = deque()
_free = deque(range(_SLOTS))
_seals = itertools.cycle(range(1, _SEALS))
_collecting = threading.Lock()


@functools.cache
def _pinned() -> tuple[Tensor, int]:
    torch = sys.modules["torch"]
    memory: Tensor = torch.empty(_SLOTS, MOST_NUMBERS + 1, dtype=torch.float32, device="cpu", pin_memory=True)
    return memory, memory.data_ptr()


def send(scalars: list[Tensor], deliver: Deliver) -> None:
    """`deliver` gets their values once they have come, in the order of sending."""
    by_device: dict[object, list[int]] = {}
    for place, scalar in enumerate(scalars):
        by_device.setdefault(scalar.device, []).append(place)
    collect()
    if len(by_device) > len(_free):
        return
    parcel = _Parcel([0.0] * len(scalars), deliver)
    for places in by_device.values():
        own = [scalars[place] for place in places]
        if own[0].is_cpu:
            _put(parcel, places, read_now(own))
        else:
            parcel.slots.append(_copy(own, places))
    _under_way.append(parcel)
    collect()


def read_now(scalars: list[Tensor]) -> list[float]:
    """On a device, the host waits."""
    return [scalar.item() for scalar in scalars]


def _put(parcel: _Parcel, places: list[int], numbers: list[float]) -> None:
    for place, number in zip(places, numbers, strict=True):
        parcel.numbers[place] = number


def _copy(scalars: list[Tensor], places: list[int]) -> _Slot:
    torch, (memory, address) = sys.modules["torch"], _pinned()
    slot = _Slot(_free.popleft(), next(_seals), places)
    sealed = torch.stack([*scalars, torch.full((), slot.seal, dtype=torch.float32, device=scalars[0].device)])
    _window(address, slot)[:] = bytes([_BLANK_BYTE]) * (4 * (len(places) + 1))
    memory[slot.number, : len(places) + 1].copy_(sealed, non_blocking=True)
    return slot


def _window(address: int, slot: _Slot) -> memoryview:
    raw = (ctypes.c_ubyte * _SLOT_BYTES).from_address(address + slot.number * _SLOT_BYTES)
    return memoryview(raw).cast("B")[: 4 * (len(slot.places) + 1)]


def collect() -> None:
    """Deliver what has come."""
    if not _under_way or not _collecting.acquire(blocking=False):
        return
    try:
        while _under_way:
            parcel = _under_way[0]
            contents = [bytes(_window(_pinned()[1], slot)) for slot in parcel.slots]
            if any(_BLANK in array("I", content) for content in contents):
                return
            _under_way.popleft()
            _free.extend(slot.number for slot in parcel.slots)
            _unpack(parcel, [array("f", content).tolist() for content in contents])
    finally:
        _collecting.release()


def wait(seconds: float) -> None:
    """For a rank that is ending."""
    deadline = time.monotonic() + seconds
    while _under_way and time.monotonic() < deadline:
        time.sleep(seconds / 50)
        collect()


def _unpack(parcel: _Parcel, contents: list[list[float]]) -> None:
    for slot, (*numbers, seal) in zip(parcel.slots, contents, strict=True):
        if seal != slot.seal:
            return
        _put(parcel, slot.places, numbers)
    parcel.deliver(parcel.numbers)
