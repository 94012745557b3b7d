"""Where two ranks' calls came to be out of step.

Barriers all fit each other. A rank that makes one too many gets through it, and through each later one, until its
peers do something else. By then every rank stands on an innocent line.
"""

from dataclasses import dataclass

from dbgext.protocol.places import Frame, Owner, Stack, own_frame, owner_of
from dbgext.tables.look import Look
from dbgext.tables.rows import EntryRow, rows

_Path = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Drift:
    ours: EntryRow  # The first two calls that met, and should not have.
    theirs: EntryRow
    extra: int  # How many more calls we have made since. 0 if the lines merely differ.

    @property
    def sites(self) -> tuple[Frame | None, Frame | None]:
        """The user's innermost lines, or the callers' where both went through one wrapper."""
        own = own_frame(self.ours.stack), own_frame(self.theirs.stack)
        parted = parting(_users(self.ours.stack), _users(self.theirs.stack))
        return parted if own[0] == own[1] and parted else own


def parting(one: Stack, other: Stack) -> tuple[Frame, Frame] | None:
    """The outermost frames in which two stacks differ."""
    return next(((a, b) for a, b in zip(one, other, strict=False) if a[:3] != b[:3]), None)


def find_drift(look: Look, group: str, rank: int, peer: int, seq: int) -> Drift | None:
    """Before this position of a group. A rank that gave only a digest made the calls that its kind made."""
    entries = look.collectives
    pair = look.rank[rank].like, look.rank[peer].like
    own = entries[entries["rank"].isin(pair)]
    calls = rows(own[(own["group"] == group) & (own["seq"] <= seq)], EntryRow)
    ours, theirs = ({call.seq: call for call in calls if call.rank == each and _path(call)} for each in pair)
    earlier = sorted(ours.keys() & theirs.keys() - {seq})
    return _shift(ours, theirs, earlier, seq) or _run_of_differences(ours, theirs, seq)


def _shift(ours: dict[int, EntryRow], theirs: dict[int, EntryRow], earlier: list[int], seq: int) -> Drift | None:
    """A call from a line that the peer never calls from is one too many, unless it meets such a call of the peer's.

    That is an `if` and its `else`, as when rank 0 goes first.
    """
    our_paths, their_paths = ({_path(call) for call in calls.values()} for calls in (ours, theirs))
    extra, began = 0, 0
    for position in earlier:
        step = (_path(ours[position]) not in their_paths) - (_path(theirs[position]) not in our_paths)
        began = position if step and not extra else began
        extra += step
    # The one that has made more calls must now be where the other was that many calls ago.
    behind, ahead = (ours, theirs) if extra > 0 else (theirs, ours)
    for back in (abs(extra), *range(abs(extra) + 1, abs(extra) + 4)) if extra else ():
        if seq in behind and seq - back in ahead and _path(behind[seq]) == _path(ahead[seq - back]):
            return Drift(ours[began], theirs[began], back if extra > 0 else -back)
    return None


def _run_of_differences(ours: dict[int, EntryRow], theirs: dict[int, EntryRow], seq: int) -> Drift | None:
    """Lines that both ranks call from, met out of turn. It does not show which of the two has left one out."""
    our_paths, their_paths = ({_path(call) for call in calls.values()} for calls in (ours, theirs))
    first = seq
    while (mine := ours.get(first - 1)) and (other := theirs.get(first - 1)) and _path(mine) != _path(other):
        if _path(mine) not in their_paths and _path(other) not in our_paths:
            break
        first -= 1
    return Drift(ours[first], theirs[first], 0) if first < seq else None


def _path(call: EntryRow) -> _Path:
    return tuple((frame.file, frame.line) for frame in call.stack if owner_of(frame.file) < Owner.RUNTIME)


def _users(stack: Stack) -> Stack:
    return tuple(frame for frame in stack if owner_of(frame.file) == Owner.USER)
