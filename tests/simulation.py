"""Programs of collectives and transfers, run to a standstill, and the recorder dumps that they would leave."""

import pickle
from typing import NamedTuple

from dbgext.analysis import verdict
from dbgext.analysis.hangs.assessment import Assessment
from dbgext.protocol import recorder
from dbgext.protocol.replies import Answer, Replies
from dbgext.tables.reading import read_look


class Call(NamedTuple):
    group: int
    op: str
    size: int = 8
    dtype: str = "Float"
    peer: int | None = None


class Run:
    """Each rank has one in-order stream. Its host enqueues up to `ahead` calls beyond the first that is stuck."""

    def __init__(self, groups, programs, dead_device=None):
        self.groups, self.programs = groups, programs
        self.completed = dict.fromkeys(programs, 0)
        self._frozen = set()
        while any(self._advance(rank, dead_device) for rank in programs):
            pass

    def head(self, rank):
        program, done = self.programs[rank], self.completed[rank]
        return program[done] if done < len(program) and rank not in self._frozen else None

    def awaited_by(self, rank):
        """The ranks that have not come to this one's call."""
        if not (call := self.head(rank)):
            return set()
        if call.peer is not None:
            other_end = call._replace(op="recv" if call.op == "send" else "send", peer=rank)
            return {call.peer} if self.head(call.peer) != other_end else set()
        return {member for member in self.groups[call.group] if self.head(member) != call}

    def _advance(self, rank, dead_device):
        if not (call := self.head(rank)) or self.awaited_by(rank):
            return False
        for member in self.groups[call.group] if call.peer is None else (rank, call.peer):
            if (member, self.completed[member]) == dead_device:
                self._frozen.add(member)
            else:
                self.completed[member] += 1
        return True

    def dumps(self, ahead=0, ring=2000, only_active=False, backend="nccl"):
        return {rank: self._dump(rank, ahead, ring, only_active, backend) for rank in self.programs}

    def _dump(self, rank, ahead, ring, only_active, backend):
        own = [number for number, members in enumerate(self.groups) if rank in members]
        collectives, transfers = dict.fromkeys(own, 0), dict.fromkeys(own, 0)
        status = {number: [-1, -1] for number in own}
        entries = []
        for index, call in enumerate(self.programs[rank][: self.completed[rank] + 1 + ahead]):
            counts, members, is_done = (
                collectives if call.peer is None else transfers,
                self.groups[call.group],
                index < self.completed[rank],
            )
            counts[call.group] += 1
            status[call.group] = [counts[call.group], counts[call.group] if is_done else status[call.group][1]]
            arrow = (
                ""
                if call.peer is None
                else f" {members.index(rank)}{'->' if call.op == 'send' else '<-'}{members.index(call.peer)}"
            )
            entries.append(
                {
                    "record_id": index,
                    "pg_id": own.index(call.group),
                    "process_group": (str(call.group), "undefined" if call.group else "default_pg"),
                    "collective_seq_id": collectives[call.group],
                    "p2p_seq_id": transfers[call.group],
                    "profiling_name": f"{backend}:{call.op}{arrow}",
                    "time_created_ns": 1_760_000_000_000_000_000 + index * 1_000_000,
                    **{f"{side}_sizes": [[call.size]] for side in ("input", "output")},
                    **{f"{side}_dtypes": [call.dtype] for side in ("input", "output")},
                    "state": "completed" if is_done and backend != "gloo" else "scheduled",
                    "retired": is_done,
                    "timeout_ms": 600_000,
                    "is_p2p": call.peer is not None,
                    "frames": [{"name": "step", "filename": "/app/train.py", "line": 10 + own.index(call.group)}],
                }
            )
        config = {
            str(n): {"name": str(n), "desc": "undefined" if n else "default_pg", "ranks": str(self.groups[n])}
            for n in own
        }
        return {
            "version": "2.10",
            "pg_config": config if backend != "gloo" else {"": {"name": "", "desc": "", "ranks": "[]"}},
            "pg_status": {
                str(own.index(n)): {"last_enqueued_collective": status[n][0], "last_completed_collective": status[n][1]}
                for n in own
            },
            "entries": [entry for entry in entries[-ring:] if not (only_active and entry["retired"])],
        }


def in_step(groups, steps):
    """Each rank's part of one program: a step is a collective, or a send, with its `Call` and its sender."""
    programs = {rank: [] for rank in groups[0]}
    for call, sender in steps:
        if call.peer is None:
            for member in groups[call.group]:
                programs[member].append(call)
        else:
            programs[sender].append(call)
            programs[call.peer].append(call._replace(op="recv", peer=sender))
    return programs


def judge(dumps):
    answers = [
        Answer(
            rank, "", None, {"status": {"state": "dumped"}, "communication": {"recorders": [recorder.compact(dump)]}}
        )
        for rank, dump in dumps.items()
    ]
    assessment = Assessment(read_look(Replies(answers, world_size=max(dumps) + 1), is_live=False))
    return verdict.judge(verdict.Evidence(assessment, assessment.look))


def write(folder, dumps, prefix="nccl_trace_rank_"):
    folder.mkdir(parents=True, exist_ok=True)
    for rank, dump in dumps.items():
        (folder / f"{prefix}{rank}").write_bytes(pickle.dumps(dump, protocol=2))
    return folder
