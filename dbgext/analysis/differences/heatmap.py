"""Ranks against collectives, reduced to what a screen can show."""

from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dbgext.analysis.differences import alignment
from dbgext.analysis.differences.alignment import call_site, describe_call
from dbgext.analysis.phases import locate
from dbgext.analysis.speed.arrivals import arrivals
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.ranksets import format_ranks
from dbgext.protocol.text import duration
from dbgext.tables.arrays import Bools, Floats, Ints
from dbgext.tables.look import POSITION, Look
from dbgext.tables.rows import (
    CreationRow,
    EntryRow,
    rows,
)

WIDTH = 24
MOST_SEPARATE_RANKS = 32
MOST_ROWS = 48
_MOST_SEPARATE_GROUPS = 8


States: TypeAlias = NDArray[np.int8]  # Of `Cell`, by rank and column.


class Cell(IntEnum):
    DONE = 0
    PENDING = 1
    MISSING = 2
    MISMATCHED = 3
    NOT_A_MEMBER = 4
    LOST = 5
    SILENT = 6

    @property
    def label(self) -> str:
        return {"LOST": "lost from the ring", "SILENT": "rank silent"}.get(
            self.name, self.name.lower().replace("_", " ")
        )


@dataclass
class Column:
    title: str
    seq: int | None
    op: str


@dataclass
class Grid:
    ranks: Ints  # Arrays, with a row for each rank.
    states: States
    lags: Floats | None
    columns: list[Column]
    centre: int | None  # The column of the first trouble.
    bands: list[list[int]]  # Which of those rows share a row of the picture.
    culprit_bands: list[int]
    notes: list[list[list[str]]]  # For each band and column, the lines of its hover text.

    def band_label(self, band: int) -> str:
        return format_ranks(self.ranks[self.bands[band]].tolist(), most=3)

    def table(self) -> pd.DataFrame:
        height, width = self.states.shape
        cells = {
            name: np.tile(np.array([getattr(c, name) for c in self.columns], object), height)
            for name in ("title", "seq", "op")
        }
        table = pd.DataFrame({"rank": np.repeat(self.ranks, width), **cells}).astype({"seq": "Int64"})
        table = table.rename(columns={"title": "group"})
        table["state"] = np.array([cell.label for cell in Cell], object)[self.states.ravel()]
        return table if self.lags is None else table.assign(lag_ms=self.lags.ravel() * 1000)


def select_groups(look: Look, wanted: str | None) -> set[str]:
    names = {key: {key, group.name, group.desc, look.group_name(key)} for key, group in look.group.items()}
    if wanted is None or (found := {key for key, own in names.items() if wanted in own}):
        return set(names) if wanted is None else found
    known = ", ".join(list(dict.fromkeys(look.group_name(key) for key in names))[:12]) or "none yet"
    raise DbgextError(f"There is no group {wanted!r}. The job's groups: {known}.")


