"""Asking for the ranks' histories. Of a large job: the ranks that its digests single out, and a sample."""

import contextlib

import numpy as np

from dbgext.analysis.numerics.drift import MOST_SPEAKERS, Parting, find_partings
from dbgext.arrays.packed import unpack
from dbgext.gathering.asking import Asker
from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.history import HistoryReply
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.relaying import most_direct
from dbgext.protocol.replies import Replies
from dbgext.sources.census import in_order, ranks_that_state
from dbgext.tables.history import Histories, read_histories

_TREND_ROWS = 256
_MOST_ROWS = 300_000  # Of all ranks together.
_MOST_ASKED_WHOLE = 1024  # By `history`.
_SAMPLED, _SAMPLED_TO_DRAW = 32, 256
_MOST_OF_A_KIND, _MOST_SINGLED_OUT = 32, 128
_MOST_IN_DETAIL = 16
_SHORT_TIMEOUT_S = 3.0


def read_trends(ask: Asker, look: Replies[LookReply], ranks: list[int] | None) -> Histories:
    """For a verdict, which stands without them."""
    with contextlib.suppress(DbgextError):
        if ask.is_running:
            ask, ranks = ask.within(min(ask.timeout, _SHORT_TIMEOUT_S)), _worth_asking(look, _SAMPLED)
        replies = ask.whole(handlers.TRENDS({"most_rows": _TREND_ROWS, "readings": "few"}), ranks)
        histories = read_histories(replies)
        if partings := find_partings(histories):
            _add_readings(ask, histories, partings)
        return histories
    return Histories()


def _add_readings(ask: Asker, histories: Histories, partings: list[Parting]) -> None:
    """All that a few ranks of each side have kept, which shows when they parted."""
    sides = [side for parting in partings for side in parting.sides[:MOST_SPEAKERS]]
    chosen = list(dict.fromkeys(side[0] for side in sides))[:_MOST_IN_DETAIL]
    with contextlib.suppress(DbgextError):
        replies = ask.whole(handlers.READINGS({"most_rows": 2, "readings": "all"}), chosen if ask.is_running else None)
        for answer in replies.answers:
            if answer.rank in histories.numerics and (numerics := answer.body["numerics"]):
                histories.numerics[answer.rank]["pieces"] = numerics["pieces"]


def read_whole(ask: Asker, ranks: list[int] | None, look: Replies[LookReply] | None = None) -> Replies[HistoryReply]:
    """A `look` that is at hand saves asking a large job for one."""
    count = len(ranks or ())
    if ranks is None and ask.is_running:
        count = look.world_size if look else ask.world_size()
        if count > _MOST_ASKED_WHOLE:
            ranks = _worth_asking(look or ask.whole(handlers.LOOK({"last": 1})), _SAMPLED_TO_DRAW)[:_MOST_ASKED_WHOLE]
            count = len(ranks)
    if count > _MOST_ASKED_WHOLE:
        raise DbgextError(
            f"{count:,} ranks are over the limit of {_MOST_ASKED_WHOLE:,}. Name fewer, or none for a sample."
        )
    return ask(handlers.HISTORY({"most_rows": _MOST_ROWS // max(count, 1)}), ranks)


def _worth_asking(look: Replies[LookReply], sampled: int) -> list[int]:
    """A silent host would cost another timeout."""
    present = {a.rank for a in look.answers if a.body["status"]["state"] != "unreachable" or "kept" in a.body}
    everyone = in_order(np.append(unpack(",".join(look.digested)), np.array(list(present), int)))
    if len(everyone) <= most_direct():
        return list(everyone.tolist())
    sample = everyone[:: max(len(everyone) // sampled, 1)].tolist()
    spokesmen = sorted(present)[:sampled]
    return sorted({*sample, *spokesmen, *_singled_out(look)})


def _singled_out(look: Replies[LookReply]) -> list[int]:
    """Those with the earliest flaws, with weights that their replicas lack, and with the most growth."""
    facts = {fact: ranks_that_state(look, fact) for fact in look.facts if fact.startswith(("flaw", "grows", "weights"))}
    words = {fact: fact.split(" ") for fact in facts}
    flaws = [fact for fact, parts in words.items() if len(parts) == 3 and parts[0] == "flaw" and parts[1].isdecimal()]
    flaws.sort(key=lambda fact: (len(facts[fact]) > _MOST_OF_A_KIND, int(words[fact][1])))
    growths = [fact for fact, parts in words.items() if len(parts) == 2 and parts[0] == "grows"]
    growths.sort(key=lambda fact: (len(fact), fact), reverse=True)
    versions: dict[str, list[str]] = {}
    for fact in (fact for fact, parts in words.items() if len(parts) == 3 and parts[0] == "weights"):
        versions.setdefault(words[fact][1], []).append(fact)
    drifts = [fact for alike in versions.values() if len(alike) > 1 for fact in alike]
    drifts.sort(key=lambda fact: len(facts[fact]))
    chosen: list[int] = []
    for kinds in (flaws, drifts, growths):
        chosen += [rank for fact in kinds for rank in facts[fact][:_MOST_OF_A_KIND].tolist()][:_MOST_SINGLED_OUT]
    return chosen
