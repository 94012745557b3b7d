"""Gathering what a verdict needs: one look where that proves a fault, and more where only time can tell.

It runs one way. Analysis says what is still open, this module asks and waits, and `analysis.verdict.judge` gets it all.
"""

import contextlib
from dataclasses import replace

import pandas as pd

from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.hangs.assessment import Assessment
from dbgext.analysis.hangs.network import Network, refused_on_loopback
from dbgext.analysis.verdict import Evidence
from dbgext.gathering import movement, slowness
from dbgext.gathering.asking import Asker
from dbgext.gathering.devices import read_devices
from dbgext.gathering.history import read_trends
from dbgext.protocol.collector import without_collector
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.handlers import EARLIER_LOOK, LOOK, PROBES, STACKS
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.replies import Replies
from dbgext.tables.devices import Devices
from dbgext.tables.last_looks import is_over, read_ends, read_last_look
from dbgext.tables.look import Look
from dbgext.tables.network import network_tables
from dbgext.tables.stacks import thread_table

ENTRIES = 256  # For each rank, beside all pending ones.
_MOST_FURTHER_LOOKS = 3
_MOST_PROBED = 256
_LONGEST_WAIT_S = 2.3
_BUDGET_S = 2.2  # Watching a straggler gets what the looks have left of this.


@without_collector
def gather(
    ask: Asker, ranks: list[int] | None, with_reason: bool = True, may_fold: bool = True
) -> tuple[Evidence, Replies[LookReply]]:
    """The evidence, and the last look's replies. `with_reason` finds the line that makes a straggler slow."""
    began = ask.clock.monotonic()
    assessment, replies = _look_until_settled(ask, ranks, may_fold)
    if not is_over(replies) and (not ask.source.is_live or replies.interrupted):
        return Evidence(assessment, assessment.look), replies
    if is_over(replies):
        evidence = _aftermath(ask, assessment, replies, ranks)
    elif assessment.settled or assessment.ranks_to_search():
        evidence = _explained(ask, assessment, ranks)
    else:
        evidence = _moving(ask, assessment, replies, ranks, began, with_reason)
    return replace(evidence, histories=read_trends(ask, replies, ranks)), replies


def _moving(
    ask: Asker,
    assessment: Assessment,
    replies: Replies[LookReply],
    ranks: list[int] | None,
    began: float,
    with_reason: bool,
) -> Evidence:
    look = slowness.with_exact_clocks(ask, assessment.look, replies)
    network = _network(ask, ranks) if assessment.needs_network() else None
    straggler, spent = slowness.find_and_watch(ask, look, _BUDGET_S - (ask.clock.monotonic() - began), with_reason)
    devices = read_devices(ask, look, straggler.ranks) if straggler and straggler.part == "device" else Devices()
    return Evidence(assessment, look, network, straggler, spent, replace(devices, launches=()))


def as_far_as_seen(judgement: Judgement, is_interrupted: bool) -> Judgement:
    """Some ranks can show that a job hangs, but not that it does not."""
    if is_interrupted and judgement.state not in ("hung", "unknown"):
        raise Interruption
    return judgement


def _aftermath(ask: Asker, before: Assessment, replies: Replies[LookReply], ranks: list[int] | None) -> Evidence:
    ended = read_ends(replies)
    network = _network(ask, ranks) if refused_on_loopback(ended) else None
    return Evidence(before, before.look, network, ended=ended)


def _explained(ask: Asker, assessment: Assessment, ranks: list[int] | None) -> Evidence:
    """For a job that stands still: what its GPUs, its culprits' children and its network show."""
    named = sorted({rank for each in assessment.settled for rank in each.fault.culprits | each.fault.suspects})
    devices = read_devices(ask, assessment.look, named)
    assessment = assessment.with_launches(devices)
    look = _with_children(ask, assessment.look, assessment.ranks_to_search())
    if ranks is None and look.crowd and ask.is_running and any(each.fault.culprits for each in assessment.settled):
        # Beside a culprit, the network is a side issue, and not worth a request to every rank.
        ranks = [rank for rank, row in look.rank.items() if row.has_record and row.like == rank][:_MOST_PROBED]
    return Evidence(assessment, look, _network(ask, ranks) if assessment.needs_network() else None, devices=devices)


def _look_until_settled(ask: Asker, ranks: list[int] | None, may_fold: bool) -> tuple[Assessment, Replies[LookReply]]:
    def assess(replies: Replies[LookReply], earlier: Assessment | None) -> Assessment:
        return Assessment(read_last_look(replies, ask.source.is_live, may_fold), earlier)

    query = LOOK({"last": ENTRIES} if may_fold else {"last": ENTRIES, "names": True})
    earlier = None
    if ask.is_saved and ask.source.is_live:  # A snapshot has its two looks already.
        earlier = assess(ask(EARLIER_LOOK({"last": ENTRIES}), ranks), None)
    replies = ask(query, ranks)
    assessment = assess(replies, earlier)
    times_moved = 0
    for _ in range(_MOST_FURTHER_LOOKS if ask.is_running else 0):
        if replies.interrupted or is_over(replies) or not (questions := assessment.open_questions(_LONGEST_WAIT_S)):
            break
        has_moved = movement.wait_or_see(ask, assessment, questions)
        if has_moved and assessment.facts.only_stacks_show_progress:
            return assessment.seen_moving(), replies
        # Once could be the job's last step before it hangs. Twice, it moves.
        times_moved += has_moved
        if times_moved == 2 and not assessment.has_ripe_fault:
            break
        replies = ask(query, ranks)
        assessment = assess(replies, assessment)
    return assessment, replies


def _with_children(ask: Asker, look: Look, ranks: list[int]) -> Look:
    if ranks:
        with contextlib.suppress(DbgextError):
            threads = thread_table(ask.whole(STACKS({"children": True}), ranks))
            return replace(look, threads=pd.concat([look.threads, threads[threads["child"]]], ignore_index=True))
    return look


def _network(ask: Asker, ranks: list[int] | None) -> Network | None:
    with contextlib.suppress(DbgextError):
        return Network(*network_tables(ask.whole(PROBES({}), ranks)))
    return None
