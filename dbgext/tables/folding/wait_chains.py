"""Telling ranks apart by all that they wait for, directly or through others.

Without that, stages that each wait for the one before would fold into one that waits for itself.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from dbgext.arrays import Bools, Hashes, Ints, mix


class Edges(NamedTuple):
    """From a rank to a group or a peer that it waits for, and from a group to each member that has not come."""

    starts: Ints
    ends: Ints
    marks: Ints  # Which of its start's waits it is.

    def only(self, keep: Bools) -> "Edges":
        return Edges(*(column[keep] for column in self))


def refined(colours: Hashes, parts: list[Edges]) -> Hashes:
    """Nodes keep one colour only if their edges lead to the same colours. `colours` is changed."""
    is_awaited = np.zeros(len(colours), bool)
    for part in parts:
        is_awaited[part.ends] = True
    # Nobody waits for most ranks, so they need no part in the rounds.
    inner = [part.only(is_awaited[part.starts]) for part in parts]
    if inner:
        nodes = np.flatnonzero(is_awaited)
        numbers = np.cumsum(is_awaited) - 1
        starts, ends, marks = map(np.concatenate, zip(*inner, strict=True))
        colours[nodes] = _until_stable(colours[nodes], Edges(numbers[starts], numbers[ends], marks))
    for part in parts:
        starts, ends, marks = part.only(~is_awaited[part.starts])
        colours[starts] = mix(colours[starts], mix(colours[ends], marks))
    return colours


def _until_stable(colours: Hashes, edges: Edges) -> Hashes:
    # A rank that waits for a deadlock can look just like one that is in it.
    colours = mix(colours, _is_on_or_under_a_cycle(len(colours), edges))
    count = 0
    while count < (count := len(pd.unique(colours))):
        seen = mix(colours[edges.ends], edges.marks)
        is_new = ~pd.Series(mix(seen, edges.starts)).duplicated().to_numpy()
        sums = np.zeros_like(colours)
        np.add.at(sums, edges.starts[is_new], seen[is_new])
        colours = mix(colours, sums)
    return colours


def _is_on_or_under_a_cycle(count: int, edges: Edges) -> Bools:
    while True:
        is_awaited = np.zeros(count, bool)
        is_awaited[edges.ends] = True
        if (keep := is_awaited[edges.starts]).all():
            return is_awaited
        edges = edges.only(keep)
