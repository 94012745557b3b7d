"""Collectives aligned by group and sequence number, and where the ranks disagree."""

from dataclasses import dataclass

import pandas as pd

from dbgext.protocol.places import Frame, own_frame
from dbgext.tables.calls import UNKNOWN_PARTS
from dbgext.tables.look import POSITION, Look
from dbgext.tables.rows import EntryRow, rows


def conflicts(look: Look) -> pd.DataFrame:
    """The entries of each position where ranks disagree, with `aspect`, what differs, and `odd`, who is outvoted.

    In a tie, all are odd.
    """
    entries = look.collectives
    position = entries.groupby(POSITION, sort=False).ngroup()
    aspect = pd.Series("", index=entries.index, dtype=object)
    odd = pd.Series(False, index=entries.index)
    for name, unknown in UNKNOWN_PARTS.items():
        known = ~odd & (entries[name] != unknown)
        values = pd.Series(pd.factorize(entries.loc[known, name])[0], index=entries.index[known])
        by_position = values.groupby(position[known])
        values = values[by_position.transform("min") != by_position.transform("max")]
        if values.empty:
            continue
        at = position[values.index]
        cast = entries["votes"][values.index]
        votes = cast.groupby([at, values]).transform("sum")
        most = votes.groupby(at).transform("max")
        is_tie = cast.where(votes == most, 0).groupby(at).transform("sum") > most
        odd[values.index] = (votes < most) | is_tie
        aspect[position.isin(at) & (aspect == "")] = name
    return entries.assign(aspect=aspect, odd=odd)[aspect != ""]


def is_outvoted(entries: pd.DataFrame, conflicted: pd.DataFrame) -> pd.Series:
    """For each of these entries, whether it is odd among the `conflicts`."""
    return conflicted["odd"].reindex(entries.index, fill_value=False)


def describe_call(entry: EntryRow) -> str:
    """`all_reduce [64] float32`, with the root or the peer where there is one."""
    shapes = entry.input_sizes or entry.output_sizes
    words = [entry.op if entry.op != "?" else "a collective"]
    if shapes and entry.op != "barrier":
        words.append(str(shapes[0]) if len(shapes) == 1 else f"{len(shapes)} tensors")
        words += [entry.dtype] * bool(entry.dtype)
    if entry.root >= 0:
        words.append(f"root {entry.root}")
    if entry.is_transfer:
        peer = f"rank {entry.named_peer}" if entry.peer >= 0 else "any rank"
        words.append(f"{'to' if entry.op == 'send' else 'from'} {peer}" + (f", tag {entry.tag}" if entry.tag else ""))
    return " ".join(words)


def call_site(look: Look, entry: EntryRow) -> Frame | None:
    """The user's line that made a call. Where the recorder has no stack, a pending call's is the rank's own."""
    thread = look.main_thread.get(entry.rank)
    is_here = (
        not entry.done
        and thread
        and thread.awaits_handle
        and (not entry.is_transfer or entry.waiter == thread.thread_id)
    )
    return own_frame(entry.stack or (look.stack_of(entry.rank) if is_here else ()))


@dataclass
class Side:
    """Ranks that made the same call at one position."""

    ranks: list[int]
    pending: list[int]
    call: str
    site: Frame | None
    is_odd: bool
    aspect: str  # What differs at this position.
    entry: EntryRow


def sides(look: Look, entries: pd.DataFrame) -> list[Side]:
    """The calls at one position, the odd ones first."""
    found: dict[object, Side] = {}
    odd = entries["odd"].tolist() if "odd" in entries else [False] * len(entries)
    aspect = entries["aspect"].iloc[0] if "aspect" in entries else ""
    for entry, is_odd in zip(rows(entries, EntryRow), odd, strict=True):
        key = (
            (entry.op, entry.size, entry.dtype, entry.root)
            if is_odd
            else (entry.op == "?", entry.is_transfer and entry.id)
        )
        if key not in found:
            found[key] = Side([], [], describe_call(entry), call_site(look, entry), is_odd, aspect, entry)
        found[key].ranks.append(entry.rank)
        found[key].pending += [entry.rank] * (not entry.done)
    return sorted(found.values(), key=lambda side: (not side.is_odd, look.count(side.ranks)))


def positions(look: Look, conflicted: pd.DataFrame) -> pd.DataFrame:
    """Each position once, in the order of time, with whether it is `pending` somewhere, and whether `conflicted`."""
    entries = look.collectives
    clocks = look.ranks.drop_duplicates("rank").set_index("rank")
    # Most clocks agree far better than we can measure, and that noise would shuffle the groups' calls at each look.
    offsets = clocks["clock_offset"].where(clocks["clock_offset"].abs() > clocks["clock_error"], 0.0)
    timed = entries.assign(time=entries["created"] - entries["rank"].map(offsets), pending=~entries["done"])
    table = timed.groupby(POSITION, as_index=False).agg(time=("time", "median"), pending=("pending", "any"))
    table["time"] = table["time"].fillna(float("inf")).groupby(table["group"]).cummax()
    table["conflicted"] = pd.MultiIndex.from_frame(table[POSITION]).isin(pd.MultiIndex.from_frame(conflicted[POSITION]))
    return table.sort_values(["time", "seq"], kind="stable").reset_index(drop=True)


def first_trouble(table: pd.DataFrame) -> int:
    """Among positions, the first disagreement; else the first that is pending; else the last."""
    for column in ("conflicted", "pending"):
        if table[column].any():
            return int(table[column].to_numpy().argmax())
    return len(table) - 1
