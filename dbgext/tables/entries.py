"""Every recorded operation as a row: collectives, and sends and receives, from the recorders and the agent alike."""

import bisect
import math

import numpy as np
import pandas as pd

from dbgext.arrays import Bools, Floats, Ints
from dbgext.protocol.messages.communication import Communication, Recorded, RecordedCall
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.places import Stack
from dbgext.protocol.recorder import CLOCK_TICK_S
from dbgext.protocol.replies import Answer, Replies
from dbgext.tables import backends, transfers
from dbgext.tables.backends import hook
from dbgext.tables.calls import elements, in_common_words
from dbgext.tables.columns import Call, Columns, Issued
from dbgext.tables.groups import Group, Groups, backend_of
from dbgext.tables.stacks import StackPool


class EntryTable:
    def __init__(self, groups: Groups, is_live: bool) -> None:
        self._groups, self._is_live = groups, is_live
        self._pool = StackPool()
        self._calls: list[Call] = []
        self._parts: list[Columns | list[Issued]] = []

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
                self._read_splits(answer, communication, parts)
                own_groups = self._groups.of(answer)
                self.add_rows(transfers.on_host(answer.rank, communication, own_groups, self.add_call))
                latest = transfers.latest_on_device(communication, own_groups)
                for call, row in transfers.number(answer.rank, parts, self._calls, latest):
                    self.add_rows([row._replace(call=self.add_call(call))])

    def frame(self) -> pd.DataFrame:
        """In the order in which each rank issued them."""
        calls = pd.DataFrame(self._calls or [Call()], columns=Call._fields)
        calls = calls.astype({"group": object, "backend": object, "op": object, "dtype": object})
        calls["named_peer"] = calls["peer"]
        calls["on_device"] = calls["backend"] != backends.HOST_BACKEND
        columns = {
            name: np.concatenate([np.empty(0, type(default)), *(_column(part, name, default) for part in self._parts)])
            for name, default in Issued._field_defaults.items()
        }
        order = np.lexsort((columns["created"], columns["rank"]))
        table = pd.DataFrame({name: column[order] for name, column in columns.items()})
        return pd.concat([table, calls.take(table["call"].to_numpy()).reset_index(drop=True)], axis=1)

    def _read_recorder(self, answer: Answer[LookReply], communication: Communication, recorded: Recorded) -> Columns:
        own_groups = self._groups.of(answer)
        stacks = [self._pool.add(frames) for frames in recorded["stacks"]]
        first_call = len(self._calls)
        timeouts = communication.get("timeouts", {})
        for call in recorded["calls"]:
            group = own_groups[call["group"], backend_of(call)]
            self.add_call(_recorded_call(call, group, stacks[call["stack"]], timeouts))
        local_call, count = np.array(recorded["call"], dtype=int), len(recorded["call"])
        part = Columns(
            rank=np.full(count, answer.rank),
            call=local_call + first_call,
            seq=np.array(recorded["seq"], dtype=int),
            created=np.array(recorded["created_ns"], float) / 1e9,
            done=np.array(recorded["done"], bool),
            is_sure=np.ones(count, bool),
            overtaken=np.zeros(count, bool),
            is_timed=np.zeros(count, bool),
            started=np.zeros(count, bool),
            duration=np.full(count, math.nan),
            root=np.full(count, -1),
            finished=np.full(count, math.nan),
        )
        keep = _is_current(communication, recorded, local_call, part.created)
        keep &= backends.adapt(part, recorded, self._calls[first_call:], self._is_live)
        part.overtaken = _overtaken(np.array(recorded["record"], dtype=int), part.done, part.is_sure)
        transfers.number_from_start(part, recorded, self._calls, keep)
        return part.only(keep)

    def _read_splits(self, answer: Answer[LookReply], communication: Communication, parts: list[Columns]) -> None:
        """Each belongs to the first all_to_all that was recorded after the agent noted it."""
        if not (noted := communication.get("splits")):
            return
        exchanges = sorted(
            (part.created[index], number, index)
            for number, part in enumerate(parts)
            for index, call in enumerate(part.call)
            if self._calls[call].op == "all_to_all"
        )
        names = {group.key: name for (name, _), group in self._groups.of(answer).items()}
        ends = [splits["began"] for splits in noted[1:]] + [math.inf]
        for splits, end in zip(noted, ends, strict=True):
            at = bisect.bisect_left(exchanges, (splits["began"] - CLOCK_TICK_S,))
            for created, number, index in exchanges[at : at + 1]:
                call = self._calls[parts[number].call[index]]
                fits = (sum(splits["sends"]), sum(splits["receives"])) == (
                    elements(call.input_sizes),
                    elements(call.output_sizes),
                )
                if created < end and names[call.group] == splits["group"] and fits:
                    call = call._replace(sends=tuple(splits["sends"]), receives=tuple(splits["receives"]))
                    parts[number].call[index] = self.add_call(call)

    def _read_marks(self, answer: Answer[LookReply], communication: Communication, parts: list[Columns]) -> None:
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
            at = bisect.bisect_left(entries, (start - CLOCK_TICK_S,))
            if op == "monitored_barrier":
                # It takes two numbers and leaves no entry.
                known = [(entries[at - 1][0], entries[at - 1][3] + 1)] if at else [(0.0, 1)] * is_whole
                if known := known + ([following[name]] if name in following else []):
                    seq = max(known)[1]
                    following[name] = start, seq + 2
                    barrier = self.add_call(Call(group.key, group.backend, op))
                    barriers.append(Issued(answer.rank, barrier, seq, created=start, done=bool(end)))
            elif at < len(entries) and entries[at][0] <= (end or math.inf) + CLOCK_TICK_S and root is not None:
                part, index = parts[entries[at][1]], entries[at][2]
                if self._calls[part.call[index]].op == op and 0 <= root < len(group.members):
                    part.root[index] = group.members[root]
        self.add_rows(barriers)


def _column(part: Columns | list[Issued], name: str, default: float) -> Floats | Ints | Bools:
    if isinstance(part, list):
        return np.array([getattr(row, name) for row in part], type(default))
    return vars(part)[name] if name in vars(part) else np.full(len(part.rank), default)


def _recorded_call(call: RecordedCall, group: Group, stack: Stack, timeouts: dict[str, float]) -> Call:
    common = in_common_words(call)
    is_split = common.op == "all_to_all" and len(call["input_sizes"]) == len(call["output_sizes"]) > 1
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
        timeout=timeouts.get(call["group"], math.nan) if hook.wrote(call) else call["timeout"],
        thread_id=call["thread"],
        stack=stack,
        sends=tuple(elements([shape]) for shape in call["input_sizes"]) if is_split else (),
        receives=tuple(elements([shape]) for shape in call["output_sizes"]) if is_split else (),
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


def _overtaken(record: Ints, done: Bools, is_sure: Bools) -> Bools:
    # A gap in the record ids is a completed entry that the dump left out.
    completed_next = np.append((done & is_sure)[1:] | (np.diff(record) > 1), False)[: len(done)]
    return ~done & np.logical_or.accumulate(completed_next[::-1])[::-1]
