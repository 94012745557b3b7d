"""Where two ranks' calls came to be out of step.

Barriers all fit each other. A rank that makes one too many gets through it, and through each later one, until its
peers do something else. By then every rank stands on an innocent line.
"""

from dataclasses import dataclass

from dbgext.protocol.places import Frame, Owner, Stack, own_frame, owner_of
from dbgext.tables.look import Look
from dbgext.tables.rows import EntryRow, rows

_Path = tuple[tuple[str, int], ...]
_Start = tuple[int, int]  # A drift's position, and its `extra`.
_MOST_UNCOUNTED = 3


@dataclass(frozen=True)
class Drift:
    ours: EntryRow  # The first two calls that met, and should not have.
    theirs: EntryRow
    extra: int  # How many more calls we have made since. 0 if the lines merely differ.
    sites: tuple[Frame | None, Frame | None]  # Of those two calls, in the user's code.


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
    if not (found := _shift(ours, theirs, earlier, seq) or _run_of_differences(ours, theirs, seq)):
        return None
    began, extra = found
    one, other = ours[began], theirs[began]
    return Drift(one, other, extra, (_site(look, one.stack, other.stack), _site(look, other.stack, one.stack)))


def _site(look: Look, stack: Stack, other: Stack) -> Frame | None:
    """The innermost line. If both went through one wrapper, the line under the first branch that only one took."""
    if own_frame(stack) != own_frame(other):
        return own_frame(stack)
    lone = [frame for frame in stack if owner_of(frame.file) == Owner.USER and frame not in other]
    shared = {block for frame in other for block in look.blocks.get((frame.file, frame.line), [])}
    for frame in lone:
        if any(block[0] in ("if", "else") for block in set(look.blocks.get((frame.file, frame.line), [])) - shared):
            return frame
    return lone[-1] if lone else own_frame(stack)


def _shift(ours: dict[int, EntryRow], theirs: dict[int, EntryRow], earlier: list[int], seq: int) -> _Start | None:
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
    # The lines that it has yet to reach look like the other's own, and hide as many extra calls.
    for back in range(abs(extra), abs(extra) + _MOST_UNCOUNTED + 1) if extra else ():
        if seq in behind and seq - back in ahead and _path(behind[seq]) == _path(ahead[seq - back]):
            return began, back if extra > 0 else -back
    return None


def _run_of_differences(ours: dict[int, EntryRow], theirs: dict[int, EntryRow], seq: int) -> _Start | None:
    """Lines that both ranks call from, met out of turn. It does not show which of the two has left one out."""
    our_paths, their_paths = ({_path(call) for call in calls.values()} for calls in (ours, theirs))
    first = seq
    while (mine := ours.get(first - 1)) and (other := theirs.get(first - 1)) and _path(mine) != _path(other):
        if _path(mine) not in their_paths and _path(other) not in our_paths:
            break
        first -= 1
    return (first, 0) if first < seq else None


def _path(call: EntryRow) -> _Path:
    return tuple((frame.file, frame.line) for frame in call.stack if owner_of(frame.file) < Owner.RUNTIME)
