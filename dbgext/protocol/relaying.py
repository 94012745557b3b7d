"""Asking many ranks through some of them. A relay asks the ranks of a few hosts, and merges their digests."""

import base64
import math
import os
import time
from collections.abc import Sequence

from dbgext.protocol import digests
from dbgext.protocol.client import Client, not_understood
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import INTERRUPTED, Code, Failure
from dbgext.protocol.fanout import Progress
from dbgext.protocol.handlers import DIGEST, ENV, HOLD, LATENESS, PING, RELAY, STATUS, Query, Reply
from dbgext.protocol.messages.peers import RelayParams, RelayReply
from dbgext.protocol.process import Process
from dbgext.protocol.ranksets import pack_members, unpack_members
from dbgext.protocol.replies import Answer, Check, Replies

MOST_BEHIND_A_RELAY = 256
# What a relay fails to bring is asked again, so it must do no harm when asked twice.
_REPEATABLE = {handler.name for handler in (DIGEST, LATENESS, STATUS, ENV, HOLD)}
_PING_S = 2.0
_CANDIDATES = 3
_SLACK_S = 2.0


def most_direct() -> int:
    """Up to this many ranks are each asked for all that they have."""
    text = os.environ.get("DBGEXT_DIRECT_RANKS") or "256"
    if not (text.isascii() and text.isdecimal()):
        raise DbgextError(f"DBGEXT_DIRECT_RANKS is {text[:20]!r}. Set it to a number of ranks, or unset it.")
    return int(text)


