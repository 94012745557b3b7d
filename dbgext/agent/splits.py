"""The splits of the latest all_to_all calls. A recorder has only their sums."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dbgext.protocol.messages.communication import Splits


class _Side(NamedTuple):
    shape: Sequence[int]
    rows: tuple[int, ...]  # For each rank. Empty if all get as many.

    def elements(self, ranks: int) -> list[int]:
        width = math.prod(self.shape[1:])
        return [int(count) * width for count in self.rows or [self.shape[0] // ranks] * ranks]


# Hosts read their splits from the device, so they are never many of these calls ahead.
_latest: deque[tuple[str, int, float, _Side, _Side]] = deque(maxlen=16)


def noting(original: Callable[..., object]) -> Callable[..., object]:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> object:
        try:
            received, sent, received_rows, sent_rows = args[:4]
            sides = _Side(sent.shape, tuple(sent_rows)), _Side(received.shape, tuple(received_rows))
            if all(type(count) is int for side in sides for count in side.rows):
                _latest.append((self.group_name, self.size(), time.time(), *sides))
        except (AttributeError, RuntimeError, TypeError, ValueError):
            pass  # Called in a way that torch itself does not.
        return original(self, *args, **kwargs)

    return wrapper


def describe() -> list[Splits]:
    described: list[Splits] = []
    for group, ranks, began, sent, received in list(_latest):
        with contextlib.suppress(IndexError, RuntimeError, TypeError):
            sends, receives = sent.elements(ranks), received.elements(ranks)
            described.append({"group": group, "began": began, "sends": sends, "receives": receives})
    return described
