"""When each rank came to each collective.

A host that runs an operation comes to it when it issues it. A host that only queues it may be steps ahead of its
device, so there the device's own timing counts, and without that only what was issued into an empty queue.
"""

import pandas as pd

from dbgext.tables.calls import PARTIAL_OPS
from dbgext.tables.look import POSITION, Look

_WATCHDOG_S = 0.15  # NCCL's watchdog sees a completion up to this late.
_ENDS_APART = [op for op in PARTIAL_OPS if op != "all_to_all"]


def arrivals(look: Look) -> pd.DataFrame:
    """The collectives that all members have entered, with each rank's `lag` behind the typical rank, in seconds.

    `own` is the part of the lag that a rank spent by itself, and not waiting in an earlier operation. `by_host` says
    that its host was what came late.
    """
    offsets = look.ranks.drop_duplicates("rank").set_index("rank")["clock_offset"]
    entries = look.entries.assign(offset=look.entries["rank"].map(offsets))
    table = _of_hosts(look, entries)
    if not table["on_device"].any():
        return table.assign(by_host=True)
    is_starved = _found_queue_empty(entries).reindex(table.index)
    table = table.assign(by_host=is_starved, own=table["own"].where(is_starved, 0.0))
    is_timed = table["is_timed"].groupby(table["position"]).transform("all")
    if not is_timed.any():
        return table
    return pd.concat([table[~is_timed], _of_devices(table[is_timed], entries)]).sort_index()


def _of_hosts(look: Look, entries: pd.DataFrame) -> pd.DataFrame:
    entries = entries.assign(time=entries["created"] - entries["offset"])
    in_transfers = (entries["finished"] - entries["waited"]).fillna(0.0)
    table = entries.assign(in_transfers=in_transfers.groupby(entries["rank"]).cumsum())
    table = table[~table["is_transfer"] & table["time"].notna()]
    position = table.groupby(POSITION, sort=False).ngroup()
    released = table["time"].groupby(position).transform("max")
    by_rank = table["rank"]
    busy = table["time"] - released.groupby(by_rank).shift() - table["in_transfers"].groupby(by_rank).diff()
    busy = busy.clip(lower=0)
    lag = table["time"] - _early_quantile(table["time"], position)
    own = (busy - _early_quantile(busy, position)).clip(upper=lag).clip(lower=0).fillna(0.0)
    # The ranks of a slow host are on time for each other. It shows in a wider group, summed over the stretches between.
    by_group = [by_rank, table["group"]]
    worked = busy.fillna(0.0).groupby(by_rank).cumsum().groupby(by_group).diff()
    charged = own.groupby(by_rank).cumsum().groupby(by_group).diff()
    own += ((worked - _early_quantile(worked, position)).clip(upper=lag) - charged).clip(lower=0).fillna(0.0)
    unasked = set(look.ranks.loc[look.ranks["state"] == "moving", "rank"])  # Of a large job, a sample is compared.
    sizes = {key: len(set(look.group[key].members) - unasked) for key in table["group"].unique()}
    is_whole = position.groupby(position).transform("size") == table["group"].map(sizes)
    return table.assign(lag=lag.clip(lower=0), own=own, position=position)[is_whole]


def _early_quantile(values: pd.Series, position: pd.Series) -> pd.Series:
    # Below the median, so that half of the ranks, such as one host of two, can be the late ones.
    return position.map(values.groupby(position).quantile(0.4, interpolation="lower"))


def _found_queue_empty(entries: pd.DataFrame) -> pd.Series:
    """Whether the rank's device had ended the operation before, so that a late host can have kept it waiting."""
    before = entries.groupby("rank")[["finished", "done"]].shift()
    was_busy = (before["finished"] > entries["created"] + _WATCHDOG_S) | before["done"].eq(False)
    return ~(was_busy & entries["on_device"])


def _of_devices(table: pd.DataFrame, entries: pd.DataFrame) -> pd.DataFrame:
    """All devices end a collective together, so the one that spent least time in it came last. That needs no clock."""
    is_known = table["duration"].notna().groupby(table["position"]).transform("all")
    table = table[is_known & ~table["op"].isin(_ENDS_APART)]
    position = table["position"]
    ended = (table["finished"] - table["offset"]).groupby(position).transform("min")
    lag = (-table["duration"] - _early_quantile(-table["duration"], position)).clip(lower=0)
    spent = entries["duration"].fillna(0.0).groupby(entries["rank"]).cumsum().reindex(table.index)
    in_other_groups = spent.groupby([table["rank"], table["group"]]).diff().fillna(spent) - table["duration"]
    held_up = (in_other_groups - _early_quantile(in_other_groups, position)).clip(lower=0)
    own = (lag - held_up).clip(lower=0)
    # One delay shows in each of a rank's groups in turn, so only the worst of them counts.
    by_group = own.groupby([table["rank"], table["group"]]).transform("sum")
    worst = table["group"][by_group.groupby(table["rank"]).transform("idxmax")].to_numpy()
    return table.assign(
        time=(ended - table["duration"]).fillna(table["time"]),
        lag=lag,
        own=own.where(table["group"] == worst, 0.0),
        by_host=table["by_host"] & (table["lag"] >= lag / 2),
    )
