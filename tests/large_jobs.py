"""What the ranks of jobs too large to run would answer, in the form of a live rank's look."""

import functools
import time
from types import SimpleNamespace

from dbgext.protocol import digests, recorder
from dbgext.protocol.failures import Code, RankError
from dbgext.protocol.ranksets import pack_members
from dbgext.protocol.seats import seats_of
from tests import gen_fr

MAIN_THREAD = 7
_PARTS = {
    "stacks": ["stacks"],
    "detail": ["stacks"],
    "collectives": ["communication"],
    "look": ["stacks", "communication"],
}
_C10D = gen_fr.SITE + "distributed/distributed_c10d.py"
OUTER = [
    {"function": name, "file": file, "line": line, "code": code}
    for name, file, line, code in [
        ("<module>", "/app/train.py", 410, "main()"),
        ("main", "/app/train.py", 401, "train(model, loader)"),
        *[("_call_impl", gen_fr.SITE + "nn/modules/module.py", 1786, "")] * 24,
    ]
]
WAITING = [
    *OUTER,
    {"function": "train", "file": "/app/train.py", "line": 340, "code": "dist.all_reduce(loss)"},
    {"function": "all_reduce", "file": _C10D, "line": 2940},
]
ELSEWHERE = [
    *OUTER,
    {"function": "load", "file": "/app/data.py", "line": 77, "code": "batch = shards.get()"},
    {"function": "get", "file": "/usr/lib/python3.11/queue.py", "line": 171},
]


@functools.cache
def _packed(members):
    return pack_members(members)


def live_body(dump, groups, now, last=256):
    """`groups` lists each one's name, description and members. A rank with nothing pending is in its own code."""
    recorded = recorder.compact(dump | {"pg_config": {}}, last)
    newest = max(entry["time_created_ns"] for entry in dump["entries"]) / 1e9
    issued = {entry["process_group"][0]: entry["collective_seq_id"] for entry in dump["entries"]}
    backend, is_waiting = dump["entries"][0]["profiling_name"].partition(":")[0], not all(recorded["done"])
    thread = {"name": "MainThread", "id": MAIN_THREAD, "main": True, "kernel_wait": "futex_wait"}
    thread |= {"awaits_handle": is_waiting and backend == "gloo", "frames": WAITING if is_waiting else ELSEWHERE}
    described = [
        {"name": name, "desc": desc, "members": _packed(members), "backend": backend, "issued": issued.get(name, 0)}
        for name, desc, members in groups
    ]
    status = {"state": "running", "time": now, "idle": now - newest, "issued": sum(issued.values())}
    return {
        "problems": {},
        "status": status | {"paused": None, "exception": None, "pauses": []},
        "stacks": {"threads": [thread], "source": "agent", "notes": []},
        "communication": {
            "time": now,
            "last_poll": 0.0,
            "init": {"started": 1.0, "finished": 2.0},
            "groups": [group | {"created": 0.0} for group in described],
            "recorders": [recorded],
        },
    }


def in_own_groups(facts, groups, by_shape):
    """Another rank's digest, with these groups in it."""
    kind, idle, *stated = facts
    own = seats_of(
        [{"name": name, "desc": desc, "members": _packed(members)} for name, desc, members in groups], by_shape
    )
    return [
        kind,
        idle,
        *(" ".join([*fact.split(" ")[:3], *seat[::-1]]) for fact, seat in zip(stated, own, strict=True)),
    ]