def build_grid(
    look: Look, ranks: list[int], groups: set[str], culprits: set[int], centre_on: tuple[str, int] | None, by_lag: bool
) -> Grid:
    ranks = [rank for rank in ranks if look.rank[rank].state != "moving"] or ranks
    conflicts = alignment.conflicts(look)
    positions = alignment.positions(look, conflicts)
    positions = positions[positions["group"].isin(groups)]
    family = _families(look, set(positions["group"]))
    positions = positions.assign(family=positions["group"].map(family))
    merged = positions.groupby(["family", "seq"], sort=False, as_index=False)[["pending", "conflicted"]].any()
    centre = len(merged) - 1 if by_lag else alignment.first_trouble(merged)
    if centre_on and centre_on[0] in family and not by_lag:
        at = ((merged["family"] == family[centre_on[0]]) & (merged["seq"] == centre_on[1])).to_numpy()
        centre = int(at.argmax()) if at.any() else centre
    shown = alignment.window(merged, centre, WIDTH)
    column_of = {
        position: number
        for number, position in enumerate(zip(shown["family"].tolist(), shown["seq"].tolist(), strict=True))
    }

    entries = look.collectives.assign(odd=conflicts["odd"].reindex(look.collectives.index, fill_value=False))
    entries = entries.assign(family=entries["group"].map(family), entry=entries.index)
    entries = entries.merge(shown[["family", "seq"]].assign(column=range(len(shown))))
    row_of = pd.Series(range(len(ranks)), index=ranks)
    states = _background(look, row_of, family, column_of)
    placed = entries[entries["rank"].isin(ranks)]
    cells = row_of[placed["rank"]].to_numpy(), placed["column"].to_numpy()
    states[cells] = np.where(placed["odd"], Cell.MISMATCHED, np.where(placed["done"], Cell.DONE, Cell.PENDING))
    # A rank that gave only a digest has few entries. The rest are as those of its kind.
    like_rows = row_of.index.get_indexer(pd.Index([look.rank[rank].like for rank in ranks]))
    of_kind = states[np.where(like_rows < 0, row_of, like_rows)]
    states = np.where((states == Cell.LOST) & (of_kind != Cell.NOT_A_MEMBER), of_kind, states)
    lags = None
    if by_lag:
        lags = np.full(states.shape, np.nan)
        lags[cells] = placed["entry"].map(arrivals(look)["lag"])

    usual = entries.sort_values("odd", kind="stable").drop_duplicates("column").set_index("column")
    columns = [Column(look.group_name(usual["group"][n]), seq, usual["op"][n]) for (_, seq), n in column_of.items()]
    extras = {} if by_lag else _other_waits(look, groups)
    for title, waiting in extras.items():
        is_pending = [Cell.PENDING if rank in waiting else Cell.NOT_A_MEMBER for rank in ranks]
        states = np.column_stack([states, np.array(is_pending, states.dtype)])
        columns.append(Column("", None, title))

    bands = _bands(ranks, states, lags, culprits)
    firsts = [ranks[band[0]] for band in bands]
    notes = _notes(look, entries, firsts, states[[band[0] for band in bands]], columns, extras)
    if lags is not None:
        for band, band_notes in zip(bands, notes, strict=True):
            for lag, lines in zip(lags[band[0]], band_notes, strict=True):
                lines[0] = lines[0] if np.isnan(lag) else f"{duration(lag)} late"
    is_trouble = len(merged) and not by_lag and (merged["pending"].iloc[centre] or merged["conflicted"].iloc[centre])
    marked = [number for number, rank in enumerate(firsts) if rank in culprits]
    return Grid(
        np.array(ranks),
        states,
        lags,
        columns,
        centre - int(shown.index[0]) if is_trouble else None,
        bands,
        marked,
        notes,
    )


def _families(look: Look, groups: set[str]) -> dict[str, str]:
    """Groups that share a description and no member, like all tensor-parallel groups, share their columns."""
    family = {key: key for key in groups}
    taken: dict[tuple[str, int], set[int]] = {}
    for key in sorted(groups):
        group = look.group[key]
        members = taken.setdefault((group.desc, len(group.members)), set())
        is_described = look.group_name(key) == group.desc
        if (is_described or len(groups) > _MOST_SEPARATE_GROUPS) and members.isdisjoint(group.members):
            members.update(group.members)
            family[key] = f"{group.desc}×{len(group.members)}"
    return family


def _background(look: Look, row_of: pd.Series, family: dict[str, str], column_of: dict[tuple[str, int], int]) -> States:
    """The state of each cell that has no entry."""
    states = np.full((len(row_of), len(column_of)), Cell.NOT_A_MEMBER, np.int8)
    index: dict[int, int] = dict(zip(row_of.index, row_of, strict=True))
    is_silent: Bools = np.array([not look.rank[rank].has_record for rank in index], bool)
    last_by_family = {name: np.full(len(index), -1) for name, _ in column_of}
    for key, name in family.items():
        if name in last_by_family:
            members, last = [m for m in look.group[key].members if m in index], look.last_seq.get(key, {})
            last_by_family[name][[index[m] for m in members]] = [last.get(m, 0) for m in members]
    for (name, seq), column in column_of.items():
        last_seq = last_by_family[name]
        states[:, column] = np.select(
            [last_seq < 0, is_silent, last_seq < seq], [Cell.NOT_A_MEMBER, Cell.SILENT, Cell.MISSING], int(Cell.LOST)
        )
    return states


