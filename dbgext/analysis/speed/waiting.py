"""When each rank waited for others, in transfers and in collectives. The rest of its time is its own work."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from dbgext.arrays import Floats
from dbgext.tables.look import POSITION, Look

# What shows a wait: a host that blocks, a device's own timing, or only a host that issues before its peer.
Basis: TypeAlias = Literal["host", "device", "issue"]

_MAY_BE_CUT = 100  # Of so many entries, earlier ones may have been left out.
_LINK = ["group", "sender", "receiver"]


@dataclass(frozen=True, eq=False)
class Waiting:
    basis: Basis
    transfers: pd.DataFrame  # Each with its `time`, and the op that it comes `after`. All times are on one clock.
    waits: pd.DataFrame  # `rank`, `start`, `end`, and `may_overlap` if the rank may have worked meanwhile.
    ranks: list[int]  # Those whose waits are all known,
    start: float  # from here
    end: float  # to here.

    def work(self, edges: Floats, at_most: bool = False) -> Floats:
        """The seconds of work between each two edges, with a column for each rank."""
        waits = self.waits[~self.waits["may_overlap"]] if at_most else self.waits
        start, end = (waits[name].to_numpy()[:, None] for name in ("start", "end"))
        by_wait = pd.DataFrame(np.diff(np.clip(edges, start, end)), index=waits["rank"])
        waited = by_wait.groupby(level=0).sum().reindex(self.ranks, fill_value=0.0).to_numpy()
        work: Floats = (np.diff(edges) - waited).clip(min=0).T
        return work


def read_waiting(look: Look) -> Waiting | None:
    """None unless the ranks send to each other."""
    if not look.entries["is_transfer"].any():
        return None
    entries = _on_one_clock(look)
    is_own = _is_of_training(look, entries)
    ranks = _measurable(look, entries, is_own)
    entries = entries[is_own & entries["created"].notna()]
    entries = entries.assign(after=entries.groupby("rank")["op"].shift())
    transfers = entries[entries["is_transfer"] & entries["rank"].isin(ranks)]
    if len(ranks) < 2 or transfers.empty:
        return None
    basis: Basis
    if not transfers["on_device"].any():
        basis, waits = "host", _of_hosts(entries)
    elif (is_timed := entries["is_timed"] & entries["duration"].notna())[transfers.index].mean() > 0.5:
        basis, waits = "device", _of_devices(entries[is_timed])
        transfers = transfers[is_timed[transfers.index]]
    else:
        basis, waits = "issue", _of_issues(entries)
    transfers = transfers.assign(time=transfers["finished" if basis == "device" else "created"]).dropna(subset="time")
    rings = entries.groupby(["rank", entries["is_transfer"] & ~entries["on_device"]])["created"].agg(["min", "size"])
    start = max([entries["created"].min(), *rings.loc[rings["size"] >= _MAY_BE_CUT, "min"]])
    # A device's wait is known only once it has ended.
    end = waits.groupby("rank")["end"].max().min() if basis == "device" else entries["now"].min()
    return Waiting(basis, transfers, waits[waits["end"] > waits["start"]], ranks, start, end)


def _on_one_clock(look: Look) -> pd.DataFrame:
    ranks, entries = look.ranks.drop_duplicates("rank").set_index("rank"), look.entries
    offset = entries["rank"].map(ranks["clock_offset"])
    times = {name: entries[name] - offset for name in ("created", "waited", "finished")}
    return entries.assign(**times, now=entries["rank"].map(ranks["time"]) - offset)


def _is_of_training(look: Look, entries: pd.DataFrame) -> pd.Series:
    """A listener or a heartbeat on another thread waits all the time, and costs nothing."""
    main = entries["rank"].map({rank: thread.thread_id for rank, thread in look.main_thread.items()})
    thread = entries["waiter"].where(entries["is_transfer"], entries["thread_id"])
    return entries["on_device"] | main.isna() | (thread == 0) | (thread == main)


def _measurable(look: Look, entries: pd.DataFrame, is_own: pd.Series) -> list[int]:
    """A wait for a rank that was not asked, or for a thread that does the transfers, would pass for work."""
    seen = {rank for rank, row in look.rank.items() if row.has_record and row.like == rank}
    partly_seen = [key for key in entries["group"].unique() if not seen.issuperset(look.group[key].members)]
    is_blind = np.where(entries["is_transfer"], ~is_own & entries["done"], is_own & entries["group"].isin(partly_seen))
    return sorted(seen.intersection(entries.loc[is_own, "rank"]).difference(entries.loc[is_blind, "rank"]))


def _of_hosts(entries: pd.DataFrame) -> pd.DataFrame:
    transfers = entries[entries["is_transfer"] & entries["waited"].notna()]
    in_transfers = _waits(transfers, transfers["waited"], transfers["finished"].fillna(transfers["now"]))
    collectives = entries[~entries["is_transfer"]]
    went_on = entries.groupby("rank")["created"].shift(-1).fillna(np.inf)[collectives.index]
    released = _released(collectives)
    of_root = collectives["created"].where(collectives["rank"] == collectives["root"])
    root_came = of_root.groupby([collectives[name] for name in POSITION]).transform("max")
    # A rank that went on before the last one came has waited for the root alone, or not at all.
    end = released.where(released <= went_on, root_came.where(root_came <= went_on))
    return _disjoint(pd.concat([in_transfers, _waits(collectives, collectives["created"], end)]))


def _of_devices(entries: pd.DataFrame) -> pd.DataFrame:
    """A batch counts once. What a device receives it needs, but it computes on beside a send or a collective."""
    entries = entries.assign(may_overlap=entries["op"] != "recv").sort_values("may_overlap", kind="stable")
    batches = entries.drop_duplicates(["rank", "created", "duration"])
    waits = _waits(batches, batches["finished"] - batches["duration"], batches["finished"])
    return waits.assign(may_overlap=batches["may_overlap"])


def _of_issues(entries: pd.DataFrame) -> pd.DataFrame:
    """From when a host issued an operation until the other end did."""
    transfers = entries[entries["is_transfer"] & (entries["seq"] > 0)]
    is_send = transfers["op"] == "send"
    transfers = transfers.assign(
        sender=transfers["rank"].where(is_send, transfers["peer"]),
        receiver=transfers["peer"].where(is_send, transfers["rank"]),
    )
    ends = transfers.groupby([*_LINK, "seq"])["created"]
    is_unmet = (ends.transform("size") == 1) & ~transfers["done"]
    met = ends.transform("max").mask(is_unmet, transfers["now"])
    collectives = entries[~entries["is_transfer"]]
    in_collectives = _waits(collectives, collectives["created"], _released(collectives))
    return _disjoint(pd.concat([_waits(transfers, transfers["created"], met), in_collectives]))


def _released(collectives: pd.DataFrame) -> pd.Series:
    last_came = collectives.groupby(POSITION)["created"].transform("max")
    return last_came.where(collectives["done"], collectives["now"])


def _waits(entries: pd.DataFrame, start: pd.Series, end: pd.Series) -> pd.DataFrame:
    return pd.DataFrame({"rank": entries["rank"], "start": start, "end": end, "may_overlap": False}).dropna()


def _disjoint(waits: pd.DataFrame) -> pd.DataFrame:
    waits = waits.sort_values(["rank", "start"], ignore_index=True)
    covered = waits.groupby("rank")["end"].cummax().groupby(waits["rank"]).shift()
    return waits.assign(start=np.fmax(waits["start"], covered))
