"""The one way from a verb to a source."""

import time
from collections import Counter

from dbgext.gathering.clock import Clock
from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.failures import NO_REPLY
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.replies import Replies
from dbgext.sources.base import Source
from dbgext.sources.files import snapshot_in
from dbgext.views.progress_bar import showing_progress

_FAILURES_ARE_ROWS = (handlers.EVAL.name, handlers.FETCH_OFFER.name, handlers.CALL.name)
_PING_TIMEOUT_S = 1.0


class Asker:
    def __init__(self, source: Source, timeout: float, clock: Clock = time) -> None:
        self.source, self.timeout, self.clock = source, timeout, clock
        self.is_saved = snapshot_in(source) is not None
        self.is_running = source.is_live and not self.is_saved  # Only then does waiting change an answer.

    def __call__(self, query: Query[Reply], ranks: list[int] | None = None, /) -> Replies[Reply]:
        """After Ctrl-C, the replies that have come, if there are any."""
        with showing_progress("ranks" if self.source.is_live else "files") as progress:
            replies = self.source.ask(query, ranks, self.timeout, progress)
        if not replies.is_empty:
            return replies
        if replies.interrupted:
            raise Interruption
        # A few silent ranks are rows. If the whole job is silent, the fault is more likely on the way there.
        if replies.refusals or (ranks is None and query.name not in _FAILURES_ARE_ROWS):
            raise no_answer(replies)
        return replies

    def whole(self, query: Query[Reply], ranks: list[int] | None = None, /) -> Replies[Reply]:
        """For a caller to whom a part is of no use. It passes Ctrl-C on."""
        replies = self(query, ranks)
        if replies.interrupted:
            raise Interruption
        return replies

    def world_size(self) -> int:
        """Of a job that runs. It asks one rank, which need not answer."""
        return self.source.ask(handlers.PING({}), [0], min(self.timeout, _PING_TIMEOUT_S)).world_size

    def within(self, timeout: float) -> "Asker":
        return Asker(self.source, timeout, self.clock)


def no_answer(replies: Replies[Reply]) -> DbgextError:
    if not replies.failures:
        return DbgextError("No rank answered, and no reason is known.")
    reason = Counter(replies.failures.values()).most_common(1)[0][0]
    ranks = [rank for rank, why in replies.failures.items() if why == reason and isinstance(rank, int)]
    hint = ". Check that the job still runs, and that this host can reach it" if reason.code in NO_REPLY else ""
    return DbgextError(f"No rank answered. {name_ranks(ranks).capitalize()}: {reason}{hint}.")
