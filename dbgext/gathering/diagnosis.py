"""Taking the looks that a verdict needs: one where the evidence proves it, and more where only time can tell."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from dbgext.analysis.explain import stacks_alone
from dbgext.analysis.explain.network import Network
from dbgext.analysis.explain.stacks_alone import StackAssessment
from dbgext.analysis.verdict import Assessment
from dbgext.gathering import slowness
from dbgext.protocol.collector import paused_collector
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.replies import Json, Replies
from dbgext.tables.look import Look
from dbgext.tables.network import network_tables
from dbgext.tables.reading import look_tables
from dbgext.tables.stacks import thread_table

Ask = Callable[[str, Json, list[int] | None], Replies]

ENTRIES = 256  # For each rank, beside all pending ones.
_LONGEST_WAIT_S = 2.3
_POLL_S = 0.05
_BUDGET_S = 2.2  # Watching a straggler gets what the looks have left of this.
_MOST_WATCHED = 16


def to_look(replies: Replies, is_live: bool) -> Look:
    with paused_collector():
        return Look(**look_tables(replies), is_live=is_live, span=replies.span, is_confirmed=bool(replies.likeness))


def read_network(ask: Ask, ranks: list[int] | None) -> tuple[Network, Replies]:
    replies = ask("network", {"probe": True}, ranks)
    return Network(**network_tables(replies)), replies


@paused_collector()
def assess(
    ask: Ask, ranks: list[int] | None, is_live: bool, with_reason: bool = True, is_saved: bool = False
) -> tuple[Assessment | StackAssessment, Replies]:
    """`with_reason` watches a straggler for a moment, to find the line that makes it slow."""
    began = time.monotonic()

    def take_look(earlier: object, /, **params: object) -> tuple[Assessment | StackAssessment, Replies]:
        replies = ask("look", {"last": ENTRIES, **params}, ranks)
        look = to_look(replies, is_live)
        if stacks_alone.applies(look):
            return StackAssessment(look), replies
        return Assessment(look, earlier if isinstance(earlier, Assessment) else None), replies

    # A snapshot has its two looks already, and waiting would change neither.
    assessment, replies = take_look(take_look(None, earlier=True)[0] if is_saved and is_live else None)
    times_moved = 0
    for _ in range(3 if is_live and not is_saved else 0):
        if replies.interrupted or not (questions := assessment.open_questions(_LONGEST_WAIT_S)):
            break
        # Once could be the job's last step before it hangs. Twice, it moves.
        times_moved += _wait_or_see_movement(ask, assessment.look, questions)
        if times_moved == 2 and not assessment.has_ripe_fault:
            break
        assessment, replies = take_look(assessment)

    # The rest only explains a fault, and not every source has it.
    if is_live and not replies.interrupted and (searched := assessment.ranks_to_search()):
        with contextlib.suppress(DbgextError):
            threads = thread_table(ask("stacks", {"children": True}, searched))
            joined = pd.concat([assessment.look.threads, threads[threads["child"]]], ignore_index=True)
            assessment.add_threads(replace(assessment.look, threads=joined))
    if is_live and not replies.interrupted and assessment.needs_network():
        with contextlib.suppress(DbgextError):
            assessment.network = read_network(ask, ranks)[0]
    is_open = is_live and not replies.interrupted
    if is_open and isinstance(assessment, Assessment) and not any(map(assessment.is_settled, assessment.faults)):
        assessment.add_threads(slowness.with_exact_clocks(ask, assessment.look, replies))
        if with_reason and (straggler := assessment.straggler) and not straggler.is_occasional:
            left = _BUDGET_S - (time.monotonic() - began)
            assessment.time_spent = slowness.watch_time_spent(ask, assessment.look, straggler, left)
    return assessment, replies


def _wait_or_see_movement(ask: Ask, look: Look, questions: list[tuple[float, int]]) -> bool:
    """Wait until each open question has had its time, or its waiting rank has moved. True if they all have."""
    began = time.monotonic()
    unmoved = {rank: seconds for seconds, rank in sorted(questions)[-_MOST_WATCHED:]}
    while unmoved and time.monotonic() - began < max(unmoved.values()):
        time.sleep(_POLL_S)
        replies = ask("status", {}, sorted(unmoved))
        if replies.interrupted:
            raise KeyboardInterrupt
        for answer in replies.answers:
            if answer.body["status"].get("issued") != look.rank[answer.rank].issued:
                unmoved.pop(answer.rank, None)
    return not unmoved
