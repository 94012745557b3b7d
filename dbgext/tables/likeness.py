"""Ranks that gave only a digest, and copies for them of the rows of a rank of their kind that gave detail."""

import numpy as np
import pandas as pd

from dbgext.arrays.packed import as_sorted, unpack, unpack_each
from dbgext.protocol.messages.peers import Kinds
from dbgext.protocol.ranksets import SortedRanks


def alike_ranks(likeness: Kinds) -> dict[int, SortedRanks]:
    """For each rank that gave detail, the others that it speaks for."""
    return {rank: as_sorted(unpack(others)) for rank, others in likeness.get("like", [])}


def alike_pairs(likeness: Kinds) -> pd.DataFrame:
    """Each `rank` that gave detail, with each `other` that it speaks for."""
    like = likeness.get("like", [])
    others, speakers = unpack_each([packed for _, packed in like])
    return pd.DataFrame({"rank": np.array([rank for rank, _ in like], int)[speakers], "other": others})


def with_copies(
    table: pd.DataFrame, pairs: pd.DataFrame, likeness: Kinds, wanted: pd.Series | None = None
) -> pd.DataFrame:
    """The table, and its wanted rows again for each other rank, in rank order."""
    if pairs.empty or table.empty:
        return table
    copies = (table if wanted is None else table[wanted]).merge(pairs, on="rank")
    return joined(table, _with_own_hosts(copies.assign(rank=copies["other"]), likeness))


def _with_own_hosts(table: pd.DataFrame, likeness: Kinds) -> pd.DataFrame:
    if "host" not in table:
        return table
    ranks, hosts, pids = table["rank"].tolist(), likeness.get("hosts", []), likeness.get("pids", [])
    return table.assign(
        host=pd.Series([(hosts[rank] if rank < len(hosts) else "") or "" for rank in ranks], table.index, object),
        pid=pd.Series([pids[rank] if rank < len(pids) else None for rank in ranks], table.index, object),
    )


def joined(table: pd.DataFrame, copies: pd.DataFrame) -> pd.DataFrame:
    both = pd.concat([table, copies[list(table.columns)].astype(table.dtypes)], ignore_index=True)
    return both.sort_values("rank", kind="stable", ignore_index=True)
