"""Step 2, outside torch: who can end a wait for a lock, a file or a key, and the job in which nobody can end any.

The kernel names a lock's holder. A key's writer may show in the keys like it. Of a file it is only known that some rank
that does not wait for it may yet write it.
"""

import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from dbgext.analysis.hangs.facts import STILL_S, Facts, Strength
from dbgext.analysis.hangs.waits import Wait, is_polling
from dbgext.protocol.messages.stacks import OutsideWait
from dbgext.protocol.places import is_same_file, own_frame
from dbgext.tables.look import Look

_NUMBER = re.compile(r"\d+")


class WaitForPeers(NamedTuple):
    waits: list[Wait]
    peers: set[int]
    is_guess: bool  # Only one of the peers could end it, or none.


def waits_for_peers(facts: Facts, ranks: set[int]) -> Iterator[WaitForPeers]:
    """Those of these ranks. Waits go together if they are for the same peers, or else at the same line."""
    alike: dict[Hashable, list[Wait]] = {}
    peers = _Peers(facts)
    for rank in sorted(ranks):
        outside = facts.outside[rank]
        if outside["via"] in ("lock", "file", "key", "condition") and not is_polling(facts.look.rank[rank]):
            known = peers.known(rank, outside)
            wait = _wait(facts, rank, min([outside["seconds"], *(peers.held_for(each, outside) for each in known)]))
            alike.setdefault((outside["via"], known or own_frame(facts.look.stack_of(rank))), []).append(wait)
    for waits in alike.values():
        outside = facts.outside[waits[0].rank]
        if known := peers.known(waits[0].rank, outside):
            yield WaitForPeers(waits, set(known), is_guess=False)
            continue
        others = facts.look.rank.keys() - {wait.rank for wait in waits}
        waiting, left = facts.look.count([wait.rank for wait in waits]), facts.look.count(others)
        is_shared = waiting > 1 and outside["via"] != "condition"
        is_the_jobs_own = is_shared or outside["via"] == "key" or "writer" in outside
        if others and _may_be_for_a_peer(outside, waiting, left):
            yield WaitForPeers(waits, others, is_guess=left > 1 or not is_the_jobs_own)


def _may_be_for_a_peer(outside: OutsideWait, waiters: int, others: int) -> bool:
    if outside["via"] == "lock":
        return "holder" not in outside
    may_be_written = outside["via"] != "condition" and not outside.get("has_no_writer")
    return waiters > others or may_be_written


def stall(facts: Facts) -> list[Wait]:
    """The waits of all ranks that are left, if each is blocked and none works."""
    left = [rank for rank, row in facts.look.rank.items() if row.state != "exited"]
    if len(facts.outside) < len(left) or not all(map(facts.blocked_for, left)):
        return []
    return [_wait(facts, rank, facts.blocked_for(rank)) for rank in left]


def _wait(facts: Facts, rank: int, age: float) -> Wait:
    row = facts.look.rank[rank]
    age = min(age, facts.idle[rank])
    return Wait(rank, "outside", row, Strength.LIKELY if age >= STILL_S / 2 else Strength.LOOSE, row.time - age, age)


class _Peers:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._look = facts, facts.look
        threads = facts.look.main_thread
        self._locks = {rank: thread.locks for rank, thread in threads.items() if thread.locks}
        self._holders_on: dict[str, list[int]] = {}
        for rank in self._locks:
            self._holders_on.setdefault(facts.look.rank[rank].host, []).append(rank)
        # In a large job, only the keys of those that gave detail are their own.
        self._keys = {r: t.keys_set for r, t in threads.items() if t.keys_set and facts.look.rank[r].like == r}
        self._known: dict[Hashable, frozenset[int]] = {}

    def known(self, rank: int, outside: OutsideWait) -> frozenset[int]:
        """The other ranks that are seen to be the other end."""
        host = self._look.rank[rank].host if outside["via"] == "lock" else ""
        key = outside["via"], tuple(outside.get("names", ())), host
        if key not in self._known:
            found = self._holders(rank, outside) if outside["via"] == "lock" else self._writers(outside)
            self._known[key] = frozenset(found)
        return self._known[key] - {rank}

    def held_for(self, rank: int, outside: OutsideWait) -> float:
        held = self._locks.get(rank, {}).items()
        return min((seconds for path, seconds in held if _is_among(path, outside)), default=outside["seconds"])

    def _holders(self, rank: int, outside: OutsideWait) -> set[int]:
        """Each host may have a file of that name, so another's counts only if the lock is not held on this one."""
        here = self._holders_on.get(self._look.rank[rank].host, [])
        candidates = here if "holder" in outside else self._locks.keys() - here
        return {holder for holder in candidates if any(_is_among(path, outside) for path in self._locks[holder])}

    def _writers(self, outside: OutsideWait) -> set[int]:
        return {writer for key in missing_keys(self._look, outside) for writer in self._writer_of(key)}

    def _writer_of(self, key: str) -> set[int]:
        """The one rank that has set keys like it; or the rank that it names, if each sets those that name itself."""
        pattern = _NUMBER.sub("0", key)
        numbers = {
            rank: [_numbers(each) for each in keys if _NUMBER.sub("0", each) == pattern]
            for rank, keys in self._keys.items()
        }
        setters = {rank: own for rank, own in numbers.items() if own}
        named = {
            number
            for index, number in enumerate(_numbers(key))
            if number in self._look.rank and self._look.count([number]) == 1 and _are_own(setters, index)
        }
        sole = setters.keys() - self._facts.outside.keys() if len(setters) == 1 else set()
        # After `done/1` from rank 1 alone, `done/2` may be rank 2's, or rank 1's next.
        readings = named | sole
        return readings if len(readings) == 1 else set()


def _numbers(key: str) -> list[int]:
    return list(map(int, _NUMBER.findall(key)))


def _are_own(setters: dict[int, list[list[int]]], index: int) -> bool:
    """Whether the number at this place of each key is the rank that set it."""
    return bool(setters) and all(numbers[index] == rank for rank, keys in setters.items() for numbers in keys)


def missing_keys(look: Look, outside: OutsideWait) -> list[str]:
    """Those of a wait that have been set less often than its others, if that can be told."""
    keys = outside.get("names", [])
    if len(keys) == 1:
        return keys
    if look.is_confirmed:  # Only some ranks of a large job gave detail.
        return []
    records = [thread.keys_set for thread in look.main_thread.values() if thread.keys_set]
    times = {key: sum(record.get(key, 0) for record in records) for key in keys}
    return [key for key in keys if times[key] < max(1, *times.values())]


def _is_among(path: str, outside: OutsideWait) -> bool:
    return any(is_same_file(path, name) for name in outside.get("names", ()))
