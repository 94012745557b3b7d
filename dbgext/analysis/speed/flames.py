"""Sampled stacks merged into the tree that a flame graph draws."""

from collections.abc import Collection
from dataclasses import dataclass, field

import pandas as pd

from dbgext.protocol.places import Frame, Owner, owner_of
from dbgext.tables.rows import (
    SampleRow,
    rows,
)


@dataclass
class Flame:
    frame: Frame
    share: float = 0.0  # Of the drawn ranks' time.
    usual: float = 0.0  # Of the other ranks'.
    children: dict[Frame, "Flame"] = field(default_factory=dict)


def flame_tree(samples: pd.DataFrame, drawn: Collection[int]) -> Flame:
    """Each rank weighs the same, however many samples it gave. A launcher's frames before the user's are left out."""
    root = Flame(Frame("all", "", 0))
    totals = samples.groupby("rank")["samples"].sum()
    drawn_count = int(totals.index.isin(drawn).sum())
    for row in rows(samples, SampleRow):
        is_drawn = row.rank in drawn
        weight = row.samples / totals[row.rank] / (drawn_count if is_drawn else len(totals) - drawn_count)
        first = next((n for n, frame in enumerate(row.stack) if owner_of(frame.file) == Owner.USER), 0)
        path = [root]
        for frame in row.stack[first:]:
            path.append(path[-1].children.setdefault(frame, Flame(frame)))
        for node in path:
            node.share += weight * is_drawn
            node.usual += weight * (not is_drawn)
    return root
