"""How far each rank has got in each group: from its entries, and from its counters where the ring has lost them."""

import math
from collections.abc import Iterator

import pandas as pd

from dbgext.protocol.messages.communication import Recorded
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.replies import Answer, Replies
from dbgext.tables.backends import HOST_BACKEND, hook
from dbgext.tables.groups import Group, Groups, backend_of, counts_by_backend, two_runs
from dbgext.tables.rows import (
    CreationRow,
    TransferCountRow,
)

_CLOCK_SLACK_S = 300.0
Counter = tuple[int, int]  # Enqueued and completed.


def progress_table(
    replies: Replies[LookReply], groups: Groups, entries: pd.DataFrame
) -> tuple[pd.DataFrame, list[tuple[int, Group, int]]]:
    """The last collective that each rank issued in each of its groups, and the pending ones that only counters show."""
    collectives = entries[~entries["is_transfer"]]
    last: dict[tuple[int, str], int] = collectives.groupby(["rank", "group"])["seq"].max().to_dict()  # type: ignore[assignment]
    pending = collectives[~collectives["done"]]
    first_pending = pending.groupby("group")["seq"].min().to_dict()
    shows_pending = set(zip(pending["rank"], pending["group"], strict=True))

    counters: dict[Group, dict[int, Counter]] = {}
    counts_transfers: set[Group] = set()
    for answer in replies.answers:
        for group, counter, is_mixed in _counters(answer, groups):
            counters.setdefault(group, {})[answer.rank] = counter
            if is_mixed:
                counts_transfers.add(group)

    unrecorded = []
    for group, by_rank in counters.items():
        # Nobody completes what a member has not issued, so such counters count something else as well.
        is_apart = max(done for _, done in by_rank.values()) > min(issued for issued, _ in by_rank.values())
        has_entries = any((rank, group.key) in last for rank in by_rank)
        is_exact = group not in counts_transfers and (has_entries or not is_apart)
        reach = max((by_rank[rank][0] for rank in by_rank if (rank, group.key) in shows_pending), default=math.inf)
        for rank, (issued, completed) in by_rank.items():
            seen = last.get((rank, group.key))
            if is_exact and (completed <= reach or seen == issued):
                last[rank, group.key] = max(issued, seen or 0)
                if completed < issued and (rank, group.key) not in shows_pending and (seen or 0) < issued:
                    unrecorded.append((rank, group, max(completed, seen or 0) + 1))
            elif seen is None:  # An upper bound. What a peer still waits in, this rank would have on record.
                last[rank, group.key] = min(issued, first_pending.get(group.key, issued + 1) - 1)
    rows = [(rank, group, seq) for (rank, group), seq in last.items()]
    return pd.DataFrame(rows, columns=["rank", "group", "last_seq"]).astype({"rank": int, "last_seq": int}), unrecorded


def issued_by_all(progress: pd.DataFrame, groups: pd.DataFrame, seen: set[int]) -> dict[str, int]:
    """For each group, the last collective that all its members among the `seen` ranks have issued."""
    by_group = progress.groupby("group")["last_seq"].agg(["min", "size"])
    lowest, counted = by_group["min"].to_dict(), by_group["size"].to_dict()
    return {
        key: lowest[key] if counted[key] >= len(seen.intersection(members)) else 0
        for key, members in zip(groups["group"], groups["members"], strict=True)
        if key in lowest
    }


def unrecorded_on_device(
    progress: pd.DataFrame, entries: pd.DataFrame, common: dict[str, int], on_device: set[str]
) -> pd.DataFrame:
    """The `rank`, `group` and `seq` of collectives that a counter has and no recorder, and that cannot have completed.

    NCCL counts a group's first collective, then blocks until all members have come, and only then records it.
    """
    collectives = entries[~entries["is_transfer"]]
    table = progress[progress["group"].isin(on_device)]
    table = table.join(collectives.groupby(["rank", "group"])["seq"].max().rename("recorded"), on=["rank", "group"])
    is_unrecorded = table["recorded"].fillna(0) < table["last_seq"]
    waits_here = pd.MultiIndex.from_frame(collectives.loc[~collectives["done"], ["rank", "group"]])
    table = table[is_unrecorded & ~pd.MultiIndex.from_frame(table[["rank", "group"]]).isin(waits_here)]
    first_lacking = table["group"].map(common).astype(int) + 1
    # A peer that has recorded the first collective may have finished setting up sooner.
    pending = collectives.loc[~collectives["done"] & (collectives["seq"] == 1), "group"]
    is_setting_up = (table["last_seq"] == 1) & table["group"].isin(pending)
    table = table.assign(
        seq=first_lacking.clip(lower=table["recorded"].fillna(0) + 1).mask(is_setting_up, 1).astype(int)
    )
    return table.loc[table["seq"] <= table["last_seq"], ["rank", "group", "seq"]]


