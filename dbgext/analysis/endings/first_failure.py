"""Which ends came first, and which only followed.

One failure ends all ranks within moments: peers lose their connections, and the launcher signals the rest. So the ways
of ending are ranked, and time decides only where it is far apart.

| First                                            | Outcome                                       |
|--------------------------------------------------|-----------------------------------------------|
| An exception, a crash, a timeout or a mismatch   | That, with the ranks that failed on their own |
| Signals, before any rank had failed by itself    | Terminated, unless they hit one rank alone    |
| Lost connections                                 | Whoever left early or cannot be seen          |
| Nothing                                          | Finished, if all are known to have            |
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from dbgext.analysis.endings.ends import End, Way
from dbgext.protocol.places import own_frame
from dbgext.tables.signals import Signal

Kind = Literal["own", "timeout", "mismatch", "terminated", "left_early", "lost", "finished", "unknown"]

_OWN = (Way.RAISED, Way.OUT_OF_MEMORY, Way.KILLED)
_SIGNALLED = (Way.TERMINATED, Way.ABRUPT)
_KIND_BY_WAY: dict[Way, Kind] = {Way.TIMED_OUT: "timeout", Way.MISMATCHED: "mismatch"}
_NOTICE_S = 1.0  # A death by signal is timed when the process has gone, which the sidecars see in any order.
_TEARDOWN_S = 5.0  # A process on a GPU closes its sockets this long before it has gone.
_AT_ONCE_S = 0.05


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    first: list[End] = field(default_factory=list)  # The ends that make it so, the earliest first.
    suspects: list[End] = field(default_factory=list)
    unseen: list[End] = field(default_factory=list)  # They may have failed first, for all that is known.


def find_outcome(ends: list[End]) -> Outcome:
    in_order = sorted(ends, key=lambda end: (end.time, end.rank))
    by_way = {way: [end for end in in_order if end.way == way] for way in Way}
    causes = [end for end in in_order if end.way in _OWN or end.way in _KIND_BY_WAY]
    signalled, lost = [end for end in in_order if end.way in _SIGNALLED], by_way[Way.LOST_PEER]
    latest = min([math.inf, *map(_with_slack, signalled), *(end.time + _TEARDOWN_S for end in lost)])
    if causes and causes[0].time <= latest:
        return _caused(causes, in_order)
    # A launcher signals the rest once a rank has exited with an error.
    first_failed = min((end.gone for end in lost if (end.row.exit_status or 0) > 0), default=math.inf)
    unseen = by_way[Way.VANISHED] + by_way[Way.UNSEEN]
    if lost and unseen:  # That rank may be among them.
        first_failed = min(first_failed, lost[0].time + 2 * _AT_ONCE_S)
    if signalled and signalled[0].time < first_failed - _AT_ONCE_S:
        return _signalled(signalled, in_order, unseen)
    if lost:
        early = [end for end in in_order if end.has_left_in_order and end.time < lost[0].time + _TEARDOWN_S]
        return Outcome("left_early", early) if early else Outcome("lost", lost, unseen, unseen)
    if by_way[Way.VANISHED] and all(end.row.signs.has_box for end in by_way[Way.VANISHED]):
        return Outcome("terminated", by_way[Way.VANISHED])
    return Outcome("unknown", unseen=unseen) if unseen else Outcome("finished", in_order)


def _with_slack(end: End) -> float:
    """Until when a failure still counts as earlier. A sidecar's own SIGTERM is timed as it arrives."""
    return end.time + (0.0 if end.time == end.row.signs.signalled else _NOTICE_S)


def _caused(causes: list[End], ends: list[End]) -> Outcome:
    first = causes[0]
    if first.way in _KIND_BY_WAY:
        return Outcome(_KIND_BY_WAY[first.way], [end for end in causes if end.way == first.way])
    if first.way == Way.KILLED and first.signal == Signal.SIGKILL and _were_all_killed(ends, first):
        return Outcome("terminated", [end for end in ends if end.row.exit_status == -Signal.SIGKILL])
    # From then on, a rank may have failed because another had.
    felt = min([*(end.gone for end in ends if end.way in _OWN), *(e.time for e in ends if e.way == Way.LOST_PEER)])
    own = [end for end in causes if end.way in _OWN]
    return Outcome("own", [end for end in own if end.time <= felt or end is first or _is_alike(end, first)])


def _were_all_killed(ends: list[End], first: End) -> bool:
    """As by `kill -9` of all. Unless the others lived to see it go, the first is only the first to be noticed."""
    others = [end for end in ends if end is not first and end.way not in (Way.VANISHED, Way.UNSEEN)]
    are_killed = all(end.row.exit_status == -Signal.SIGKILL and end.gone < first.time + _NOTICE_S for end in others)
    return are_killed and any(end.way == Way.KILLED for end in others)


def _is_alike(end: End, first: End) -> bool:
    """The same error at the same line. SIGKILL is alike only at the same moment, since launchers use it too."""
    if end.signal == Signal.SIGKILL:
        return end.way == first.way and end.time < first.time + _AT_ONCE_S
    is_same_type = end.error.partition(":")[0] == first.error.partition(":")[0] and end.signal == first.signal
    return is_same_type and bool(end.stack) and own_frame(end.stack) == own_frame(first.stack)


def _signalled(signalled: list[End], ends: list[End], unseen: list[End]) -> Outcome:
    """A launcher or scheduler signals all ranks of a host at once. A signal to one rank lets the others see it go."""
    first = signalled[0]
    siblings = [end for end in ends if end.row.host == first.row.host and end is not first]
    survivors = [end for end in siblings if end.way == Way.LOST_PEER or end.time > first.time + _NOTICE_S]
    is_of_all = not math.isnan(first.row.signs.signalled) or bool(first.error) or first.has_left_in_order
    if siblings and len(survivors) == len(siblings) and not is_of_all and not unseen:
        # One that saw it go may have been next in line for the signal.
        witnesses = [end for end in survivors if end.way == Way.LOST_PEER]
        is_sure = len(witnesses) > 1 or any((end.row.exit_status or 0) > 0 for end in witnesses)
        return Outcome("own", [first]) if is_sure else Outcome("terminated", signalled, [first])
    if all(end.way == Way.ABRUPT for end in signalled):
        return Outcome("unknown", unseen=signalled + unseen)
    return Outcome("terminated", signalled, unseen=unseen)
