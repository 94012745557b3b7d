"""Gathering what a verdict needs: one look where that proves a fault, and more where only time can tell.

It runs one way. Analysis says what is still open, this module asks and waits, and `analysis.verdict.judge` gets it all.
"""

import contextlib
from dataclasses import replace

import pandas as pd

from dbgext.analysis.hangs import stacks_alone
from dbgext.analysis.hangs.assessment import Assessment
from dbgext.analysis.hangs.network import Network
from dbgext.analysis.hangs.stacks_alone import StackAssessment
from dbgext.analysis.speed.stragglers import find_straggler
from dbgext.analysis.verdict import Evidence
from dbgext.gathering import slowness
from dbgext.gathering.asking import Asker
from dbgext.protocol.collector import without_collector
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.handlers import EARLIER_LOOK, LOOK, PROBES, STACKS, STATUS
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.replies import Replies
from dbgext.tables.look import Look
from dbgext.tables.network import network_tables
from dbgext.tables.reading import read_look
from dbgext.tables.stacks import thread_table

ENTRIES = 256  # For each rank, beside all pending ones.
_MOST_FURTHER_LOOKS = 3
_LONGEST_WAIT_S = 2.3
_POLL_S = 0.05
_BUDGET_S = 2.2  # Watching a straggler gets what the looks have left of this.
_MOST_WATCHED = 16


@without_collector
def gather(ask: Asker, ranks: list[int] | None, with_reason: bool = True) -> tuple[Evidence, Replies[LookReply]]:
    """The evidence, and the last look's replies. `with_reason` finds the line that makes a straggler slow."""
    began = ask.clock.monotonic()
    assessment, replies = _look_until_settled(ask, ranks)
    if not ask.source.is_live or replies.interrupted:
        return Evidence(assessment, assessment.look), replies
    # The rest only explains, and not every source has it.
    look = _with_children(ask, assessment.look, assessment.ranks_to_search())
    evidence = Evidence(assessment, look, _network(ask, ranks) if assessment.needs_network() else None)
    if isinstance(assessment, StackAssessment) or assessment.settled:
        return evidence, replies
    look = slowness.with_exact_clocks(ask, look, replies)
    straggler = find_straggler(look) if look.ranks["clock_known"].all() else None
    time_spent = None
    if with_reason and straggler and not straggler.is_occasional:
        time_spent = slowness.watch_time_spent(ask, look, straggler, _BUDGET_S - (ask.clock.monotonic() - began))
    return replace(evidence, look=look, straggler=straggler, time_spent=time_spent), replies


def _look_until_settled(ask: Asker, ranks: list[int] | None) -> tuple[Assessment | StackAssessment, Replies[LookReply]]:
    earlier = None
    if ask.is_saved and ask.source.is_live:  # A snapshot has its two looks already.
        earlier = _assess(ask, ask(EARLIER_LOOK({"last": ENTRIES}), ranks), None)
    replies = ask(LOOK({"last": ENTRIES}), ranks)
    assessment = _assess(ask, replies, earlier)
    times_moved = 0
    for _ in range(_MOST_FURTHER_LOOKS if ask.is_running else 0):
        if replies.interrupted or not (questions := assessment.open_questions(_LONGEST_WAIT_S)):
            break
        # Once could be the job's last step before it hangs. Twice, it moves.
        times_moved += _wait_or_see_movement(ask, assessment.look, questions)
        if times_moved == 2 and not assessment.has_ripe_fault:
            break
        replies = ask(LOOK({"last": ENTRIES}), ranks)
        assessment = _assess(ask, replies, assessment)
    return assessment, replies


def _assess(
    ask: Asker, replies: Replies[LookReply], earlier: Assessment | StackAssessment | None
) -> Assessment | StackAssessment:
    look = read_look(replies, ask.source.is_live)
    if stacks_alone.applies(look):
        return StackAssessment(look)
    return Assessment(look, earlier if isinstance(earlier, Assessment) else None)


def _wait_or_see_movement(ask: Asker, look: Look, questions: list[tuple[float, int]]) -> bool:
    """Wait until each open question has had its time, or its waiting rank has moved. True if they all have."""
    began = ask.clock.monotonic()
    unmoved = {rank: seconds for seconds, rank in sorted(questions)[-_MOST_WATCHED:]}
    while unmoved and ask.clock.monotonic() - began < max(unmoved.values()):
        ask.clock.sleep(_POLL_S)
        for answer in ask.whole(STATUS({}), sorted(unmoved)).answers:
            if answer.body["status"].get("issued") != look.rank[answer.rank].issued:
                unmoved.pop(answer.rank, None)
    return not unmoved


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