def _counters(answer: Answer[LookReply], groups: Groups) -> Iterator[tuple[Group, Counter, bool]]:
    """Each group's counters on this rank, and whether they count sends and receives too."""
    communication, own = answer.body.get("communication"), groups.of(answer)
    if not communication:
        return
    if "groups" in communication:
        # torch's hook does not number by the group's counter.
        inexact = {HOST_BACKEND, *communication.get("hooked", [])}
        hooked = {call["group"] for each in communication["recorders"] for call in each["calls"] if hook.wrote(call)}
        for live in communication["groups"]:
            for backend, issued in counts_by_backend(live).items():
                if group := own.get((live["name"], backend)):
                    yield group, (issued, issued), backend in inexact or live["name"] in hooked
        return
    for recorded in communication["recorders"]:
        with_transfers = {
            recorded["calls"][c]["pg_id"] for c, n in zip(recorded["call"], recorded["p2p_seq"], strict=True) if n
        }
        for pg_id, group in _groups_by_id(recorded, own).items():
            issued, completed = recorded["pg_status"].get(pg_id, (0, 0))
            yield group, (max(issued, 0), max(completed, 0)), group.backend == "gloo" or pg_id in with_transfers


def _groups_by_id(recorded: Recorded, own: dict[tuple[str, str], Group]) -> dict[str, Group]:
    """pg_status is keyed by ids that only this rank knows. Its entries tell them; else both count up together."""
    latest = {call["group"]: call for call in map(recorded["calls"].__getitem__, recorded["call"])}
    found = {call["pg_id"]: own[name, backend_of(call)] for name, call in latest.items()}
    by_name = {name: group for (name, _), group in own.items()}
    if all(text.isdecimal() for text in (*by_name, *recorded["pg_status"])) and len(by_name) == len(
        recorded["pg_status"]
    ):
        paired = dict(
            zip(sorted(recorded["pg_status"], key=int), map(by_name.__getitem__, sorted(by_name, key=int)), strict=True)
        )
        if all(paired.get(pg_id) is group for pg_id, group in found.items()):
            return paired
    if "0" in by_name and "0" not in found and by_name["0"] not in found.values():
        found["0"] = by_name["0"]
    return found


def transfer_count_table(replies: Replies[LookReply], groups: Groups, entries: pd.DataFrame) -> pd.DataFrame:
    """How many sends or receives each rank has posted to each peer, where that is known."""
    transfers = entries[entries["is_transfer"] & (entries["seq"] > 0)]
    counts: dict[tuple[object, ...], int] = transfers.groupby(["rank", "group", "op", "peer"])["seq"].max().to_dict()  # type: ignore[assignment]
    for answer in replies.answers:
        communication = answer.body.get("communication")
        for name, op, peer, count in communication.get("transfer_counts", []) if communication else []:
            if (group := groups.of(answer).get((name, "gloo"))) and group.member(peer) >= 0:
                counts[answer.rank, group.key, op, group.member(peer)] = count
    return pd.DataFrame([(*key, count) for key, count in counts.items()], columns=TransferCountRow._fields)


def creation_table(replies: Replies[LookReply], groups: Groups) -> pd.DataFrame:
    """Each rank's calls of new_group, for groups that it is no member of too."""
    rows = [
        CreationRow(
            answer.rank,
            c["name"],
            c["desc"],
            groups.members_from(c["members"]),
            groups.members_from(c.get("needs", c["members"])),
            c["started"],
            bool(c["finished"]),
            math.nan if c["timeout"] is None else c["timeout"],
        )
        for answer in replies.answers
        if (communication := answer.body.get("communication"))
        for c in communication.get("creations", [])
    ]
    table = pd.DataFrame(rows, columns=CreationRow._fields)
    return table.astype({"rank": int, "done": bool, "timeout": float})


def check_one_run(replies: Replies[LookReply], entries: pd.DataFrame) -> None:
    """Refuse dumps of which some were left by an earlier run."""
    paths = {answer.rank: answer.body["status"].get("path") for answer in replies.answers}
    timed = entries[~entries["is_transfer"] & (entries["created"] > 0)]
    if not any(paths.values()) or timed.empty:
        return
    newest = timed.groupby(["group", "rank"]).tail(1).sort_values("created")
    earliest = newest.groupby("group").head(1).set_index("group")
    # Within one run, what comes more than a timeout after a member's last collective can only be a later one, pending.
    later = timed[timed["created"] > timed["group"].map(earliest["created"] + earliest["timeout"] + _CLOCK_SLACK_S)]
    impossible = later[later["done"] | (later["seq"] <= later["group"].map(earliest["seq"]))]
    if not impossible.empty:
        group, rank = impossible.iloc[0][["group", "rank"]]
        raise two_runs(paths[earliest["rank"][group]], paths[rank], "they were written at different times")
