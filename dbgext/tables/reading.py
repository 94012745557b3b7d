"""All the tables of one look at a job."""

import pandas as pd

from dbgext.protocol.replies import Replies
from dbgext.tables import progress, ranks, stacks
from dbgext.tables.entries import EntryTable
from dbgext.tables.groups import Groups
from dbgext.tables.likeness import Likeness


def look_tables(replies: Replies) -> dict[str, pd.DataFrame]:
    likeness = Likeness(replies)
    groups = Groups(replies, likeness)
    table = EntryTable(groups)
    table.read(replies)
    entries = table.frame()
    progress.check_one_run(replies, entries)
    last_issued, unrecorded = progress.progress_table(replies, groups, entries)
    if unrecorded:
        table.add_rows([{"rank": rank, "call": table.add_call(group), "seq": seq} for rank, group, seq in unrecorded])
        entries = table.frame()
    tables = {
        "ranks": ranks.rank_table(replies, groups.world_size),
        "threads": stacks.thread_table(replies),
        "groups": groups.table(),
        "entries": entries,
        "progress": last_issued,
        "transfer_counts": progress.transfer_count_table(replies, groups, entries),
        "creations": progress.creation_table(replies, groups),
    }
    if likeness.others:
        likeness.copy_into(tables, groups.links())
    return tables


def raw_entry_table(replies: Replies) -> pd.DataFrame:
    rows = [
        {"rank": answer.rank, **entry}
        for answer in replies.answers
        for recorded in (answer.body.get("communication") or {}).get("recorders", [])
        for entry in recorded.get("raw", [])
    ]
    return pd.DataFrame(rows, dtype=object).convert_dtypes()
