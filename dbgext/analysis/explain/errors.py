"""An exception that is still in flight, in the user's words."""

from dbgext.analysis.explain.activity import describe_operation, stand_at
from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding
from dbgext.analysis.hangs.faults import Fault
from dbgext.analysis.hangs.graph import WaitGraph
from dbgext.analysis.phases import locate, quote
from dbgext.protocol.places import Frame, own_frame
from dbgext.protocol.text import one_line
from dbgext.tables.look import Look
from dbgext.tables.rows import Error

FIX_THE_EXCEPTION = "Fix the exception: the other ranks only wait for the rank that raised it."


def explain_clean_up(graph: WaitGraph, fault: Fault) -> Finding:
    look, culprits = graph.look, sorted(fault.culprits)
    first, error = culprits[0], look.errors[culprits[0]]
    operation = next(each for each in fault.operations if first in each.waiters)
    own = next(wait for wait in operation.waits if wait.rank == first)
    call = own.entry.op if operation.kind == "collective" else describe_operation(look, operation)
    raised, stands = own_frame(error.stack), own_frame(look.stack_of(first))
    is_printed = look.rank[first].exception is not None
    finding = Finding(
        f"{look.name(culprits)} raised {one_line(error.text, 200)} ({locate(raised)}), and on the way out "
        f"{look.verb(culprits, 'waits', 'wait')} in {call} ({locate(stands) if stands else 'at exit'})"
        + ("" if is_printed else ", so the error is printed nowhere"),
        evidence=[f"rank {first} raised at {quote(raised)}"],
        remedy="Fix the exception. A collective in `finally`, `__exit__` or `atexit` turns it into a hang.",
    )
    if error.origin:
        text, stack = error.origin
        finding.summary += f". It began as {one_line(text, 200)} ({locate(own_frame(stack))})"
    places: dict[Frame, list[int]] = {}
    for rank in [first, *sorted({*operation.waiters, *operation.awaited} - fault.culprits)]:
        if frame := own_frame(look.stack_of(rank)):
            places.setdefault(frame, []).append(rank)
    finding.evidence += [stand_at(look, ranks) for ranks in list(places.values())[:MOST_EXAMPLES]]
    return finding


def handled(look: Look) -> list[str]:
    """Evidence for any fault: a handler may be how the ranks came to differ, and its exception is printed nowhere."""
    alike: dict[Error, list[int]] = {}
    for rank, error in look.errors.items():
        if own_frame(error.stack):  # Python and torch catch many of their own.
            alike.setdefault(error, []).append(rank)
    return [
        f"{look.name(ranks)} {look.verb(ranks, 'is', 'are')} handling {one_line(error.text, 200)}, "
        f"raised at {quote(own_frame(error.stack))}"
        for error, ranks in list(alike.items())[:MOST_EXAMPLES]
    ]
