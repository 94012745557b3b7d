"""All the tables of one look at a job."""

import math

import pandas as pd

from dbgext.arrays.seating import Seating
from dbgext.protocol.collector import without_collector
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.replies import Replies
from dbgext.tables import completion, progress, ranks, stacks
from dbgext.tables.columns import Call, Issued
from dbgext.tables.entries import EntryTable
from dbgext.tables.folding import copies
from dbgext.tables.folding.roll import Roll
from dbgext.tables.folding.traits import Traits, seats_in
from dbgext.tables.groups import Groups
from dbgext.tables.look import Look
from dbgext.tables.rows import GroupRow, RankRow, rows


@without_collector
def read_look(replies: Replies[LookReply], is_live: bool, may_fold: bool = False) -> Look:
    """Of a large job it has rows for every rank, or with `may_fold` only for one of each class."""
    if not replies.likeness:
        groups = Groups(replies)
        return _read(replies, groups, ranks.without_answer(replies, groups.world_size), is_live)
    roll = Roll(replies)
    groups = Groups(roll.replies)
    sources, has_answered, blanks = roll.call(groups.world_size)
    look = _read(roll.replies, groups, blanks, is_live)
    own_groups, seats = seats_in(roll.replies, groups)
    stated = {answer.rank: fact for answer in replies.answers for fact in answer.body.get("own_facts", [])[:1]}
    traits = Traits(look, replies.likeness, own_groups, Seating(seats, len(sources)), sources, has_answered, stated)
    return copies.folded(traits) if may_fold else copies.unfolded(traits)


def _read(replies: Replies[LookReply], groups: Groups, blanks: list[RankRow], is_live: bool) -> Look:
    group_table = groups.table()
    table = EntryTable(groups, is_live)
    table.read(replies)
    entries = table.frame()
    progress.check_one_run(replies, entries)
    last_issued, unrecorded = progress.progress_table(replies, groups, entries)
    added = [Issued(rank, table.add_call(Call(group.key, group.backend)), seq) for rank, group, seq in unrecorded]
    seen = {answer.rank for answer in replies.answers if answer.body.get("communication")}
    issued_by_all = progress.issued_by_all(last_issued, group_table, seen)
    if is_live and group_table["on_device"].any():
        added += _only_counted(replies, table, entries, last_issued, group_table, issued_by_all)
    if added:
        table.add_rows(added)
        entries = table.frame()
    transfer_counts = progress.transfer_count_table(replies, groups, entries)
    return Look(
        ranks=ranks.rank_table(replies, blanks),
        threads=stacks.thread_table(replies),
        groups=group_table,
        entries=completion.settled(entries, issued_by_all, transfer_counts, seen),
        progress=last_issued,
        transfer_counts=transfer_counts,
        creations=progress.creation_table(replies, groups),
        is_live=is_live,
        span=replies.span,
        is_confirmed=bool(replies.likeness),
        blocks=stacks.block_table(replies),
    )


def _only_counted(
    replies: Replies[LookReply],
    table: EntryTable,
    entries: pd.DataFrame,
    last_issued: pd.DataFrame,
    groups: pd.DataFrame,
    issued_by_all: dict[str, int],
) -> list[Issued]:
    """Rows for what only an agent's counters show. Each was issued when its rank last communicated."""
    group_of = {group.group: group for group in rows(groups[groups["on_device"]], GroupRow)}
    bodies = {answer.rank: answer.body for answer in replies.answers}
    found = []
    counted = progress.unrecorded_on_device(last_issued, entries, issued_by_all, set(group_of))
    for rank, key, seq in counted.itertuples(index=False):
        status, communication = bodies[rank]["status"], bodies[rank].get("communication")
        if communication and "groups" in communication:
            timeout = communication.get("timeouts", {}).get(group_of[key].name, math.nan)
            call = table.add_call(Call(key, group_of[key].backend, timeout=timeout))
            found.append(Issued(rank, call, seq, created=status.get("time", math.nan) - status.get("idle", 0.0)))
    return found


def raw_entry_table(replies: Replies[LookReply]) -> pd.DataFrame:
    rows = [
        {"rank": answer.rank, **entry}
        for answer in replies.answers
        if (communication := answer.body.get("communication"))
        for recorded in communication["recorders"]
        for entry in recorded.get("raw", [])
    ]
    return pd.DataFrame(rows, dtype=object).convert_dtypes()
