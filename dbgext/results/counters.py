"""The result of `counters`."""

import pandas as pd

from dbgext.protocol.messages.measurements import CountersReply
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.replies import Replies
from dbgext.protocol.text import duration, one_line
from dbgext.results.base import Table
from dbgext.tables.measurements import CounterRow, counter_table
from dbgext.tables.rows import rows

_MOST_ROWS = 32
_HEADER = ("counter", "active on", "calls/s", "waiting", "calls", "total", "longest", "most on")


def counters_result(first: Replies[CountersReply], second: Replies[CountersReply]) -> Table:
    """One shown row for each counter, with the figures of the rank that it costs most."""
    table = counter_table(first, second)
    ordered = table.sort_values(["waiting_pct", "total_s"], ascending=False)
    active = {name: own["rank"].tolist() for name, own in table[table["active"] > 0].groupby("counter")}
    worst = sorted(rows(ordered.drop_duplicates("counter"), CounterRow), key=lambda row: row.counter not in active)
    cells = [
        (
            one_line(row.counter, 80),
            format_ranks(active.get(row.counter, []), most=4),
            *(("", "") if pd.isna(row.calls_per_s) else (f"{row.calls_per_s:.1f}", f"{row.waiting_pct:.1f}%")),
            *(f"{row.calls:,}", duration(row.total_s), duration(row.max_s), f"rank {row.rank}"),
        )
        for row in worst[:_MOST_ROWS]
    ]
    if active:
        waits = [f"{one_line(str(name), 80)} on {name_ranks(ranks)}" for name, ranks in active.items()]
        headline = f"Active now: {'; '.join(waits[:3])}{f'; and {len(waits) - 3} more' * (len(waits) > 3)}."
    else:
        headline = "No wait counter is active now." if second.answers else "No rank gave its counters."
    odd = [row.counter in active for row in worst[:_MOST_ROWS]]
    return Table(table, first.failures | second.failures, headline, _HEADER, cells, odd)
