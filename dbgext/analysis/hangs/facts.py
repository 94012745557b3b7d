"""Step 1: what is known of each rank, and how well. "Not seen" differs from "seen not to be so"."""

import math
from enum import IntEnum
from functools import cached_property

import pandas as pd

from dbgext.analysis.endings.exceptions import raised_in_communication
from dbgext.analysis.stances import Stance, called_on, stance_of
from dbgext.protocol.messages.stacks import OutsideWait
from dbgext.tables.calls import PARTIAL_OPS
from dbgext.tables.devices import Devices
from dbgext.tables.look import Look
from dbgext.tables.rows import Error, RankRow

STILL_S = 1.0  # Two heartbeats. Whatever has moved within this time is not standing still.
_OVERLAP_S = 0.2  # A thread may end an operation this long after another has got stuck, by chance.


class Strength(IntEnum):
    """How sure it is that an actor needs what it is said to wait for."""

    LOOSE = 0  # It is pending, and may or may not be needed now.
    LIKELY = 1  # It is the first thing that the actor needs, if it needs anything.
    CERTAIN = 2  # The actor is seen inside the wait.


class Facts:
    def __init__(self, look: Look, devices: Devices) -> None:
        self.look, self.devices = look, devices
        self.uses_gpus = bool(look.groups["on_device"].any() or look.ranks["has_cuda"].any())
        # Without an agent, a thread that spins as it waits for its GPU wakes as often as one that works.
        self.only_stacks_show_progress = self.uses_gpus and bool(look.ranks["attached"].any())

    def stance(self, rank: int) -> Stance:
        return stance_of(self.look.training_thread.get(rank))

    def is_training(self, rank: int) -> bool:
        """Of a rank that gave no detail, since its sidecar has seen its training move."""
        row = self.look.rank[rank]
        return row.state == "moving" and row.idle < STILL_S

    def has_current_record(self, row: RankRow) -> bool:
        return row.has_record and row.state != "exited" and not row.paused and row.rank not in self.outdated

    def need_of_stream(self, rank: int) -> Strength:
        """On a GPU a collective only joins a queue. The thread blocks later, in whichever call needs a result."""
        stance = self.stance(rank)
        if stance in (Stance.AWAITING, Stance.IN_DISTRIBUTED):
            return Strength.CERTAIN
        row = self.look.rank[rank]
        if row.state == "running" and row.still < STILL_S:  # Whatever it waited for has just come.
            return Strength.LOOSE
        if stance == Stance.SYNCHRONISING:
            return Strength.CERTAIN
        may_spin = stance == Stance.ON_LOCK and self.look.training_thread[rank].kernel_wait == "unknown"
        is_unclear = may_spin or stance in (Stance.UNSEEN, Stance.IN_TORCH, Stance.IN_NATIVE_CODE)
        return Strength.LIKELY if is_unclear else Strength.LOOSE

    def waits_for_device(self, rank: int) -> bool:
        is_synchronising = self.uses_gpus and self.stance(rank) == Stance.SYNCHRONISING
        return is_synchronising and self.need_of_stream(rank) == Strength.CERTAIN

    def unrecorded_need(self, rank: int) -> Strength | None:
        """How sure it is that a rank with nothing pending on record waits for a peer all the same.

        No recorder has replayed graphs, direct calls of NCCL, or anything of a rank that cannot answer.
        """
        row, stance = self.look.rank[rank], self.stance(rank)
        if row.state not in ("running", "gil_held") or rank in self._locked_out:
            return None
        if stance in (Stance.AWAITING, Stance.IN_DISTRIBUTED):
            return Strength.LIKELY
        if stance == Stance.IN_TORCH and (not row.has_record or self._is_recorder_off):
            return Strength.LIKELY
        if not row.has_record and self.waits_for_device(rank):
            return Strength.LIKELY
        if self.uses_gpus and self.need_of_stream(rank) > Strength.LOOSE:
            return Strength.LOOSE  # Or its device merely computes.
        return None

    @cached_property
    def outside(self) -> dict[int, OutsideWait]:
        """The ranks that wait outside torch. Its own waits, and those for a device, look the same to the kernel."""
        may_be_cuda = (Stance.IN_NATIVE_CODE, Stance.SYNCHRONISING) if self.uses_gpus else ()
        excluded = (Stance.AWAITING, Stance.IN_DISTRIBUTED, Stance.IN_TORCH, *may_be_cuda)
        return {
            rank: wait
            for rank, thread in self.look.main_thread.items()
            if (wait := thread.waits_on) and self.look.rank[rank].state == "running"
            if wait["via"] not in ("helper", "call") or self.stance(rank) not in excluded
        }

    def blocked_for(self, rank: int) -> float:
        """Seconds for which a rank has waited outside torch and done no work. At exit, work is no excuse."""
        if not (wait := self.outside.get(rank)):
            return 0.0
        files = self.look.rank[rank].file_work
        rested = math.inf if wait["via"] == "exit" else wait["rested"]
        return min(wait["seconds"], rested, files["ago"] if files else math.inf)

    def sleeps_for_ever(self, rank: int) -> bool:
        top = self.look.stack_of(rank)[-1:]
        heads = [head for frame in top for _, _, head in self.look.blocks.get((frame.file, frame.line), [])]
        return heads[-1:] == ["while True"] and "sleep" in called_on(top[0])

    @cached_property
    def own_errors(self) -> dict[int, Error]:
        """The exceptions that set their ranks apart: not those of a peer's fault, nor one that all ranks have."""
        errors = {r: e for r, e in self.look.errors.items() if not raised_in_communication(e.stack, e.text)}
        is_everyones = len(errors) == len(self.look.rank) and len({error.stack for error in errors.values()}) == 1
        return {} if is_everyones else errors

    def stood(self, rank: int) -> float:
        """For how long a rank's thread can have been in its present call."""
        row = self.look.rank[rank]
        if row.state == "gil_held":
            return row.silent or math.inf
        if self.only_stacks_show_progress:
            return math.inf
        return self.idle[rank] if math.isnan(row.still) else min(row.still, self.idle[rank])

    @cached_property
    def idle(self) -> dict[int, float]:
        """Seconds since each rank's training last issued or completed an operation."""
        look = self.look
        if not look.is_live:
            return dict.fromkeys(look.rank, math.inf)
        entries = self.training_entries
        times = entries["finished"].fillna(entries["created"])
        parts = [times.groupby(entries["rank"]).max(), look.creations.groupby("rank")["started"].max()]
        latest = pd.concat([part.astype(float) for part in parts]).groupby(level=0).max().to_dict()
        found = {}
        for rank, row in look.rank.items():
            idle = row.time - latest[row.like] if row.like in latest and row.state != "exited" else row.idle
            found[rank] = math.inf if math.isnan(idle) else idle
        return found

    @cached_property
    def last_completion(self) -> dict[int, float]:
        """When each rank's device last ended an operation, where its watchdog tells."""
        entries = self.training_entries
        finished = entries[entries["on_device"]].groupby("rank")["finished"].max().dropna()
        times = dict(zip(finished.index.tolist(), finished.tolist(), strict=True))
        return {rank: times[row.like] for rank, row in self.look.rank.items() if row.like in times}

    @cached_property
    def training_entries(self) -> pd.DataFrame:
        """Without the groups that another thread drives on while training is stuck, such as a heartbeat's."""
        entries, threads = self.look.entries, self.look.training_thread
        blocked = {rank: thread.thread_id for rank, thread in threads.items() if self._is_blocked(rank)}
        if not blocked:
            return entries
        own_ids = entries["rank"].map(pd.Series(blocked, dtype="Int64")).fillna(0).astype("int64")
        is_own = (own_ids != 0) & ((entries["thread_id"] == own_ids) | (entries["waiter"] == own_ids))
        stuck_since = entries[is_own & ~entries["done"]].groupby("rank")["created"].max()
        is_later = entries["created"] > entries["rank"].map(stuck_since).astype(float) + _OVERLAP_S
        side_groups = entries.loc[is_later & entries["done"] & ~is_own & (entries["thread_id"] != 0), "group"]
        return entries[~entries["group"].isin(set(side_groups))]

    @cached_property
    def outdated(self) -> set[int]:
        """Ranks whose dump was written before their peers': others have completed what it has not even issued."""
        if self.look.is_live:
            return set()
        collectives = self.look.collectives
        done = collectives[collectives["done"] & ~collectives["op"].isin(PARTIAL_OPS)]
        newest = done.groupby("group")["seq"].max().to_dict()
        last = collectives.groupby(["group", "rank"], as_index=False)["seq"].max()
        return set(last.loc[last["seq"] < last["group"].map(newest).astype(float), "rank"])

    @cached_property
    def _is_recorder_off(self) -> bool:
        """Of a job on the host, whose counters cannot stand in for it: they count transfers too."""
        return not self.uses_gpus and self.look.collectives.empty and bool((self.look.progress["last_seq"] > 0).any())

    @cached_property
    def _locked_out(self) -> set[int]:
        """Ranks whose training cannot go on, since another of their threads keeps the GIL."""
        threads = self.look.threads
        holders = threads[threads["holds_gil"].astype(bool) & ~threads["child"]]
        training = self.look.training_thread
        return {
            rank
            for rank, thread_id in zip(holders["rank"].tolist(), holders["thread_id"].tolist(), strict=True)
            if self.look.rank[rank].state == "gil_held" and rank in training and training[rank].thread_id != thread_id
        }

    def _is_blocked(self, rank: int) -> bool:
        stance = self.stance(rank)
        # In backward the main thread is still, while autograd's thread trains.
        return stance == Stance.AWAITING or (stance != Stance.IN_TORCH and self.look.rank[rank].still >= STILL_S)
