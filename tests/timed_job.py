"""A made-up gloo job that moves: each rank repeats a step of work and blocking calls, and every time is worked out.

job = TimedJob(3, lambda rank, step: [0.2 if rank == 1 else 0.05, Op("all_reduce")])
assert job.after(seconds=10).verdict() == Slow([1])
"""

import itertools
import random
from collections import Counter
from typing import NamedTuple

from dbgext import DbgextError
from dbgext.protocol import recorder
from dbgext.protocol.handlers import look_params
from dbgext.protocol.ranksets import pack_members
from dbgext.protocol.replies import Answer, Replies
from dbgext.sources.checking import checked
from tests.scenario import EPOCH, SCRIPT, Scenario

_CALL_S = 0.002
_THREAD = 7
_BACKWARD = {"name": "backward", "filename": "/venv/lib/python3.11/site-packages/torch/autograd/__init__.py", "line": 1}


class Op(NamedTuple):
    name: str
    peer: int | None = None
    size: int = 8
    line: int = 10
    in_backward: bool = False


class _Done(NamedTuple):
    op: Op
    number: int
    began: float
    ended: float


class TimedJob(Scenario):
    """`step(rank, number)` lists calls, and seconds of work, which vary by up to the share `jitter`."""

    def __init__(self, ranks, step, jitter=0.05):
        super().__init__(ranks)
        self._step, self._jitter, self._size = step, jitter, ranks

    def ask(self, query, ranks, timeout, progress=None):
        if look_params(query) is None:
            raise DbgextError(f"A timed job has no {query.name}.")
        history = self._run(self.clock.now)
        bodies = {rank: self._body(history[rank], query.params.get("last") or 2000) for rank in range(self._size)}
        answers = [Answer(rank, "node", 100 + rank, checked(body, query.reply)) for rank, body in bodies.items()]
        return Replies([answer for answer in answers if not ranks or answer.rank in ranks], world_size=self._size)

    def _calls(self, rank):
        """Each with the work before it."""
        draw, work = random.Random(rank), 0.0
        for item in itertools.chain.from_iterable(self._step(rank, number) for number in itertools.count()):
            if isinstance(item, Op):
                yield item, work
                work = 0.0
            else:
                work += item * draw.uniform(1 - self._jitter, 1 + self._jitter)

    def _run(self, until):
        programs = [self._calls(rank) for rank in range(self._size)]
        heads = [next(program) for program in programs]
        history, counts = [[] for _ in programs], Counter()
        while min(came for _, came in heads) <= until:
            parties = next(filter(None, (self._meeting(rank, heads) for rank in _by_time(heads))))
            ended = max(heads[rank][1] for rank in parties) + _CALL_S
            for rank in parties:
                op, came = heads[rank]
                counts[series := (rank,) if op.peer is None else (rank, op.name, op.peer)] += 1
                history[rank] += [_Done(op, counts[series], came, ended)] * (came <= until)
                following, work = next(programs[rank])
                heads[rank] = following, ended + work
        return history

    def _meeting(self, rank, heads):
        peer = heads[rank][0].peer
        if peer is None:
            return range(self._size) if all(op.peer is None for op, _ in heads) else None
        return (rank, peer) if heads[peer][0].peer == rank else None

    def _body(self, history, last):
        now = self.clock.now
        collectives = [each for each in history if each.op.peer is None]
        transfers = [each for each in history if each.op.peer is not None][-last:]
        group = {"name": "0", "desc": "default_pg", "members": pack_members(range(self._size)), "backend": "gloo"}
        communication = {
            "time": EPOCH + now,
            "init": {"started": EPOCH - 2, "finished": EPOCH - 1},
            "groups": [group | {"created": 0.0, "issued": len(collectives)}],
            "transfers": [_transfer(each, now) for each in transfers],
            "recorders": [recorder.compact({"entries": [_entry(each, now) for each in collectives[-last:]]}, last)],
        }
        status = {"state": "running", "time": EPOCH + now, "idle": now - history[-1].began, "issued": len(history)}
        return {"status": status, "problems": {}, "communication": communication}


def _by_time(heads):
    return sorted(range(len(heads)), key=lambda rank: heads[rank][1])


def _transfer(done, now):
    described = {"group": "0", "op": done.op.name, "peer": done.op.peer, "tag": 0, "ordinal": done.number}
    times = {"created": EPOCH + done.began, "waited": EPOCH + done.began}
    times["finished"] = EPOCH + done.ended if done.ended <= now else None
    return described | times | {"shape": [done.op.size], "dtype": "torch.float32", "waiter": _THREAD}


def _entry(done, now):
    return {
        "record_id": done.number - 1,
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": done.number,
        "p2p_seq_id": 0,
        "profiling_name": f"gloo:{done.op.name}",
        "time_created_ns": int((EPOCH + done.began) * 1e9),
        **{f"{side}_sizes": [[done.op.size]] for side in ("input", "output")},
        **{f"{side}_dtypes": ["Float"] for side in ("input", "output")},
        "state": "scheduled",
        "retired": done.ended <= now,
        "timeout_ms": 600_000,
        "is_p2p": False,
        "thread_id": str(_THREAD),
        "frames": [_BACKWARD] * done.op.in_backward + [{"name": "train", "filename": SCRIPT, "line": done.op.line}],
    }
