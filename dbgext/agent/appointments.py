"""Holding the training thread at a given step, while another thread reads its values.

The training thread only waits, and for a bounded time. Whatever the reader does cannot keep it longer.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from dbgext.agent import captures, gpu
from dbgext.agent.torch_types import Stream
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.comparing import Unit


@dataclass
class Visit:
    unit: Unit
    count: int
    longest_pause: float
    arrived: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    arrived_at: float | None = None  # It stays None if the thread came too late.
    stream: Stream | None = None  # The one on which the thread computes.


booked: Visit | None = None
_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def book(visit: Visit) -> Iterator[None]:
    global booked
    if not _one_at_a_time.acquire(blocking=False):
        raise DbgextError("another `compare` is still running on it. Try again when that has ended")
    booked = visit
    try:
        yield
    finally:
        booked = None
        visit.released.set()
        _one_at_a_time.release()


def keep(unit: Unit, count: int) -> None:
    """On the training thread."""
    visit = booked
    if visit is None or visit.unit != unit or count < visit.count or visit.arrived.is_set():
        return
    if count == visit.count and not captures.is_under_way():
        visit.stream = sys.modules["torch.cuda"].current_stream() if gpu.has_started_cuda() else None
        visit.arrived_at = time.monotonic()
    visit.arrived.set()
    if visit.arrived_at:
        visit.released.wait(visit.longest_pause)