def _other_waits(look: Look, groups: set[str]) -> dict[str, dict[int, str]]:
    """Pending sends, receives and new_group calls have no sequence number, and get a column for each kind."""
    found: dict[str, dict[int, str]] = {}
    entries = look.entries
    for entry in rows(entries[entries["is_transfer"] & ~entries["done"] & entries["group"].isin(groups)], EntryRow):
        found.setdefault(entry.op, {}).setdefault(entry.rank, describe_call(entry))
    for creation in rows(look.creations[~look.creations["done"]], CreationRow):
        found.setdefault("new_group", {})[creation.rank] = f"new_group([{format_ranks(creation.members, most=4)}])"
    return found


def _bands(ranks: list[int], states: States, lags: Floats | None, culprits: set[int]) -> list[list[int]]:
    if len(ranks) <= MOST_SEPARATE_RANKS:
        return [[row] for row in range(len(ranks))]
    looks = states
    if lags is not None:
        looks = np.round(np.nan_to_num(lags) / max(np.nanmax(lags, initial=0), 1e-3) * 4).astype(np.int8)
    alike: dict[tuple[bool, bytes], list[int]] = {}
    for row, rank in enumerate(ranks):
        alike.setdefault((rank not in culprits, looks[row].tobytes()), []).append(row)
    ordered = [band for _, band in sorted(alike.items(), key=lambda item: (item[0][0], len(item[1]), item[1][0]))]
    return ordered if len(ordered) <= MOST_ROWS else ordered[: MOST_ROWS - 8] + ordered[-8:]


def _notes(
    look: Look,
    entries: pd.DataFrame,
    ranks: list[int],
    states: States,
    columns: list[Column],
    extras: dict[str, dict[int, str]],
) -> list[list[list[str]]]:
    """Each cell's state, this rank's call, and the majority's."""

    def quoted(entry: EntryRow) -> str:
        site = call_site(look, entry)
        return describe_call(entry) + (f" at {locate(site)}" if site else "")

    def with_columns(table: pd.DataFrame) -> list[tuple[EntryRow, int]]:
        return list(zip(rows(table, EntryRow), table["column"].tolist(), strict=True))

    own = {(entry.rank, column): entry for entry, column in with_columns(entries[entries["rank"].isin(ranks)])}
    usual = entries[~entries["odd"] & (entries["op"] != "?")]
    majority = {column: quoted(entry) for entry, column in with_columns(usual.drop_duplicates("column"))}
    in_own_groups = usual[usual["group"].isin({entry.group for entry in own.values()})]
    at_position = {(entry.group, entry.seq): entry for entry in rows(in_own_groups.drop_duplicates(POSITION), EntryRow)}
    notes = []
    for rank, row in zip(ranks, states, strict=True):
        cells = []
        for number, (column, state) in enumerate(zip(columns, row, strict=True)):
            lines = [Cell(state).label]
            if column.seq is None:
                lines = (
                    [lines[0], f"this rank: {extras[column.op][rank]}"]
                    if rank in extras[column.op]
                    else ["none pending"]
                )
            elif entry := own.get((rank, number)):
                peer = at_position.get((entry.group, entry.seq))
                lines += [f"this rank: {quoted(entry)}", f"majority: {quoted(peer) if peer else 'none'}"]
            elif state != Cell.NOT_A_MEMBER:
                lines.append(f"majority: {majority.get(number, 'none')}")
            cells.append(lines)
        notes.append(cells)
    return notes
