"""What a source is."""

from collections.abc import Collection
from typing import Protocol

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.fanout import Progress
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.replies import Json, Replies


class Source(Protocol):
    name: str
    is_live: bool  # Whether a second look can differ from the first.

    def ask(
        self, handler: str, params: Json, ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies:
        """Ask all ranks, or the given ones. A rank that cannot answer is a failure in the replies."""
        ...


def select_ranks(wanted: list[int] | None, known: Collection[int], name: str) -> set[int]:
    if unknown := [rank for rank in wanted or [] if rank not in known]:
        raise DbgextError(f"{name} has no {name_ranks(unknown)}. Choose from {format_ranks(known, most=8)}.")
    return set(known if wanted is None else wanted)
