"""All the tables of one look at a job."""

import pandas as pd

from dbgext.protocol.collector import without_collector
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.replies import Replies
from dbgext.tables import progress, ranks, stacks
from dbgext.tables.entries import Call, EntryTable, Issued
from dbgext.tables.groups import Groups
from dbgext.tables.likeness import Likeness
from dbgext.tables.look import Look


@without_collector
def read_look(replies: Replies[LookReply], is_live: bool) -> Look:
    likeness = Likeness(replies)
    groups = Groups(replies, likeness)
    table = EntryTable(groups)
    table.read(replies)
    entries = table.frame()
    progress.check_one_run(replies, entries)
    last_issued, unrecorded = progress.progress_table(replies, groups, entries)
    if unrecorded:
        table.add_rows(
            [Issued(rank, table.add_call(Call(group.key, group.backend)), seq) for rank, group, seq in unrecorded]
        )
        entries = table.frame()
    look = Look(
        ranks=ranks.rank_table(replies, groups.world_size),
        threads=stacks.thread_table(replies),
        groups=groups.table(),
        entries=entries,
        progress=last_issued,
        transfer_counts=progress.transfer_count_table(replies, groups, entries),
        creations=progress.creation_table(replies, groups),
        is_live=is_live,
        span=replies.span,
        is_confirmed=bool(replies.likeness),
    )
    return likeness.expanded(look, groups.links()) if likeness.others else look


def raw_entry_table(replies: Replies[LookReply]) -> pd.DataFrame:
    rows = [
        {"rank": answer.rank, **entry}
        for answer in replies.answers
        if (communication := answer.body.get("communication"))
        for recorded in communication["recorders"]
        for entry in recorded.get("raw", [])
    ]
    return pd.DataFrame(rows, dtype=object).convert_dtypes()
