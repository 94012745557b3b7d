"""A job's ranks by host and state, few enough to click on: in a large job, only the odd ones stand alone."""

from dataclasses import dataclass

import pandas as pd

from dbgext.analysis.explain.judgement import Judgement
from dbgext.protocol.ranksets import format_ranks
from dbgext.protocol.text import one_line
from dbgext.tables.rows import (
    ListedRank,
    rows,
)

_MOST_ODD_RANKS = 24
# So that colour is never the only cue.
_SIGNS = {"culprit": "▶", "suspect": "▷", "waiting": "○", "running": "", "paused": "‖"}


@dataclass
class Tile:
    rank: int  # The first, if it stands for several.
    count: int
    label: str
    role: str  # culprit, suspect, waiting, running, paused, or down for any other state of the process
    sign: str
    detail: str


@dataclass
class HostRow:
    label: str
    tiles: list[Tile]


def roster(ranks: pd.DataFrame, judgement: Judgement | None, most: int) -> list[HostRow]:
    """`ranks` is the frame of the verb of that name."""
    is_faulty = judgement is not None and judgement.state in ("hung", "slow", "diverged")
    waiting = [rank for arrow in judgement.arrows for rank in arrow.waiters] if judgement else []
    role = ranks["state"].where(ranks["state"].isin(("running", "paused")), "down")
    role = role.mask((role == "running") & ranks["rank"].isin(waiting), "waiting")
    role = role.mask(ranks["rank"].isin(judgement.suspects if judgement else []), "suspect")
    role = role.mask(ranks["rank"].isin(judgement.culprits if judgement and is_faulty else []), "culprit")
    table = ranks.assign(role=role, host=ranks["host"].replace("", "no host"))
    alone = table
    if len(table) > most:
        shared_by = role.map(role.value_counts()).mask(role == "culprit", 0)
        alone = table.loc[shared_by[shared_by < len(table) / 2].sort_values(kind="stable").index[:_MOST_ODD_RANKS]]
    found = [
        HostRow(one_line(str(host), 40), [_tile(own.loc[[index]]) for index in own.sort_values("rank").index])
        for host, own in alone.groupby("host", sort=False)
    ]
    for _, alike in table.drop(alone.index).groupby(["role", "state"]):
        hosts = alike["host"].nunique()
        found.append(HostRow(f"{hosts:,} hosts" if hosts > 1 else one_line(alike["host"].iloc[0], 40), [_tile(alike)]))
    return found


def _tile(alike: pd.DataFrame) -> Tile:
    (first,) = rows(alike.head(1), ListedRank)
    state = first.state.replace("gil_held", "GIL held")
    role = alike["role"].iloc[0]
    words = [role] * (role in ("culprit", "suspect", "waiting")) + [state] * (state != "running")
    at = f" at {first.at}" if first.at and alike["at"].nunique() == 1 else ""
    detail = one_line((", ".join(words) or state) + at, 120)
    label = format_ranks(alike["rank"].tolist(), most=3)
    return Tile(int(first.rank), len(alike), label, role, _SIGNS.get(role, "!"), detail)
