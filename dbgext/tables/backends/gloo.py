"""gloo, whose operations run on the host."""

from dbgext.tables.columns import Columns


def doubt_last(part: Columns) -> None:
    """gloo retires a collective that timed out, so in a dump the last one may have failed."""
    part.is_sure[-1:] = ~part.done[-1:]
