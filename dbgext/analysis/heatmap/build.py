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
from dbgext.arrays import Ints
from dbgext.arrays.packed import as_sorted
from dbgext.protocol.collector import without_collector
from dbgext.protocol.ranksets import SortedRanks, format_ranks
from dbgext.tables.look import Look

_MOST_SEPARATE_RANKS = 32
_MOST_ROWS = 48
_KEPT_COMMON_ROWS = 8
_LAG_LEVELS = 4
_ROLES = ("culprit", "suspect", "")


@without_collector
def build_grid(
    evidence: Evidence, judgement: Judgement, ranks: list[int] | None, group: str | None, by_lag: bool
) -> Grid:
    focus, look = Focus(evidence, judgement, by_lag), evidence.look
    groups = select_groups(look, group)
    entries = _drawable(focus, groups, by_lag)
    layout = Layout(focus, find_families(look, groups), entries)
    is_at_rest = focus.faults or focus.fault_positions
    columns: Sequence[Collectives | Waits] = layout.around_the_fault(group is None) if is_at_rest else layout.latest()

    cells = Cells(focus, entries, layout.stands)
    real = _shown(look, cells.ranks, ranks)
    # A folded look has cells for each class. Its ranks may differ in their roles, as when one of them has leaked.
    roles = np.select([np.isin(real, judgement.culprits), np.isin(real, judgement.suspects)], [0, 1], 2)
    stand_ins = look.crowd.stand_ins[real] if look.crowd else real
    keys = np.searchsorted(cells.ranks, stand_ins) * len(_ROLES) + roles
    items, distinct = (np.arange(len(real)), keys) if len(real) <= _MOST_SEPARATE_RANKS else pd.factorize(keys)
    wanted, item_roles = np.divmod(distinct, len(_ROLES))
    filled = [_only(cells.fill(column), wanted) for column in columns]
    bands = _bands(filled, item_roles.tolist(), np.bincount(items, minlength=len(wanted)))
    firsts = cells.ranks[wanted[[band[0] for band in bands]]].tolist()
    details = [
        notes.about_collectives(focus, column, cells.entries_of(column), firsts)
        if isinstance(column, Collectives)
        else notes.about_waits(look, column, firsts)
        for column in columns
    ]
    row_of_item = np.full(len(wanted), -1, np.int8)
    for number, band in enumerate(bands):
        row_of_item[band] = number
    row_numbers = row_of_item[items]
    rows = [
        _row(focus, as_sorted(real[row_numbers == number]), _ROLES[item_roles[band[0]]], band[0], filled, details)
        for number, band in enumerate(bands)
    ]
    return Grid([each.column for each in columns], rows, by_lag, real, filled, items, row_numbers)


def _shown(look: Look, stand_ins: Ints, wanted: list[int] | None) -> Ints:
    """The real ranks. Those that only said that they move have no cells to show."""
    ranks = np.array(wanted) if wanted else np.arange(look.size) if look.crowd else stand_ins
    moving = [rank for rank, row in look.rank.items() if row.state == "moving"]
    others = ranks[~np.isin(ranks, np.asarray(look.all_of(moving)))]
    return others if len(others) else ranks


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


def _bands(filled: list[Filled], roles: list[int], sizes: Ints) -> list[list[int]]:
    """Which items share a row. The accused come first, and then the rarest."""
    if sizes.sum() <= _MOST_SEPARATE_RANKS:
        return [[number] for number in range(len(roles))]
    alike: dict[tuple[int, bytes], list[int]] = {}
    for number, (role, looks) in enumerate(zip(roles, _looks(filled, len(roles)), strict=True)):
        alike.setdefault((role, looks.tobytes()), []).append(number)
    ordered = [
        band for _, band in sorted(alike.items(), key=lambda item: (item[0][0], sizes[item[1]].sum(), item[1][0]))
    ]
    if len(ordered) <= _MOST_ROWS:
        return ordered
    return ordered[: _MOST_ROWS - _KEPT_COMMON_ROWS] + ordered[-_KEPT_COMMON_ROWS:]


def _looks(filled: list[Filled], count: int) -> Ints:
    """For each item, numbers that are equal if it may share a row with another."""
    if lags := [each.lags for each in filled if each.lags is not None]:
        known = np.nan_to_num(np.column_stack(lags))
        return np.round(known / max(known.max(), 1e-3) * _LAG_LEVELS).astype(np.int64)
    states = [np.where(each.states == Cell.OVERWRITTEN, int(Cell.COMPLETED), each.states) for each in filled]
    # Ranks at the very numbers of the fault are closer to it than those who are only lined up with them.
    is_at_its_number = [np.isin(each.seqs, each.seqs[each.at_fault]) for each in filled]
    return np.array([*states, *is_at_its_number], np.int64).reshape(2 * len(filled), count).T


def _row(
    focus: Focus, ranks: SortedRanks, role: str, at: int, filled: list[Filled], details: list[dict[int, list[str]]]
) -> Row:
    rank = focus.look.stand_in(ranks[0])
    cells = [Cell(each.states[at]) for each in filled]
    lags = [math.nan if each.lags is None else float(each.lags[at]) for each in filled]
    lines = [
        [notes.heading(cell, lag), *about.get(rank, []), *(notes.held_up(focus, rank) if cell == Cell.MISSING else [])]
        for cell, lag, about in zip(cells, lags, details, strict=True)
    ]
    if rank != ranks[0]:
        lines = [[*each, f"That is of rank {rank}, which is alike."] for each in lines]
    elif len(ranks) > 1:
        lines = [[*each, f"That is of rank {rank}, the first of this row's {len(ranks):,}."] for each in lines]
    at_fault = [bool(each.at_fault[at]) for each in filled]
    return Row(
        ranks[0], format_ranks(ranks, most=3), role, cells, at_fault, lags, lines, *notes.stack_of(focus.look, rank)
    )
