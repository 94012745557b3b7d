"""The client's side of `eval --fetch`: sizes first, and the values only if they fit the limit."""

import contextlib
import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dbgext.gathering.asking import Asker
from dbgext.gathering.console_opening import who_am_i
from dbgext.protocol import handlers
from dbgext.protocol.client import not_understood
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import NO_REPLY, Failures
from dbgext.protocol.limits import MAX_FETCHED_PART_BYTES
from dbgext.protocol.messages.code import ValueReply
from dbgext.protocol.messages.fetching import Offer
from dbgext.protocol.replies import Answer, Replies
from dbgext.protocol.text import byte_size
from dbgext.sources.base import Source
from dbgext.sources.live import LiveSource
from dbgext.tables.fetched import Content, unpack

_ROUND_BYTES = 16 << 20  # Of all ranks together.
_LEAST_PART_BYTES = 1 << 16
_ROUNDS_AT_ONCE = 2  # One travels while the other is checked.


def fetch(
    asker: Asker, expression: str, frame: str | None, ranks: list[int] | None, limit: float
) -> Replies[ValueReply]:
    """`limit` is in bytes."""
    ticket = os.urandom(8).hex()
    offering = handlers.FETCH_OFFER({"expression": expression, "frame": frame, "user": who_am_i(), "ticket": ticket})
    offers = asker.whole(offering, ranks)
    offered = {answer.rank: answer.body for answer in offers.answers if "size" in answer.body}
    values: dict[int, object] = {}
    if offered:
        source = asker.source.pinned(list(offered)) if isinstance(asker.source, LiveSource) else asker.source
        transfer = _Transfer(source, asker.timeout, ticket, offers.failures)
        try:
            _check_size(expression, offered, limit)
            values = transfer.take({rank: offer["size"] for rank, offer in offered.items()})
        finally:
            transfer.drop(list(offered))
    answers = [answer for answer in offers.answers if answer.rank not in offers.failures]
    return offers.with_answers([Answer(a.rank, a.host, a.pid, _reply(a.body, values.get(a.rank))) for a in answers])


def _reply(offer: Offer, value: object) -> ValueReply:
    printed = offer.get("printed", "")
    return {"error": offer["error"], "printed": printed} if "error" in offer else {"value": value, "printed": printed}


def _check_size(expression: str, offered: dict[int, Offer], limit: float) -> None:
    if (total := sum(offer["size"] for offer in offered.values())) <= limit:
        return
    rank, largest = max(offered.items(), key=lambda item: item[1]["size"])
    shape, example = largest.get("largest_shape", []), ""
    if shape and (rows := math.floor(shape[0] * limit / total)):
        example = f", as with [:{rows}] on each tensor of shape {shape}"
    elif shape:
        example = f", as with .flatten()[:{max(math.floor(math.prod(shape) * limit / total), 1)}]"
    spread = f" on {len(offered):,} ranks ({byte_size(largest['size'])} on rank {rank})" if len(offered) > 1 else ""
    raise DbgextError(
        f"{expression.strip()[:80]} is {byte_size(total)}{spread}, and the limit is {byte_size(limit)} in all. "
        f"Nothing was copied. Slice it{example}, choose fewer --ranks, or raise --limit."
    )


class _Transfer:
    def __init__(self, source: Source, timeout: float, ticket: str, failures: Failures) -> None:
        self._source, self._timeout, self._ticket, self._failures = source, timeout, ticket, failures

    def take(self, sizes: dict[int, int]) -> dict[int, object]:
        layouts = self._source.ask(handlers.FETCH_COPY({"ticket": self._ticket}), list(sizes), self._timeout)
        self._failures |= layouts.failures
        contents = {answer.rank: np.empty(sizes[answer.rank], np.uint8) for answer in layouts.answers}
        length = max(min(_ROUND_BYTES // max(len(contents), 1), MAX_FETCHED_PART_BYTES), _LEAST_PART_BYTES)
        offsets = range(0, max(map(len, contents.values()), default=0), length)
        pool = ThreadPoolExecutor(_ROUNDS_AT_ONCE)
        try:
            list(pool.map(lambda offset: self._take_parts(contents, offset, length), offsets))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        values = {}
        for answer in (each for each in layouts.answers if each.rank not in self._failures):
            try:
                values[answer.rank] = unpack(answer.body["nodes"], contents[answer.rank])
            except ValueError as problem:
                self._failures[answer.rank] = not_understood(problem)
        return values

    def drop(self, ranks: list[int]) -> None:
        """A rank that is not reached drops its copy by itself."""
        silent = {rank for rank, failure in self._failures.items() if failure.code in NO_REPLY}
        if reachable := [rank for rank in ranks if rank not in silent]:
            with contextlib.suppress(DbgextError):
                self._source.ask(handlers.FETCH_DROP({"ticket": self._ticket}), reachable, min(self._timeout, 2))

    def _take_parts(self, contents: dict[int, Content], offset: int, length: int) -> None:
        ranks = [rank for rank, content in contents.items() if len(content) > offset and rank not in self._failures]
        if not ranks:
            return
        query = handlers.FETCH_PART({"ticket": self._ticket, "offset": offset, "length": length})
        parts = self._source.ask(query, ranks, self._timeout)
        self._failures |= parts.failures
        for answer in parts.answers:
            room = contents[answer.rank][offset : offset + length]
            if len(answer.attached) == len(room):
                room[:] = np.frombuffer(answer.attached, np.uint8)
            else:
                self._failures[answer.rank] = not_understood(ValueError("a part has the wrong length"))