class Router:
    """Asks directly, through relays where there are many ranks, or all through the sidecar `via`."""

    def __init__(self, client: Client, via: Process | None = None) -> None:
        self._client, self.via = client, via

    def ask(
        self,
        processes: Sequence[Process],
        query: Query[Reply],
        timeout: float,
        progress: Progress | None = None,
    ) -> Replies[Reply]:
        began = time.monotonic()
        if self.via and processes:
            replies = self._through_one_port(self.via, processes, query, timeout)
        elif query.name in _REPEATABLE and len(processes) > most_direct():
            replies = self._through_relays(processes, query, timeout, progress)
        else:
            replies = self._client.ask(processes, query, timeout, progress)
        replies.span = time.monotonic() - began
        return replies

    def _through_one_port(
        self, via: Process, processes: Sequence[Process], query: Query[Reply], timeout: float
    ) -> Replies[Reply]:
        order, patience = _order(processes, query, timeout), timeout + _SLACK_S
        if len(processes) > most_direct():  # It needs relays of its own, and time to route around them.
            order["hosts"], patience = None, 2 * patience + (_CANDIDATES + 1) * _PING_S
        carried = self._client.ask([via], RELAY(order), patience)
        replies: Replies[Reply] = Replies(refusals=carried.refusals, interrupted=carried.interrupted)
        for answer in carried.answers:
            take(replies, answer, query.reply, self._client.check)
        cause = carried.failures.get(via.rank, Failure(Code.NOT_REGISTERED, "it does not know this rank"))
        why = Failure(Code.UNREACHABLE, f"the --via rank {via.rank} failed: {cause}")
        replies.failures |= {p.rank: INTERRUPTED if carried.interrupted else why for p in _lacking(processes, replies)}
        return replies

    def _through_relays(
        self,
        processes: Sequence[Process],
        query: Query[Reply],
        timeout: float,
        progress: Progress | None,
    ) -> Replies[Reply]:
        replies: Replies[Reply] = Replies()
        relays = self._choose_relays(_subtrees(processes), min(timeout, _PING_S), replies)
        orders = [_order(subtree, query, timeout) for _, subtree in relays]
        shown = progress and (lambda done, total: progress(len(processes) * done // total, len(processes)))
        any_order = RELAY(_order([], query, timeout))
        carried = self._client.ask([relay for relay, _ in relays], any_order, timeout + _SLACK_S, shown, orders)
        replies.interrupted |= carried.interrupted
        for answer in carried.answers:
            take(replies, answer, query.reply, self._client.check)
        # A relay may be dead, cut off, or too old to know a rank. Only our own try can show that a rank is silent.
        replies.failures, replies.refusals = {}, 0
        if lacking := _lacking(processes, replies):
            self._ask_again(lacking, query, timeout, replies, progress)
        return replies

    def _choose_relays(
        self, subtrees: list[list[Process]], timeout: float, replies: Replies[Reply]
    ) -> list[tuple[Process, list[Process]]]:
        """For each subtree a sidecar that answers now, so that a silent one costs a ping and not a whole timeout."""
        chosen = []
        for attempt in range(_CANDIDATES):
            tried = [(subtree[len(subtree) * attempt // _CANDIDATES], subtree) for subtree in subtrees]
            pings = self._client.ask([relay for relay, _ in tried], PING({}), timeout)
            if pings.interrupted:
                replies.interrupted = True
                return []
            there = {(answer.host, answer.pid) for answer in pings.answers}
            chosen += [(relay, subtree) for relay, subtree in tried if (relay.host, relay.pid) in there]
            subtrees = [subtree for relay, subtree in tried if (relay.host, relay.pid) not in there]
        return chosen

    def _ask_again(
        self,
        processes: list[Process],
        query: Query[Reply],
        timeout: float,
        replies: Replies[Reply],
        progress: Progress | None,
    ) -> None:
        if not replies.interrupted:
            pings = self._client.ask(processes, PING({}), min(timeout, _PING_S), progress)
            there = {(answer.host, answer.pid) for answer in pings.answers}
            replies.add(pings.with_answers([]))
            processes = [process for process in processes if (process.host, process.pid) in there]
        if replies.interrupted:
            replies.failures |= {process.rank: INTERRUPTED for process in processes}
        else:
            replies.add(self._client.ask(processes, query, timeout, progress))


def pack(replies: Replies[Reply]) -> RelayReply:
    by_reason: dict[str, list[int]] = {}
    for rank, failure in replies.failures.items():
        by_reason.setdefault(failure.text, []).append(int(rank))
    return {
        "answers": [answer.packed() for answer in replies.answers],
        "merged": {fact: _repacked(pieces) for fact, pieces in replies.facts.items()},
        "lags": digests.latest(replies.lags),
        "digested": _repacked(replies.digested),
        "failures": {reason: pack_members(sorted(ranks)) for reason, ranks in by_reason.items()},
        "codes": {failure.text: failure.code for failure in replies.failures.values()},
        "refusals": replies.refusals,
        "attached": {str(a.rank): base64.b64encode(a.attached).decode() for a in replies.answers if a.attached},
    }


def take(replies: Replies[Reply], relay: Answer[RelayReply], kind: type[Reply], check: Check) -> None:
    """Add what a relay has answered."""
    body, codes = relay.body, relay.body.get("codes", {})
    taken: Replies[Reply] = Replies(refusals=body["refusals"], digested=list(filter(None, [body["digested"]])))
    taken.facts = {fact: [ranks] for fact, ranks in body["merged"].items()}
    taken.lags = [(late - relay.clock_offset - relay.clock_error, own, rank) for late, own, rank in body["lags"]]
    for reason, ranks in body["failures"].items():
        taken.failures |= dict.fromkeys(unpack_members(ranks), Failure(Code(codes.get(reason)), reason))
    for rank, host, pid, content, offset, error in body["answers"]:
        clock = offset + relay.clock_offset, error + relay.clock_error
        try:
            attached = base64.b64decode(body.get("attached", {}).get(str(rank), ""))
            taken.answers.append(Answer(rank, host, pid, check(content, kind), *clock, attached))
        except ValueError as problem:
            taken.failures[rank] = not_understood(problem)
    replies.add(taken)


def _repacked(pieces: list[str]) -> str:
    return pack_members(sorted(unpack_members(",".join(pieces))))


def _order(processes: Sequence[Process], query: Query[Reply], timeout: float) -> RelayParams:
    return {
        "handler": query.name,
        "params": query.params,
        "each_timeout": timeout,
        "ranks": pack_members(sorted({process.rank for process in processes})),
        "hosts": list(dict.fromkeys(process.host for process in processes)),
    }


def _lacking(processes: Sequence[Process], replies: Replies[Reply]) -> list[Process]:
    accounted = {*replies.digested_ranks(), *replies.failures, *(answer.rank for answer in replies.answers)}
    return [process for process in processes if process.rank not in accounted]


def _subtrees(processes: Sequence[Process]) -> list[list[Process]]:
    """Whole hosts, so that a relay reads few of the registry's files. The square root evens out the two levels."""
    size = min(math.isqrt(len(processes)), MOST_BEHIND_A_RELAY)
    by_host: dict[str, list[Process]] = {}
    for process in processes:
        by_host.setdefault(process.host, []).append(process)
    subtrees: list[list[Process]] = []
    for own in by_host.values():
        if not subtrees or len(subtrees[-1]) + len(own) > size:
            subtrees.append([])
        subtrees[-1] += own
    return subtrees
