"""Ranks and operations in the user's words."""

from dbgext.analysis import phases
from dbgext.analysis.differences.alignment import describe_call
from dbgext.analysis.explain.findings import present_frame
from dbgext.analysis.hangs.facts import STILL_S
from dbgext.analysis.hangs.operations import Operation
from dbgext.analysis.hangs.outside import missing_keys
from dbgext.analysis.phases import locate, quote
from dbgext.analysis.stances import Stance, stance_of
from dbgext.protocol.messages.communication import SPLIT
from dbgext.protocol.places import own_frame
from dbgext.protocol.ranksets import format_ranks
from dbgext.protocol.text import one_line
from dbgext.tables.look import Look

_POLLED = {"file": "a file", "key": "a store key", "condition": "a condition"}
_BLOCKED_ON = {
    "pipe": "room in a full pipe",
    "exit": "a thread to end",
    "helper": "a thread or a child",
    "call": "another process",
}


def describe_operation(look: Look, operation: Operation) -> str:
    if operation.kind == "init":
        return "init_process_group"
    if operation.kind == "unrecorded":
        return "a call that is not on record"
    if operation.kind == "outside":
        return _describe_outside(look, operation.waiters[0])
    if operation.kind == "creation":
        return describe_creation(operation.creation.name, operation.creation.members)
    item = operation.entry
    if operation.kind == "transfer":
        return f"{describe_call(item)} in group {look.group_name(item.group)}"
    ops = "/".join(dict.fromkeys(wait.entry.op for wait in operation.waits)).replace("?", "collective")
    return f"{ops} #{item.seq} in group {look.group_label(item.group)}"


def _describe_outside(look: Look, rank: int) -> str:
    """What a rank waits for outside torch."""
    wait = look.main_thread[rank].waits_on
    assert wait
    names, probe = wait.get("names", []), wait.get("probe")
    if wait["via"] == "lock":
        return f"the lock on {one_line(names[0], 120)}" if len(names) == 1 else "a file lock"
    if wait["via"] == "key" and names:
        first, *rest = missing_keys(look, wait) or names
        return f"the store key {one_line(first, 120)!r}" + (f" and {len(rest)} more" if rest else "")
    if wait["via"] in ("file", "key", "condition"):
        values = [f"{name} = {value}" for name, value in wait.get("values", {}).items()]
        details = one_line(", with ".join(filter(None, [probe and f"`{probe}`", " and ".join(values)])), 200)
        return f"{_POLLED[wait['via']]}{': ' * bool(details)}{details}"
    return _BLOCKED_ON[wait["via"]]


def describe_creation(name: str, members: tuple[int, ...]) -> str:
    ranks = format_ranks(members, most=4)
    return f"split_group on [{ranks}]" if name.startswith(SPLIT) else f"new_group([{ranks}])"


def stand_at(look: Look, ranks: list[int]) -> str:
    return f"{look.name(ranks)} {look.verb(ranks, 'is', 'are')} at {quote(own_frame(look.stack_of(ranks[0])))}"


def activity(look: Look, ranks: list[int]) -> str:
    """What ranks do instead of communicating: `is blocked in queue.get (train.py:19)`."""
    error = look.errors.get(ranks[0])
    if error and not error.is_caught:
        raised = f"raised {one_line(error.text, 160)} ({locate(own_frame(error.stack))})"
        return f"{raised}, and on the way out {_doing(look, ranks)}"
    return _doing(look, ranks)


def _doing(look: Look, ranks: list[int]) -> str:
    row, stack, is_ = look.rank[ranks[0]], look.stack_of(ranks[0]), look.verb(ranks, "is", "are")
    frame = present_frame(look, ranks[0])
    at = f" ({locate(frame)})" if frame else ""
    if row.exception and row.state != "running":
        ending = f"{is_} held for a post-mortem" if row.paused else "exited"
        return f"raised {one_line(row.exception, 160)}{at} and {ending}"
    if row.paused:
        return f"{is_} paused {'at a breakpoint' if row.paused == 'breakpoint' else 'in a console'}{at}"
    if row.state == "exited":
        status = row.exit_status
        how = (
            "" if not isinstance(status, int) else f" with status {status}" if status >= 0 else f" on signal {-status}"
        )
        return f"{look.verb(ranks, 'has', 'have')} exited{how}"
    by_state = {
        "exiting": f"{is_} exiting{at}",
        "stopped": f"{is_} stopped by a signal{at}",
        "gil_held": f"{look.verb(ranks, 'holds', 'hold')} the GIL in native code{at}",
        "unreachable": f"{look.verb(ranks, 'does', 'do')} not answer",
        "moving": f"still {look.verb(ranks, 'communicates', 'communicate')}, and gave no detail",
        "not_asked": f"{look.verb(ranks, 'was', 'were')} not asked",
        "missing": f"{look.verb(ranks, 'has', 'have')} not registered" if look.is_live else "left no readable dump",
        "dumped": "stopped issuing work",
    }
    if row.state in by_state:
        return by_state[row.state]
    thread = look.training_thread.get(ranks[0])
    wait = thread.waits_on if thread else None
    if wait and wait["via"] == "exit":
        return f"{look.verb(ranks, 'waits', 'wait')} at exit for a thread that is no daemon{at}"
    if wait and wait["via"] not in ("helper", "call"):
        holder = f", which process {wait['holder'][0]} ({wait['holder'][1]}) holds" if "holder" in wait else ""
        return f"{look.verb(ranks, 'waits', 'wait')} for {_describe_outside(look, ranks[0])}{at}{holder}"
    inside = (
        phases.phase(phases.below_own_frame(stack))
        or phases.callee(stack)
        or (frame and frame.code and f"`{one_line(frame.code, 60)}`")
    )
    if row.has_cuda and stance_of(thread) == Stance.SYNCHRONISING and not row.still < STILL_S:
        return f"{look.verb(ranks, 'waits for its GPU', 'wait for their GPUs')}{at}"
    state = "blocked" if thread and thread.kernel_wait else "busy"
    return f"{is_} {state} {f'in {inside}' if inside else 'elsewhere'}{at}"
