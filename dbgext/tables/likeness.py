"""Ranks that gave only a digest, and copies for them of the rows of a rank of their kind that gave detail."""

import numpy as np
import pandas as pd

from dbgext.arrays.packed import unpack, unpack_each
from dbgext.protocol.messages.peers import Kinds
from dbgext.protocol.replies import Body, Replies


def spoken_for(replies: Replies[Body], rank: int) -> list[int]:
    """The other ranks that this one's answer is of."""
    packed = ",".join(others for speaker, others in replies.likeness.get("like", []) if speaker == rank)
    return list(unpack(packed).tolist())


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
    return joined(table, with_own_hosts(copies.assign(rank=copies["other"]), likeness))


def with_own_hosts(table: pd.DataFrame, likeness: Kinds) -> pd.DataFrame:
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
