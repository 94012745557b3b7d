"""Every recorded operation as a row: collectives, and sends and receives, from the recorders and the agent alike."""

import bisect
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from dbgext.protocol.messages.communication import Communication, Recorded, RecordedCall, Transfer
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.places import Stack
from dbgext.protocol.replies import Answer, Replies
from dbgext.tables.arrays import Bools, Floats, Ints
from dbgext.tables.calls import elements, in_common_words
from dbgext.tables.groups import Group, Groups, backend_of
from dbgext.tables.stacks import StackPool


class Call(NamedTuple):
    """The columns of `rows.EntryRow` that depend on the call alone."""

    group: str = ""
    backend: str = ""
    op: str = "?"
    input_sizes: list[list[int]] = []  # noqa: RUF012  Nothing changes it.
    output_sizes: list[list[int]] = []  # noqa: RUF012
    dtype: str = ""
    size: int = -1
    is_transfer: bool = False
    peer: int = -1
    tag: int = 0
    timeout: float = math.nan
    thread_id: int = 0
    stack: Stack = ()


class Issued(NamedTuple):
    """The other columns."""

    rank: int = 0
    call: int = 0
    seq: int = 0
    created: float = math.nan
    done: bool = False
    overtaken: bool = False
    root: int = -1
    waited: float = math.nan
    waiter: int = 0
    finished: float = math.nan
    votes: int = 1  # More where it stands for the entries of alike ranks too.


@dataclass
class _Columns:
    """What a recorder tells of `Issued`, for all its entries."""

    rank: Ints
    call: Ints
    seq: Ints
    created: Floats
    done: Bools
    overtaken: Bools
    root: Ints

    def only(self, keep: Bools) -> "_Columns":
        return _Columns(**{name: column[keep] for name, column in vars(self).items()})


class EntryTable:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._pool = StackPool()
        self._calls: list[Call] = []
        self._parts: list[_Columns | list[Issued]] = []

    def add_call(self, call: Call) -> int:
        self._calls.append(call)
        return len(self._calls) - 1

    def add_rows(self, rows: list[Issued]) -> None:
        if rows:
            self._parts.append(rows)

    def read(self, replies: Replies[LookReply]) -> None:
        for answer in replies.answers:
            if communication := answer.body.get("communication"):
                parts = [self._read_recorder(answer, communication, each) for each in communication["recorders"]]
                self._parts += parts
                self._read_marks(answer, communication, parts)
                self._read_transfers(answer, communication)

    def frame(self) -> pd.DataFrame:
        """In the order in which each rank issued them."""
        calls = pd.DataFrame(self._calls or [Call()], columns=Call._fields)
        calls = calls.astype({"group": object, "backend": object, "op": object, "dtype": object})
        columns = {
            name: np.concatenate([np.empty(0, type(default)), *(_column(part, name, default) for part in self._parts)])
            for name, default in Issued._field_defaults.items()
        }
        order = np.lexsort((columns["created"], columns["rank"]))
        table = pd.DataFrame({name: column[order] for name, column in columns.items()})
        return pd.concat([table, calls.take(table["call"].to_numpy()).reset_index(drop=True)], axis=1)

    def _read_recorder(self, answer: Answer[LookReply], communication: Communication, recorded: Recorded) -> _Columns:
        own_groups = self._groups.of(answer)
        stacks = [self._pool.add(frames) for frames in recorded["stacks"]]
        first_call = len(self._calls)
        for call in recorded["calls"]:
            self.add_call(_recorded_call(call, own_groups[call["group"], backend_of(call)], stacks[call["stack"]]))
        local_call = np.array(recorded["call"], dtype=int)
        part = _Columns(
            rank=np.full(len(local_call), answer.rank),
            call=local_call + first_call,
            seq=np.array(recorded["seq"], dtype=int),
            created=np.array(recorded["created_ns"], float) / 1e9,
            done=np.array(recorded["done"], bool),
            overtaken=np.zeros(len(local_call), bool),
            root=np.full(len(local_call), -1),
        )
        keep = _is_current(communication, recorded, local_call, part.created)
        is_transfer = np.array([call.is_transfer for call in self._calls[first_call:]], bool)[local_call]
        if is_transfer.any() or any(call.op == "coalesced" for call in self._calls[first_call:]):
            keep &= self._open_batches(part, recorded, is_transfer)
            self._number_transfers(part, recorded, is_transfer & keep)
        part.overtaken = _overtaken(np.array(recorded["record"], dtype=int), part.done)
        return part.only(keep)

    def _open_batches(self, part: _Columns, recorded: Recorded, is_transfer: Bools) -> Bools:
        """The entries inside a coalesced operation never retire: its closing entry has their state.

        Returns which entries stay: a batch's transfers, or else one entry for the whole batch.
        """
        calls = [self._calls[call] for call in part.call]
        numbers = list(zip((call.group for call in calls), recorded["seq"], recorded["p2p_seq"], strict=True))
        keep = np.ones(len(calls), bool)
        start = 0
        numbers.append(("", -1, -1))  # The end closes a run too.
        for index, call in enumerate([*calls, Call()]):
            if call.op == "coalesced":
                is_same = numbers[start][0] == call.group and numbers[index][2] - numbers[start][2] in (0, 1)
                inner = slice(start if is_same and numbers[index][1] - numbers[start][1] in (0, 1) else index, index)
                if is_transfer[inner].any() and (is_transfer[index] or numbers[index] == numbers[start]):
                    part.done[inner], part.created[inner] = part.done[index], part.created[index]
                    keep[index] = False
                elif is_transfer[index]:
                    keep[index] = False
                elif numbers[index] == numbers[start]:
                    part.done[inner], keep[inner] = part.done[index], False
                start = index + 1
            elif numbers[index] != numbers[start]:
                # Entries that share their numbers and have no closing entry: a dump of active entries left it out.
                if index - start > 1 and is_transfer[start:index].all() and numbers[start][2]:
                    part.done[start:index] = True
                start = index
        return keep

    def _number_transfers(self, part: _Columns, recorded: Recorded, is_transfer: Bools) -> None:
        # The recorder's own numbers mean nothing on another rank. Ours do, if no entry has been lost.
        is_whole = recorded["record"] == list(range(len(recorded["record"])))
        counts: dict[tuple[str, str, int], int] = {}
        for index in np.flatnonzero(is_transfer):
            call = self._calls[part.call[index]]
            key = call.group, call.op, call.peer
            counts[key] = counts.get(key, 0) + 1
            part.seq[index] = counts[key] if is_whole else 0

    def _read_marks(self, answer: Answer[LookReply], communication: Communication, parts: list[_Columns]) -> None:
        """Roots and monitored barriers, which the agent noted with the time of the call."""
        if not communication.get("marks"):
            return
        keys = {
            name: group for (name, _), group in sorted(self._groups.of(answer).items(), key=lambda i: i[0][1] == "gloo")
        }
        by_group: dict[str, list[tuple[float, int, int, int]]] = {}
        for number, part in enumerate(parts):
            for index, (call, created, seq) in enumerate(zip(part.call, part.created, part.seq, strict=True)):
                by_group.setdefault(self._calls[call].group.removesuffix("/gloo"), []).append(
                    (created, number, index, seq)
                )
        barriers: list[Issued] = []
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
                    barrier = self.add_call(Call(group.key, group.backend, op))
                    barriers.append(Issued(answer.rank, barrier, seq, created=start, done=bool(end)))
            elif at < len(entries) and entries[at][0] <= (end or math.inf) + 1e-6 and root is not None:
                part, index = parts[entries[at][1]], entries[at][2]
                if self._calls[part.call[index]].op == op and 0 <= root < len(group.members):
                    part.root[index] = group.members[root]
        self.add_rows(barriers)

    def _read_transfers(self, answer: Answer[LookReply], communication: Communication) -> None:
        own_groups = self._groups.of(answer)
        calls: dict[tuple[object, ...], int] = {}
        rows = []
        for transfer in communication.get("transfers", []):
            key = transfer["group"], transfer["op"], transfer["peer"], transfer["tag"], transfer["dtype"]
            if (call := calls.get((*key, *transfer["shape"]))) is None:
                timeout = communication.get("timeouts", {}).get(transfer["group"], math.nan)
                call = self.add_call(_transfer_call(transfer, own_groups[transfer["group"], "gloo"], timeout))
                calls[(*key, *transfer["shape"])] = call
            rows.append(
                Issued(
                    answer.rank,
                    call,
                    transfer["ordinal"],
                    created=transfer["created"] or math.nan,
                    done=bool(transfer["finished"]),
                    waited=transfer["waited"] or math.nan,
                    waiter=transfer["waiter"] or 0,
                    finished=transfer["finished"] or math.nan,
                )
            )
        self.add_rows(rows)


