"""Step 2, within a rank: the other threads and the child processes that a blocked thread may be waiting for."""

from collections import Counter

from dbgext.analysis.stances import Stance, called_on, stance_of
from dbgext.protocol.places import Owner, own_frame, owner_of
from dbgext.tables.look import Look
from dbgext.tables.rows import ThreadRow, rows

_ON_A_CHILD = ("do_wait", "pipe_read")
_WAITS_FOR_OTHERS = (Stance.AWAITING, Stance.IN_DISTRIBUTED, Stance.IN_TORCH, Stance.SYNCHRONISING)


def stuck_helpers(look: Look, rank: int) -> list[ThreadRow]:
    """Children first. Those inside the user's code, or else those inside a package's."""
    blocked = look.training_thread.get(rank)
    if blocked is None or look.rank[rank].exception:
        return []
    others = look.threads[(look.threads["rank"] == rank) & (look.threads["child"] | ~look.threads["main"])]
    busy = [each for each in rows(others, ThreadRow) if _owner(each) < Owner.RUNTIME]
    threads = [each for each in busy if not each.child and each.thread_id != blocked.thread_id]
    if look.rank[rank].state == "gil_held":
        return [thread for thread in threads if thread.holds_gil]
    if stance_of(blocked) in _WAITS_FOR_OTHERS:
        return []
    helpers = _children(blocked, [each for each in busy if each.child and each.main]) + _threads(blocked, threads)
    return [helper for helper in helpers if _owner(helper) == Owner.USER] or helpers


def _children(blocked: ThreadRow, children: list[ThreadRow]) -> list[ThreadRow]:
    """Most of a pool's workers may be well, so those in the rarest place come first."""
    is_in_library = owner_of(blocked.stack[-1].file) != Owner.USER
    if not (is_in_library or _polls(blocked) or blocked.kernel_wait.endswith(_ON_A_CHILD)):
        return []
    places = Counter(own_frame(child.stack) for child in children)
    return sorted(children, key=lambda child: places[own_frame(child.stack)])


def _threads(blocked: ThreadRow, threads: list[ThreadRow]) -> list[ThreadRow]:
    related = [thread for thread in threads if thread.related]
    # A thread that wakes now and then needs the GIL, so any thread is on a futex for a moment.
    is_on_futex = "futex" in blocked.kernel_wait or blocked.kernel_wait == "unknown"
    if not is_on_futex or "sleep" in called_on(blocked.stack[-1]):
        return related if _polls(blocked) else []
    # Packages keep threads of their own, for progress bars and logs.
    return related or [thread for thread in threads if _owner(thread) <= _owner(blocked)]


def _polls(thread: ThreadRow) -> bool:
    return thread.waits_on is not None and thread.waits_on["via"] == "condition"


def _owner(thread: ThreadRow) -> Owner:
    frame = own_frame(thread.stack)
    return owner_of(frame.file) if frame else Owner.RUNTIME
