"""The ranks' clocks against ours, from small requests: a large reply's time on the way skews the estimate."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from dbgext.gathering.asking import Asker
from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.handlers import Reply
from dbgext.protocol.replies import Answer

_ROUNDS = 4
_GOOD_ENOUGH_S = 0.0005


class Reading(NamedTuple):
    rank: int
    offset: float
    error: float


def best_readings(ask: Asker, known: Iterable[Answer[Reply]]) -> dict[str, Reading]:
    """For each host, the reading that had the shortest round trip. Hosts that read well enough are not asked again."""
    best: dict[str, Reading] = {}
    readings = _readings(known)
    with contextlib.suppress(DbgextError):
        for round_number in range(_ROUNDS + 1):
            for host, reading in readings:
                if host not in best or reading.error < best[host].error:
                    best[host] = reading
            unsure = {best[host].rank for host, _ in readings if best[host].error > _GOOD_ENOUGH_S}
            if not unsure or round_number == _ROUNDS:
                break
            readings = _readings(ask.whole(handlers.PING({}), sorted(unsure)).answers)
    return best


def _readings(answers: Iterable[Answer[Reply]]) -> list[tuple[str, Reading]]:
    return [(answer.host, Reading(answer.rank, answer.clock_offset, answer.clock_error)) for answer in answers]
