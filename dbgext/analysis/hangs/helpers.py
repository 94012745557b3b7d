"""Step 2, within a rank: the other threads and the child processes that a blocked thread may be waiting for."""

from collections import Counter

from dbgext.analysis.stances import Stance, called_on, stance_of
from dbgext.protocol.places import Owner, own_frame, owner_of
from dbgext.tables.look import Look
from dbgext.tables.rows import ThreadRow, rows

_ON_A_CHILD = ("do_wait", "pipe_read", "anon_pipe_read")
_WAITS_FOR_OTHERS = (Stance.AWAITING, Stance.IN_DISTRIBUTED, Stance.IN_TORCH, Stance.SYNCHRONISING)


def stuck_helpers(look: Look, rank: int) -> list[ThreadRow]:
    """Only those inside the user's code, children first."""
    blocked = look.training_thread.get(rank)
    if blocked is None or look.rank[rank].exception:
        return []
    others = look.threads[(look.threads["rank"] == rank) & (look.threads["child"] | ~look.threads["main"])]
    busy = [each for each in rows(others, ThreadRow) if own_frame(each.stack)]
    children = [each for each in busy if each.child and each.main]
    threads = [each for each in busy if not each.child and each.thread_id != blocked.thread_id]
    if look.rank[rank].state == "gil_held":
        return [thread for thread in threads if thread.holds_gil]
    if stance_of(blocked) in _WAITS_FOR_OTHERS:
        return []
    top = blocked.stack[-1]
    is_in_library = owner_of(top.file) != Owner.USER or blocked.kernel_wait.startswith(_ON_A_CHILD)
    is_polling = blocked.waits_on is not None and blocked.waits_on["via"] == "condition"
    # A thread that wakes now and then needs the GIL, so any thread is on a futex for a moment.
    is_on_lock = ("futex" in blocked.kernel_wait or blocked.kernel_wait == "unknown") and "sleep" not in called_on(top)
    holders = [thread for thread in threads if thread.related] or threads
    related = [thread for thread in threads if thread.related and is_polling]
    # Most of a pool's workers may be well, so those in the rarest place come first.
    places = Counter(own_frame(child.stack) for child in children)
    children.sort(key=lambda child: places[own_frame(child.stack)])
    return (children if is_in_library or is_polling else []) + (holders if is_on_lock else related)
