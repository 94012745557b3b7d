"""What a source is."""

from typing import Protocol, cast

from dbgext.protocol.fanout import Progress
from dbgext.protocol.handlers import Other, Query, Reply
from dbgext.protocol.replies import Replies


class Source(Protocol):
    name: str

    @property
    def is_live(self) -> bool:
        """Whether a second look can differ from the first."""
        ...

    def ask(
        self, query: Query[Reply], ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies[Reply]:
        """Ask all ranks, or the given ones. A rank that cannot answer is a failure in the replies."""
        ...


class Ask(Protocol):
    """A source with its timeout settled."""

    def __call__(self, query: Query[Reply], ranks: list[int] | None, /) -> Replies[Reply]: ...


def replies_to(query: Query[Reply], replies: Replies[Other]) -> Replies[Reply]:
    """For a source that has found out which handler the query is for, which the type checker cannot follow."""
    return cast(Replies[Reply], replies)
