"""Which exceptions are a rank's own, and which only follow from a peer's fault."""

from dbgext.protocol.places import Stack
from dbgext.tables.look import Look
from dbgext.tables.rows import RankRow, rows


def have_all_ended(look: Look) -> bool:
    return set(look.ranks["state"]) <= {"exited", "missing"}


def raised_in_communication(stack: Stack, exception: str | None) -> bool:
    """Whether a rank died of a peer's fault: a timeout or a closed connection."""
    if not stack or not exception:
        return False
    is_backend_error = "gloo/transport" in exception or ("Dist" in exception.partition(":")[0] and "Error" in exception)
    return is_backend_error or (stack[-1].file.endswith("distributed_c10d.py") and exception.startswith("RuntimeError"))


def first_to_raise(look: Look) -> list[RankRow]:
    """In the order of time, the ranks with an exception of their own, or else all that raised."""
    crashed = rows(look.ranks[look.ranks["exception"].notna()].sort_values("exception_time"), RankRow)
    return [row for row in crashed if not raised_in_communication(row.exception_stack, row.exception)] or crashed
