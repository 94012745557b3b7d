"""What a cell says when it is pointed at, and the stack that a click on it shows."""

import math

import pandas as pd

from dbgext.analysis.differences.alignment import call_site, describe_call
from dbgext.analysis.explain.activity import describe_operation
from dbgext.analysis.hangs.facts import Strength
from dbgext.analysis.heatmap.columns import Collectives, Waits
from dbgext.analysis.heatmap.focus import Focus
from dbgext.analysis.heatmap.grid import Cell
from dbgext.analysis.phases import locate
from dbgext.protocol.places import Stack
from dbgext.protocol.text import duration
from dbgext.tables.look import Look
from dbgext.tables.rows import EntryRow, rows

_MEANINGS = {
    Cell.ISSUED: "issued, and not known to have started",
    Cell.STARTED: "started, and not completed",
    Cell.MISSING: "missing: this rank has not issued it",
    Cell.NO_PART: "this rank has no part in it",
    Cell.OVERWRITTEN: "completed; its entry has left the recorder's ring",
    Cell.SILENT: "not seen: this rank gave no record",
    Cell.UNRECORDED: "not seen: this rank's record does not reach to it",
}


def heading(cell: Cell, lag: float) -> str:
    return _MEANINGS.get(cell, cell.stage) if math.isnan(lag) else f"{duration(lag)} late"


def about_collectives(
    focus: Focus, column: Collectives, entries: pd.DataFrame, ranks: list[int]
) -> dict[int, list[str]]:
    """For those of these ranks that have a part in it: the operation, the rank's call, and the majority's."""
    look, wanted = focus.look, set(ranks)
    own = {entry.rank: entry for entry in rows(entries[entries["rank"].isin(ranks)], EntryRow)}
    usual = entries[~entries["odd"] & (entries["op"] != "?")].drop_duplicates("group").set_index("group", drop=False)
    notes = {}
    for group, seq in column.seqs.items():
        for rank in wanted.intersection(look.group[group].members):
            call = _quoted(look, own[rank]) if rank in own else None
            majority = _quoted(look, rows(usual.loc[[group]], EntryRow)[0]) if group in usual.index else None
            notes[rank] = [f"#{seq} in group {look.group_label(group)}"]
            notes[rank] += [f"this rank: {call}"] if call else []
            notes[rank] += [f"majority: {majority}"] if majority and majority != call else []
    return notes


def about_waits(look: Look, column: Waits, ranks: list[int]) -> dict[int, list[str]]:
    notes: dict[int, list[str]] = {rank: [] for rank in ranks}
    for rank in ranks:
        if held := column.awaited.get(rank):
            notes[rank].append(f"rank {held.waiters[0]} waits for it in {describe_operation(look, held)}")
        if pending := column.pending.get(rank):
            call = _quoted(look, pending.entry) if pending.kind == "transfer" else describe_operation(look, pending)
            notes[rank].append(f"this rank: {call}")
    return notes


def held_up(focus: Focus, rank: int) -> list[str]:
    """Why a rank that is missing need not be at fault."""
    graph = focus.graph
    waits = [wait for wait in graph.waits.get(rank, []) if wait.strength > Strength.LOOSE]
    return [f"it waits in {describe_operation(focus.look, graph.operation_of[wait])}" for wait in waits[:1]]


def stack_of(look: Look, rank: int) -> tuple[str, Stack]:
    """With a title that says what it is. Dumps have only the stacks that issued their operations."""
    if stack := look.stack_of(rank):
        return "Its stack when the heatmap was made", stack
    own = look.entries[look.entries["rank"] == rank]
    pending = own[~own["done"]]
    for entry in rows(own.tail(1) if pending.empty else pending.head(1), EntryRow):
        if entry.stack:
            which = "last" if pending.empty else "first pending"
            return f"The stack that issued its {which} operation, {entry.op}", entry.stack
    return "No stack of this rank is on record", ()


def _quoted(look: Look, entry: EntryRow) -> str:
    site = call_site(look, entry)
    return describe_call(entry) + (f" at {locate(site)}" if site else "")
