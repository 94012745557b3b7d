"""Every recorded operation as a row: collectives, and sends and receives, from the recorders and the agent alike."""

import bisect
import math
from typing import Any

import numpy as np
import pandas as pd

from dbgext.protocol.replies import Answer, Json, Replies
from dbgext.tables.calls import describe_call
from dbgext.tables.groups import Group, Groups, backend_of
from dbgext.tables.stacks import StackPool

# Columns that depend on the call alone, with the values of a call of which nothing is known.
_CALL: Json = {
    "group": "",
    "backend": "",
    "op": "?",
    "input_sizes": [],
    "output_sizes": [],
    "dtype": "",
    "size": -1,
    "is_transfer": False,
    "peer": -1,  # A global rank; -1 for a collective, and for a receive from any rank.
    "tag": 0,
    "timeout": math.nan,
    "thread_id": 0,
    "stack": (),
}
_ENTRY: Json = {
    "rank": 0,
    "call": 0,
    "seq": 0,  # A collective's position in its group. A transfer's number among those with its peer, or 0.
    "created": math.nan,
    "done": False,
    "overtaken": False,  # Pending, though something later has completed: it does not hold the rank up.
    "root": -1,
    "waited": math.nan,
    "waiter": 0,
    "finished": math.nan,
    "votes": 1,  # More where it stands for the entries of alike ranks too.
}
Columns = dict[str, Any]


