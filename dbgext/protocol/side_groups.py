"""Groups that a thread of the job's own keeps going beside training, such as a heartbeat's.

They make a stuck rank look as if it moved, and no two ranks look alike.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from dbgext.protocol.messages.communication import Communication
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.messages.stacks import NATIVE_THREADS

MOVING_S = 1.0
_LONGEST_BEAT_S = 10.0
_BEATS = 4


class _Act(NamedTuple):
    group: str
    began: float
    ended: float | None  # None while it is pending.
    thread: int


def side_groups(body: LookReply) -> set[str]:
    """By name. Their last few operations came from such a thread, none is stuck, and the next is not overdue."""
    communication = body.get("communication")
    threads = body["stacks"]["threads"] if "stacks" in body else []
    beside = {thread["id"] for thread in threads if not (thread["main"] or thread["name"].startswith(NATIVE_THREADS))}
    if not communication or not beside:
        return set()
    by_group: dict[str, list[_Act]] = {}
    for act in sorted(_acts(communication), key=lambda act: act.began):
        by_group.setdefault(act.group, []).append(act)
    now = communication.get("time", 0.0)
    return {
        name
        for name, acts in by_group.items()
        if all(act.thread in beside for act in acts[-_BEATS:]) and _goes_on(acts, now)
    }


def is_training(body: LookReply) -> bool:
    """Whether a rank that has just communicated has done so in any other group. Without a record, it may have."""
    if not (communication := body.get("communication")) or not (beside := side_groups(body)):
        return True
    times = (max(act.began, act.ended or 0.0) for act in _acts(communication) if act.group not in beside)
    return communication.get("time", 0.0) - max(times, default=0.0) < MOVING_S


def is_waiting(body: LookReply) -> bool:
    """Whether something has long been pending."""
    communication = body.get("communication") or Communication(recorders=[])
    return any(_is_stuck(act, communication.get("time", 0.0)) for act in _acts(communication))


def _goes_on(acts: list[_Act], now: float) -> bool:
    beat = max((b.began - a.began for a, b in itertools.pairwise(acts[-_BEATS:])), default=0.0)
    is_due = now - acts[-1].began < min(max(2 * beat, MOVING_S), _LONGEST_BEAT_S)
    return is_due and not any(_is_stuck(act, now) for act in acts)


def _is_stuck(act: _Act, now: float) -> bool:
    return act.ended is None and now - act.began >= MOVING_S


def _acts(communication: Communication) -> Iterator[_Act]:
    for recorded in communication["recorders"]:
        ends = recorded.get("completed_ns") or recorded["created_ns"]
        for call, began, ended, done in zip(
            recorded["call"], recorded["created_ns"], ends, recorded["done"], strict=True
        ):
            made = recorded["calls"][call]
            yield _Act(made["group"], began / 1e9, ended / 1e9 if done else None, made["thread"])
    for transfer in communication.get("transfers", []):
        yield _Act(transfer["group"], transfer["created"], transfer["finished"], transfer["waiter"] or 0)
