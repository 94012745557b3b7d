"""Operations whose completion no record shows. One that cannot have completed is pending.

That is so if a member has not issued it, if the members disagree on it, or if nobody has issued its other end.
"""

import pandas as pd

from dbgext.tables.calls import OTHER_END, PARTIAL_OPS, UNKNOWN_PARTS
from dbgext.tables.look import POSITION


def settled(
    entries: pd.DataFrame, issued_by_all: dict[str, int], transfer_counts: pd.DataFrame, seen: set[int]
) -> pd.DataFrame:
    """`issued_by_all` has, for each group, the last collective that all its members among the `seen` ranks issued."""
    is_unsure = ~entries["is_sure"]
    if not is_unsure.any():
        return entries
    collectives = entries[~entries["is_transfer"]]
    pending = _lacking_a_member(collectives, issued_by_all) | _disputed(collectives) | _pending_on_a_peer(collectives)
    unmatched = _unmatched(entries[entries["is_transfer"] & is_unsure], transfer_counts, seen)
    is_pending = is_unsure & entries.index.isin(collectives.index[pending].union(unmatched))
    return entries.assign(done=entries["done"] & ~is_pending)


def _lacking_a_member(collectives: pd.DataFrame, issued_by_all: dict[str, int]) -> pd.Series:
    ahead = collectives["seq"] - collectives["group"].map(issued_by_all).astype(float)
    # A host cannot be further ahead than one collective, unless the other's dump is older.
    on_host = (ahead == 1) & ~collectives["op"].isin(PARTIAL_OPS)
    return (ahead > 0).where(collectives["on_device"], on_host)


def _disputed(collectives: pd.DataFrame) -> pd.Series:
    """Ranks on a host may get over a mismatch, so there it counts only as the last act of all."""
    position = collectives.groupby(POSITION, sort=False).ngroup()
    differs = pd.Series(False, index=collectives.index)
    for name, unknown in UNKNOWN_PARTS.items():
        differs |= collectives[name].where(collectives[name] != unknown).groupby(position).transform("nunique") > 1
    return differs & (~collectives["is_sure"]).groupby(position).transform("all")


def _pending_on_a_peer(collectives: pd.DataFrame) -> pd.Series:
    is_pending = collectives["on_device"] & ~collectives["done"]
    return is_pending.groupby([collectives["group"], collectives["seq"]]).transform("any")


def _unmatched(transfers: pd.DataFrame, counts: pd.DataFrame, seen: set[int]) -> pd.Index:
    posted = {(rank, group, op, peer): count for rank, group, op, peer, count in counts.itertuples(index=False)}
    columns = (transfers[name].tolist() for name in ("rank", "group", "op", "peer", "seq"))
    is_unmatched = [
        peer in seen and seq > posted.get((peer, group, OTHER_END.get(op), rank), 0)
        for rank, group, op, peer, seq in zip(*columns, strict=True)
    ]
    return transfers.index[is_unmatched]