class EntryTable:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._pool = StackPool()
        self._calls: list[Json] = []
        self._parts: list[Columns] = []

    def add_call(self, group: Group, **details: Any) -> int:
        self._calls.append(_CALL | {"group": group.key, "backend": group.backend} | details)
        return len(self._calls) - 1

    def add_rows(self, rows: list[Json]) -> None:
        if rows:
            self._parts.append({name: [row.get(name, default) for row in rows] for name, default in _ENTRY.items()})

    def read(self, replies: Replies) -> None:
        for answer in replies.answers:
            if communication := answer.body.get("communication"):
                parts = [self._read_recorder(answer, recorded) for recorded in communication["recorders"]]
                self._parts += parts
                self._read_marks(answer, communication, parts)
                self._read_transfers(answer, communication)

    def frame(self) -> pd.DataFrame:
        """In the order in which each rank issued them."""
        calls = pd.DataFrame(self._calls or [_CALL], columns=list(_CALL))
        calls = calls.astype({"group": object, "backend": object, "op": object, "dtype": object})
        columns = {
            name: np.concatenate(
                [np.empty(0, type(default)), *(np.asarray(p[name], type(default)) for p in self._parts)]
            )
            for name, default in _ENTRY.items()
        }
        order = np.lexsort((columns["created"], columns["rank"]))
        table = pd.DataFrame({name: column[order] for name, column in columns.items()})
        return pd.concat([table, calls.take(table["call"].to_numpy()).reset_index(drop=True)], axis=1)

    def _read_recorder(self, answer: Answer, recorded: Json) -> Columns:
        own_groups = self._groups.of(answer)
        stacks = [self._pool.add(frames) for frames in recorded["stacks"]]
        first_call = len(self._calls)
        for call in recorded["calls"]:
            group, details = own_groups[call["group"], backend_of(call)], describe_call(call)
            peer = details.pop("local_peer")
            details["peer"] = group.members[peer] if peer is not None and peer < len(group.members) else -1
            self.add_call(
                group, **details, timeout=call["timeout"], thread_id=call["thread"], stack=stacks[call["stack"]]
            )

        local_call = np.array(recorded["call"], dtype=int)
        part: Columns = {name: np.full(len(local_call), default) for name, default in _ENTRY.items()}
        part["rank"][:] = answer.rank
        part |= {"call": local_call + first_call, "seq": np.array(recorded["seq"], dtype=int)}
        part |= {"created": np.array(recorded["created_ns"], float) / 1e9, "done": np.array(recorded["done"], bool)}
        keep = _is_current(answer, recorded, local_call, part["created"])
        is_transfer = np.array([call["is_transfer"] for call in self._calls[first_call:]], bool)[local_call]
        if is_transfer.any() or any(call["op"] == "coalesced" for call in self._calls[first_call:]):
            keep &= self._open_batches(part, recorded, is_transfer)
            self._number_transfers(part, recorded, is_transfer & keep)
        part["overtaken"] = _overtaken(np.array(recorded["record"], dtype=int), part["done"])
        return {name: column[keep] for name, column in part.items()}

    def _open_batches(self, part: Columns, recorded: Json, is_transfer: Any) -> Any:
        """The entries inside a coalesced operation never retire: its closing entry has their state.

        Returns which entries stay: a batch's transfers, or else one entry for the whole batch.
        """
        calls = [self._calls[call] for call in part["call"]]
        numbers = list(zip((call["group"] for call in calls), recorded["seq"], recorded["p2p_seq"], strict=True))
        keep = np.ones(len(calls), bool)
        start = 0
        numbers.append(("", -1, -1))  # The end closes a run too.
        for index, call in enumerate([*calls, _CALL]):
            if call["op"] == "coalesced":
                is_same = numbers[start][0] == call["group"] and numbers[index][2] - numbers[start][2] in (0, 1)
                inner = slice(start if is_same and numbers[index][1] - numbers[start][1] in (0, 1) else index, index)
                if is_transfer[inner].any() and (is_transfer[index] or numbers[index] == numbers[start]):
                    part["done"][inner], part["created"][inner] = part["done"][index], part["created"][index]
                    keep[index] = False
                elif is_transfer[index]:
                    keep[index] = False
                elif numbers[index] == numbers[start]:
                    part["done"][inner], keep[inner] = part["done"][index], False
                start = index + 1
            elif numbers[index] != numbers[start]:
                # Entries that share their numbers and have no closing entry: a dump of active entries left it out.
                if index - start > 1 and is_transfer[start:index].all() and numbers[start][2]:
                    part["done"][start:index] = True
                start = index
        return keep

    def _number_transfers(self, part: Columns, recorded: Json, is_transfer: Any) -> None:
        # The recorder's own numbers mean nothing on another rank. Ours do, if no entry has been lost.
        is_whole = recorded["record"] == list(range(len(recorded["record"])))
        counts: dict[tuple[str, str, int], int] = {}
        for index in np.flatnonzero(is_transfer):
            call = self._calls[part["call"][index]]
            key = call["group"], call["op"], call["peer"]
            counts[key] = counts.get(key, 0) + 1
            part["seq"][index] = counts[key] if is_whole else 0

    def _read_marks(self, answer: Answer, communication: Json, parts: list[Columns]) -> None:
        """Roots and monitored barriers, which the agent noted with the time of the call."""
        if not communication.get("marks"):
            return
        keys = {
            name: group for (name, _), group in sorted(self._groups.of(answer).items(), key=lambda i: i[0][1] == "gloo")
        }
        by_group: dict[str, list[tuple[float, int, int, int]]] = {}
        for number, part in enumerate(parts):
            for index, (call, created, seq) in enumerate(zip(part["call"], part["created"], part["seq"], strict=True)):
                by_group.setdefault(self._calls[call]["group"].removesuffix("/gloo"), []).append(
                    (created, number, index, seq)
                )
        barriers: list[Json] = []
        following: dict[str, tuple[float, int]] = {}
        is_whole = all(recorded["record"][:1] in ([], [0]) for recorded in communication["recorders"])
        for name, op, root, start, end in communication["marks"]:
            if not (group := keys.get(name)):
                continue
            entries = by_group.get(group.key.removesuffix("/gloo"), [])
            at = bisect.bisect_left(entries, (start - 1e-6,))
            if op == "monitored_barrier":
                # It takes two numbers and leaves no entry.
                known = [(entries[at - 1][0], entries[at - 1][3] + 1)] if at else [(0.0, 1)] * is_whole
                if known := known + ([following[name]] if name in following else []):
                    seq = max(known)[1]
                    following[name] = start, seq + 2
                    call = self.add_call(group, op=op)
                    barriers.append(
                        {"rank": answer.rank, "call": call, "seq": seq, "created": start, "done": bool(end)}
                    )
            elif at < len(entries) and entries[at][0] <= (end or math.inf) + 1e-6 and root is not None:
                part, index = parts[entries[at][1]], entries[at][2]
                if self._calls[part["call"][index]]["op"] == op and 0 <= root < len(group.members):
                    part["root"][index] = group.members[root]
        self.add_rows(barriers)

    def _read_transfers(self, answer: Answer, communication: Json) -> None:
        own_groups = self._groups.of(answer)
        calls: dict[str, int] = {}
        rows = []
        for transfer in communication.get("transfers", []):
            group = own_groups[transfer["group"], "gloo"]
            key = str([transfer[name] for name in ("group", "op", "peer", "tag", "shape", "dtype")])
            if key not in calls:
                peer = transfer["peer"]
                calls[key] = self.add_call(
                    group,
                    **{"input_sizes" if transfer["op"] == "send" else "output_sizes": [transfer["shape"]]},
                    op=transfer["op"],
                    dtype=transfer["dtype"].removeprefix("torch."),
                    size=math.prod(transfer["shape"]),
                    is_transfer=True,
                    peer=group.members[peer] if peer is not None and 0 <= peer < len(group.members) else -1,
                    tag=transfer["tag"],
                    timeout=communication["timeouts"].get(transfer["group"], math.nan),
                )
            times = {name: transfer[name] for name in ("created", "waited", "waiter", "finished") if transfer[name]}
            rows.append(
                {"rank": answer.rank, "call": calls[key], "seq": transfer["ordinal"], "done": "finished" in times}
                | times
            )
        self.add_rows(rows)


def _is_current(answer: Answer, recorded: Json, local_call: Any, created: Any) -> Any:
    """A job that initialises again reuses its groups' names, and the ring still holds the old groups' entries."""
    calls = recorded["calls"]
    latest = {call["group"]: call["pg_id"] for call in (calls[index] for index in _last_uses(local_call))}
    births = {group["name"]: group["created"] for group in answer.body["communication"].get("groups", [])}
    is_latest = np.array([latest[call["group"]] == call["pg_id"] for call in calls], bool)
    return is_latest[local_call] & (created >= np.array([births.get(call["group"], 0) for call in calls])[local_call])


def _last_uses(local_call: Any) -> list[int]:
    return list(dict.fromkeys(local_call[::-1].tolist()))[::-1]


def _overtaken(record: Any, done: Any) -> Any:
    # A gap in the record ids is a completed entry that the dump left out.
    completed_next = np.append(done[1:] | (np.diff(record) > 1), False)[: len(done)]
    return ~done & np.logical_or.accumulate(completed_next[::-1])[::-1]
