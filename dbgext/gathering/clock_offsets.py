"""The ranks' clocks against ours, from small requests: a large reply's time on the way skews the estimate."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TypeAlias

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.replies import Answer, Json, Replies

Ask: TypeAlias = Callable[[str, Json, list[int] | None], Replies]

_ROUNDS = 4
_GOOD_ENOUGH_S = 0.0005


def best_readings(ask: Ask, answers: Iterable[Answer]) -> dict[str, Answer]:
    """For each host, the answer that had the shortest round trip. Hosts that read well enough are not asked again."""
    best: dict[str, Answer] = {}
    with contextlib.suppress(DbgextError):
        for round_number in range(_ROUNDS + 1):
            answered = set()
            for answer in answers:
                answered.add(answer.host)
                if answer.host not in best or answer.clock_error < best[answer.host].clock_error:
                    best[answer.host] = answer
            unsure = [best[host].rank for host in answered if best[host].clock_error > _GOOD_ENOUGH_S]
            if not unsure or round_number == _ROUNDS:
                break
            answers = ask("ping", {}, sorted(unsure)).answers
    return best