def _column(part: _Columns | list[Issued], name: str, default: float) -> Floats | Ints | Bools:
    if isinstance(part, list):
        return np.array([getattr(row, name) for row in part], type(default))
    return vars(part)[name] if name in vars(part) else np.full(len(part.rank), default)


def _recorded_call(call: RecordedCall, group: Group, stack: Stack) -> Call:
    common = in_common_words(call)
    return Call(
        group.key,
        group.backend,
        common.op,
        call["input_sizes"],
        call["output_sizes"],
        common.dtype,
        common.size,
        common.is_transfer,
        peer=group.member(common.local_peer),
        timeout=call["timeout"],
        thread_id=call["thread"],
        stack=stack,
    )


def _transfer_call(transfer: Transfer, group: Group, timeout: float) -> Call:
    is_send = transfer["op"] == "send"
    return Call(
        group.key,
        group.backend,
        transfer["op"],
        input_sizes=[transfer["shape"]] if is_send else [],
        output_sizes=[] if is_send else [transfer["shape"]],
        dtype=transfer["dtype"].removeprefix("torch."),
        size=elements([transfer["shape"]]),
        is_transfer=True,
        peer=group.member(transfer["peer"]),
        tag=transfer["tag"],
        timeout=timeout,
    )


def _is_current(communication: Communication, recorded: Recorded, local_call: Ints, created: Floats) -> Bools:
    """A job that initialises again reuses its groups' names, and the ring still holds the old groups' entries."""
    calls = recorded["calls"]
    latest = {call["group"]: call["pg_id"] for call in (calls[index] for index in _last_uses(local_call))}
    births = {group["name"]: group["created"] for group in communication.get("groups", [])}
    is_latest = np.array([latest.get(call["group"]) == call["pg_id"] for call in calls], bool)
    born: Floats = np.array([births.get(call["group"], 0) for call in calls])
    current: Bools = is_latest[local_call] & (created >= born[local_call])
    return current


def _last_uses(local_call: Ints) -> list[int]:
    return list(dict.fromkeys(local_call[::-1].tolist()))[::-1]


def _overtaken(record: Ints, done: Bools) -> Bools:
    # A gap in the record ids is a completed entry that the dump left out.
    completed_next = np.append(done[1:] | (np.diff(record) > 1), False)[: len(done)]
    return ~done & np.logical_or.accumulate(completed_next[::-1])[::-1]
