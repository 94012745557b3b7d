"""The results of `collectives`."""

from functools import cached_property

import pandas as pd

from dbgext.analysis.differences import alignment
from dbgext.analysis.explain.listing import Listing, listing
from dbgext.protocol.failures import Failures
from dbgext.protocol.places import Frame, own_frame
from dbgext.results.base import Result, Table
from dbgext.tables.look import Look
from dbgext.views import collectives as view
from dbgext.views.terminal import Block

_RAW_ROWS = 20
_SUMMARISED = "only a digest was read, with few of its entries. Name ranks with --ranks for all"
_NOWHERE = Frame("", "", 0)


class Collectives(Result):
    def __init__(self, look: Look, failures: Failures) -> None:
        alike = look.ranks.loc[(look.ranks["like"] != look.ranks["rank"]) | (look.ranks["state"] == "moving"), "rank"]
        super().__init__(failures, {_SUMMARISED: alike.tolist()} if len(alike) else None)
        self._look = look

    @cached_property
    def _listing(self) -> Listing:
        return listing(self._look)

    def _table(self) -> pd.DataFrame:
        look, entries = self._look, self._look.entries
        calls = entries.drop_duplicates("call")
        sites = pd.DataFrame(
            [own_frame(stack) or _NOWHERE for stack in calls["stack"]], index=calls["call"], columns=Frame._fields
        )
        sites = sites.where(sites["file"] != "").loc[entries["call"]].set_axis(entries.index)
        table = entries[["rank", "group"]].assign(
            desc=entries["group"].map({key: group.desc for key, group in look.group.items()}),
            seq=entries["seq"].astype("Int64").mask(entries["is_transfer"]),
            **{name: entries[name] for name in ("op", "input_sizes", "output_sizes", "dtype", "done")},
            created=pd.to_datetime(entries["created"], unit="s", utc=True).dt.round("us"),
            mismatch=alignment.is_outvoted(entries, alignment.conflicts(look)),
            **{name: entries[name].astype("Int64").mask(entries[name] < 0) for name in ("root", "peer")},
            file=sites["file"],
            line=sites["line"].astype("Int64"),
            function=sites["function"],
        )
        return table.sort_values(["group", "seq", "rank"], kind="stable").reset_index(drop=True)

    def _blocks(self) -> list[Block]:
        return view.as_blocks(self._look, self._listing)

    def _html(self) -> str:
        return view.as_html(self._look, self._listing)


def raw_result(table: pd.DataFrame, failures: Failures) -> Table:
    wanted = (
        "rank",
        "record_id",
        "process_group",
        "collective_seq_id",
        "profiling_name",
        "input_sizes",
        "state",
        "retired",
    )
    header = [name for name in wanted if name in table]
    if table.empty and failures:
        return Table(table, failures, "No rank gave an entry of its recorder.", (), ())
    newest = (
        table.groupby("rank").tail(max(_RAW_ROWS // table["rank"].nunique(), 1)).head(_RAW_ROWS)
        if len(table)
        else table
    )
    headline = f"{len(table):,} entries as the recorders wrote them. The newest are shown; all fields are in .df."
    return Table(table, failures, headline, header, newest[header].to_numpy().tolist())