class HungJob:
    """FSDP over tensor parallelism on NCCL, from gen_fr. One rank stops, and the hosts of the others run ahead."""

    silent = ()

    def __init__(self, size, culprit):
        self.size, self.culprit = size, culprit
        self._program = gen_fr.step_program("tp8dp", size)
        self._stacks = gen_fr.build_stacks(self._program)
        self._end = 4 * len(self._program)
        tp_calls = [i for i in range(self._end - len(self._program), self._end) if self._call(i).group == "tp"]
        self._stop = tp_calls[len(tp_calls) // 2]
        self._next_dp = next(i for i in range(self._stop, self._end) if self._call(i).group == "dp")
        self._facts, self._statuses = {}, {}

    def _call(self, index):
        return self._program[index % len(self._program)]

    def _progress(self, rank):
        """How many calls it has enqueued, and completed."""
        is_partner = rank // gen_fr.TP == self.culprit // gen_fr.TP
        return self._stop if rank == self.culprit else self._end, self._stop if is_partner else self._next_dp

    def look(self, rank, last=256):
        settings = SimpleNamespace(seed=0, layout="tp8dp", ranks=self.size, entries=300, json=False)
        dump = gen_fr.rank_dump(rank, settings, self._program, self._stacks, *self._progress(rank))
        groups = gen_fr.groups_of(rank, "tp8dp", self.size).values()
        return live_body(dump, groups, gen_fr.T0_NS / 1e9 + 60, last)

    def status(self, rank):
        if (kind := self._progress(rank)) not in self._statuses:
            self._statuses[kind] = self.look(rank, 1)["status"]
        return self._statuses[kind]

    def facts(self, rank, params):
        """Real ranks each work out their own digest. Here one of each kind does, and the rest fill in their groups."""
        of = params["of"]
        if (key := (of, self._progress(rank))) not in self._facts:
            body = self.look(rank)
            self._facts[key] = digests.of_stacks(body) if of == "stacks" else digests.of_look(rank, body)
        if of == "stacks":
            return self._facts[key]
        groups = gen_fr.groups_of(rank, "tp8dp", self.size).values()
        return in_own_groups(self._facts[key], groups, params.get("by_shape", False))


class SlowJob:
    """It steps on gloo, in its TP group and then in its DP group. One rank, if any, comes late to each step."""

    STEP_S, DELAY_S = 0.2, 0.08
    silent = ()

    def __init__(self, size, culprit):
        self.size, self.culprit, self._began = size, culprit, time.time() - 20

    def look(self, rank, last=256):
        now, groups = time.time(), gen_fr.groups_of(rank, "tp8dp", self.size)
        is_partner = self.culprit is not None and rank // gen_fr.TP == self.culprit // gen_fr.TP
        lags = {"tp": self.DELAY_S * (rank == self.culprit), "dp": 0.01 + self.DELAY_S * is_partner}
        entries = [
            {
                "record_id": 2 * step + (kind == "dp"),
                "pg_id": gen_fr.PG_ID[kind],
                "process_group": groups[kind][:2],
                "collective_seq_id": step + 1,
                "profiling_name": "gloo:all_reduce",
                "time_created_ns": int((self._began + step * self.STEP_S + lag + (rank * step % 7) / 7000) * 1e9),
                "retired": True,
            }
            for step in range(int((now - self._began) / self.STEP_S))
            for kind, lag in lags.items()
        ]
        return live_body({"entries": entries}, groups.values(), now, last)

    def status(self, rank):
        return self.look(rank, 1)["status"]

    def facts(self, rank, params):
        return digests.of_stacks(self.look(rank, 1)) if params["of"] == "stacks" else [digests.MOVING]


def _history():
    steps = [[step, 1000.0 + step, 0.9, 1 << 30, 1 << 30, 2.0] for step in range(200)]
    return {"steps": steps, "memory": [], "numerics": None, "host_room": None, "device_size": None}


def answer(job, rank, handler, params):
    """As a sidecar's handlers would."""
    if handler == "ping":
        return {}
    if handler == "digest":
        return {"facts": job.facts(rank, params)}
    if handler == "status":
        return {"problems": {}, "status": job.status(rank)}
    if handler == "history":
        return _history()
    if handler == "time_spent":
        return {"places": []}
    if handler not in (*_PARTS, "lateness"):
        raise RankError(Code.NO_HANDLER, f"it has no handler {handler!r}")
    body = job.look(rank, params.get("last"))
    if handler == "lateness":
        return {"facts": [], "lateness": digests.lateness(body["communication"], params["references"])}
    if handler == "detail" and params["of"] == "look":
        return body | {"own_facts": digests.of_look(rank, body, params.get("by_shape", False))}
    return {name: body[name] for name in ("problems", "status", *_PARTS[handler])}
