"""What the ranks of the job in `layout.py` would answer, at any size. Each device runs one queue, in order."""

import functools
import itertools
import random
import time
from collections import Counter

from dbgext.protocol import digests
from tests import large_jobs
from tests.mesh.layout import EVALUATING, STEPS, Op
from tests.simulation import Call, Run

PER_HOST = 8
_HUNG_S, _STEP_S, _EVALUATION_S = 60.0, 1.0, 0.2
_DESCS = ("default_pg", "tp", "ep", "dp", "pp")
_ELEMENTS = 1024
_READS_THE_LOSS = [
    *large_jobs.OUTER,
    {"function": "train", "file": "/app/train.py", "line": 350, "code": "loss.item()"},
]


class MeshJob:
    def __init__(self, layout, silent_share=0.01):
        self.layout, self.size = layout, layout.size
        hosts = set(range(self.size // PER_HOST)) - {layout.absent // PER_HOST, layout.mismatched // PER_HOST}
        chosen = random.Random(0).sample(sorted(hosts), round(len(hosts) * silent_share))
        self.silent = {host * PER_HOST + seat for host in chosen for seat in range(PER_HOST)}
        self._hung_at = time.time() - _HUNG_S
        self._completed = {fate: self._run(fate) for fate in range(EVALUATING)}
        self._facts, self._statuses = {}, {}

    @property
    def culprits(self):
        """A group of two has no majority."""
        tied = {self.layout.mismatched - 1} if self.layout.tp == 2 else set()
        return sorted({self.layout.absent, self.layout.mismatched, *tied})

    def _run(self, block):
        """By place in a block, how many operations of the last step complete. None across blocks does."""
        layout, numbers = self.layout, {}
        places = list(itertools.product(range(layout.pp), range(layout.ep), range(layout.tp)))
        ranks = [layout.rank_at(stage, block, expert, lane) for stage, expert, lane in places]

        def call(rank, op):
            group = numbers.setdefault(layout.groups_of(rank)[op.group], len(numbers))
            return Call(group, op.name, peer=rank + op.towards * layout.stage_size if op.towards else None)

        def within_the_block(rank):
            return itertools.takewhile(lambda op: op.group != "dp", layout.last_step(rank))

        programs = {rank: [call(rank, op) for op in within_the_block(rank)] for rank in ranks}
        completed = Run(list(numbers), programs).completed
        return {place: completed[rank] for place, rank in zip(places, ranks, strict=True)}

    def _kind(self, rank):
        """Its stage, how much of the last step it has completed or None if it evaluates, and which culprit it is."""
        stage, block, expert, lane = self.layout.place_of(rank)
        completed = self._completed.get(self.layout.fate_of(block), {}).get((stage, expert, lane))
        return stage, completed, (rank == self.layout.absent, rank == self.layout.mismatched)

    def _timed_ops(self, rank, now):
        """Each with its time, and whether it has completed."""
        stage, completed, _ = self._kind(rank)
        steps = [self.layout.step(stage)] * (STEPS - 1) + [self.layout.last_step(rank)]
        for number, ops in enumerate(steps, 1):
            for index, op in enumerate(ops):
                yield op, self._hung_at + (number - STEPS) * _STEP_S + index / 1e4, number < STEPS or index < completed
        for number in range(int((now - self._hung_at) / _EVALUATION_S) + 1 if completed is None else 0):
            yield Op("tp", "all_reduce"), self._hung_at + number * _EVALUATION_S, True

    def _groups(self, rank):
        groups = self.layout.groups_of(rank)
        return [(str(slot * self.size + groups[desc][0]), desc, groups[desc]) for slot, desc in enumerate(_DESCS)]

    def look(self, rank, last=256):
        now, groups, stage = time.time(), self._groups(rank), self._kind(rank)[0]
        entries, counts, links = [], Counter(), {}
        for op, created, is_done in self._timed_ops(rank, now):
            slot = _DESCS.index(op.group)
            counts[slot] += 1
            arrow = f" {stage}{'->' if op.name == 'send' else '<-'}{stage + op.towards}" if op.towards else ""
            if op.towards:
                links[op] = links.get(op, (0,))[0] + 1, created
            entries.append(
                {
                    "record_id": len(entries),
                    "pg_id": slot,
                    "process_group": groups[slot][:2],
                    "collective_seq_id": 0 if op.towards else counts[slot],
                    "p2p_seq_id": counts[slot] if op.towards else 0,
                    "profiling_name": f"nccl:{op.name}{arrow}",
                    "time_created_ns": int(created * 1e9),
                    "time_discovered_completed_ns": int(created * 1e9) + 1000 if is_done else None,
                    **{f"{side}_sizes": [[_ELEMENTS]] for side in ("input", "output")},
                    **{f"{side}_dtypes": ["Float"] for side in ("input", "output")},
                    "state": "completed" if is_done else "scheduled",
                    "retired": is_done,
                    "timeout_ms": 600_000,
                    "is_p2p": bool(op.towards),
                    "thread_id": str(large_jobs.MAIN_THREAD),
                    "frames": _frames(op),
                }
            )
        body = large_jobs.live_body({"entries": entries}, groups, now, last)
        body["communication"]["device_transfers"] = [
            (groups[-1][0], op.name, stage + op.towards, *latest) for op, latest in links.items()
        ]
        body["status"] |= {"cuda": True, "still": body["status"]["idle"]}
        body["stacks"]["threads"][0]["frames"] = large_jobs.ELSEWHERE if rank == self.layout.absent else _READS_THE_LOSS
        return body

    def status(self, rank):
        if (kind := self._kind(rank)) not in self._statuses:
            self._statuses[kind] = self.look(rank, 1)["status"]
        return self._statuses[kind]

    def facts(self, rank, params):
        """Real ranks each work out their own digest. Here one of each kind does."""
        kind = self._kind(rank)
        if params["of"] == "look" and kind[1] is None:
            return [digests.MOVING, *[digests.TRAINING] * params.get("closely", False)]
        if (key := (params["of"], kind)) not in self._facts:
            body = self.look(rank)
            self._facts[key] = (
                digests.of_stacks(body) if params["of"] == "stacks" else digests.of_look(rank, body, True)
            )
        if params["of"] == "stacks" or params.get("by_shape"):
            return self._facts[key]
        return large_jobs.in_own_groups(self._facts[key], self._groups(rank), False)


@functools.cache
def _frames(op):
    """As the recorder has them, the innermost first."""
    site = {"function": "layer", "file": "/app/model.py", "line": 10 * _DESCS.index(op.group) + len(op.name)}
    outermost_first = [*large_jobs.OUTER, site, large_jobs.WAITING[-1]]
    return [
        {"name": each["function"], "filename": each["file"], "line": each["line"]} for each in outermost_first[::-1]
    ]
