"""From a verdict's evidence to the grid, with few enough rows for a screen."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dbgext.analysis.differences import alignment
from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.heatmap import notes
from dbgext.analysis.heatmap.cells import Cells
from dbgext.analysis.heatmap.columns import Collectives, Layout, Waits
from dbgext.analysis.heatmap.families import find_families, select_groups
from dbgext.analysis.heatmap.focus import Focus
from dbgext.analysis.heatmap.grid import Cell, Filled, Grid, Row
from dbgext.analysis.speed.arrivals import arrivals
from dbgext.analysis.verdict import Evidence
from dbgext.protocol.collector import without_collector
from dbgext.protocol.ranksets import format_ranks
from dbgext.tables.arrays import Ints
from dbgext.tables.look import Look

_MOST_SEPARATE_RANKS = 32
_MOST_ROWS = 48
_KEPT_COMMON_ROWS = 8
_LAG_LEVELS = 4
_ROLES = ("culprit", "suspect", "")


@without_collector
def build_grid(evidence: Evidence, judgement: Judgement, ranks: list[int], group: str | None, by_lag: bool) -> Grid:
    focus, look = Focus(evidence, judgement, by_lag), evidence.look
    groups = select_groups(look, group)
    entries = _drawable(focus, groups, by_lag)
    layout = Layout(focus, find_families(look, groups), entries)
    is_at_rest = focus.faults or focus.fault_positions
    columns: Sequence[Collectives | Waits] = layout.around_the_fault(group is None) if is_at_rest else layout.latest()

    cells = Cells(focus, entries, layout.stands)
    ranks = [rank for rank in ranks if look.rank[rank].state != "moving"] or ranks
    wanted = np.searchsorted(cells.ranks, ranks)
    filled = [_only(cells.fill(column), wanted) for column in columns]
    roles = ["culprit" if rank in focus.culprits else "suspect" if rank in focus.suspects else "" for rank in ranks]
    bands = _bands(filled, roles)
    firsts = [ranks[band[0]] for band in bands]
    details = [
        notes.about_collectives(focus, column, cells.entries_of(column), firsts)
        if isinstance(column, Collectives)
        else notes.about_waits(look, column, firsts)
        for column in columns
    ]
    row_numbers = np.full(len(ranks), -1)
    for number, band in enumerate(bands):
        row_numbers[band] = number
    rows = [_row(focus, [ranks[each] for each in band], roles[band[0]], band[0], filled, details) for band in bands]
    return Grid([each.column for each in columns], rows, by_lag, np.array(ranks), filled, row_numbers)


def _drawable(focus: Focus, groups: set[str], by_lag: bool) -> pd.DataFrame:
    look = focus.look
    odd = alignment.is_outvoted(look.collectives, alignment.conflicts(look))
    entries = look.collectives.assign(odd=odd)[look.collectives["group"].isin(groups)]
    if by_lag:
        return entries.join(arrivals(look)["lag"], how="inner")
    if not focus.is_moving:
        return entries
    issued_by_all = entries[entries["seq"] <= _last_of_all(look, entries)]
    return issued_by_all if len(issued_by_all) else entries


def _last_of_all(look: Look, entries: pd.DataFrame) -> pd.Series:
    """For each entry, the last collective of its group that all who count them have issued."""
    return entries["group"].astype(object).map(look.progress.groupby("group")["last_seq"].min())


def _only(filled: Filled, wanted: Ints) -> Filled:
    arrays = {name: values[wanted] for name, values in vars(filled).items() if values is not None}
    return replace(filled, **arrays)


def _bands(filled: list[Filled], roles: list[str]) -> list[list[int]]:
    """Which ranks share a row. The accused come first, and then the rarest."""
    if len(roles) <= _MOST_SEPARATE_RANKS:
        return [[number] for number in range(len(roles))]
    alike: dict[tuple[int, bytes], list[int]] = {}
    for number, (role, looks) in enumerate(zip(roles, _looks(filled, len(roles)), strict=True)):
        alike.setdefault((_ROLES.index(role), looks.tobytes()), []).append(number)
    ordered = [band for _, band in sorted(alike.items(), key=lambda item: (item[0][0], len(item[1]), item[1][0]))]
    if len(ordered) <= _MOST_ROWS:
        return ordered
    return ordered[: _MOST_ROWS - _KEPT_COMMON_ROWS] + ordered[-_KEPT_COMMON_ROWS:]


def _looks(filled: list[Filled], count: int) -> Ints:
    """For each rank, numbers that are equal if it may share a row with another."""
    if lags := [each.lags for each in filled if each.lags is not None]:
        known = np.nan_to_num(np.column_stack(lags))
        return np.round(known / max(known.max(), 1e-3) * _LAG_LEVELS).astype(np.int64)
    states = [np.where(each.states == Cell.OVERWRITTEN, int(Cell.COMPLETED), each.states) for each in filled]
    # Ranks at the very numbers of the fault are closer to it than those who are only lined up with them.
    is_at_its_number = [np.isin(each.seqs, each.seqs[each.at_fault]) for each in filled]
    return np.array([*states, *is_at_its_number], np.int64).reshape(2 * len(filled), count).T


def _row(
    focus: Focus, ranks: list[int], role: str, at: int, filled: list[Filled], details: list[dict[int, list[str]]]
) -> Row:
    rank = ranks[0]
    cells = [Cell(each.states[at]) for each in filled]
    lags = [math.nan if each.lags is None else float(each.lags[at]) for each in filled]
    lines = [
        [notes.heading(cell, lag), *about.get(rank, []), *(notes.held_up(focus, rank) if cell == Cell.MISSING else [])]
        for cell, lag, about in zip(cells, lags, details, strict=True)
    ]
    if len(ranks) > 1:
        lines = [[*each, f"That is of rank {rank}, the first of this row's {len(ranks):,}."] for each in lines]
    at_fault = [bool(each.at_fault[at]) for each in filled]
    return Row(rank, format_ranks(ranks, most=3), role, cells, at_fault, lags, lines, *notes.stack_of(focus.look, rank))
