"""A made-up live job, told as a story, and judged by the real gathering and analysis on a made-up clock.

    job = Scenario(ranks=3)
    job.all_reduce(times=5)
    job.rank(2).blocks_in("queue.get", line=19)
    job.ranks(0, 1).issue("all_reduce")
    assert job.after(seconds=30).verdict() == Hung("absent", culprits=[2], line=19)

All of the story happens at once, at 0 s. Each rank's calls complete as far as its peers' allow: on gloo it then stands
in the first that does not, unless it is told to block elsewhere. On NCCL its host has issued them all.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from dbgext import DbgextError
from dbgext.job import Job
from dbgext.protocol import recorder
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.handlers import look_params
from dbgext.protocol.ranksets import pack_members
from dbgext.protocol.replies import Answer, Replies
from dbgext.sources.checking import checked
from tests.clock import MadeUpClock
from tests.simulation import Call, Run

EPOCH = 1_760_000_000.0
SCRIPT = "/app/train.py"
_MAIN_THREAD = 7
_CALL_S = 0.001


@dataclass
class Outcome:
    state: str
    cause: str | None = None
    culprits: list[int] = field(default_factory=list)
    line: int | None = None  # The first of `where`.
    suspects: list[int] = field(default_factory=list)
    summary: str = field(default="", compare=False)


def Hung(cause, culprits, line=None, suspects=()):  # noqa: N802
    return Outcome("hung", cause, culprits, line, list(suspects))


def Unknown(*suspects):  # noqa: N802
    return Outcome("unknown", suspects=list(suspects))


def Slow(culprits):  # noqa: N802
    return Outcome("slow", "straggler", culprits)


HEALTHY = Outcome("healthy")


@dataclass
class _Rank:
    calls: list[Call] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    line: int = 1  # Where it is when it waits in no call.
    code: str = ""
    inside: str | None = None
    has_stack: bool = True
    writes_until: float | None = None
    kernel_wait: str = ""
    status: dict = field(default_factory=dict)
    pauses: list[dict] = field(default_factory=list)
    delay: float = 0.0
    concerns: dict = field(default_factory=dict)  # What its main thread tells beside its frames.
    outside: dict | None = None
    works: bool = False


class Some:
    """Some ranks. Each method tells what they do next."""

    def __init__(self, scenario, ranks):
        self._scenario, self._ranks = scenario, [scenario._ranks[rank] for rank in ranks]

    def issue(self, op, group="default", size=8, dtype="Float", line=10, peer=None):
        for rank in self._ranks:
            rank.calls.append(Call(list(self._scenario._groups).index(group), op, size, dtype, peer))
            rank.lines.append(line)
        return self

    def send(self, to, line=10):
        return self.issue("send", peer=to, line=line)

    def receive(self, sender, line=10):
        return self.issue("recv", peer=sender, line=line)

    def synchronise(self, line=11, is_asleep=False):
        """As in `loss.item()`, where a host waits for its device. By default it spins."""
        return self._set(line=line, code="loss.item()", kernel_wait="hrtimer_nanosleep" if is_asleep else "")

    def blocks_in(self, function, line):
        return self._set(line=line, inside=function, kernel_wait="futex_wait")

    def waits_for(self, via, line, works=False, **details):
        """Outside torch. `works` is for its other threads and its children."""
        return self._set(line=line, kernel_wait="hrtimer_nanosleep", outside={"via": via, **details}, works=works)

    def holds_lock(self, path, seconds=1e6):
        return self._set(concerns={"locks": {path: seconds}})

    def has_a_busy_thread(self):
        return self._set(concerns={"is_helped": True})

    def has_set(self, *keys):
        return self._set(concerns={"keys_set": dict.fromkeys(keys, 1)})

    def handles(self, exception, line, block="finally"):
        frame = {"function": "train", "file": SCRIPT, "line": line}
        raising = {"text": exception, "frames": [frame], "handler": frame | {"blocks": [(block, 1, block)]}}
        return self._set(concerns={"raising": raising})

    def computes(self, line):
        return self._set(line=line)

    def writes_a_checkpoint(self, line, until=math.inf):
        return self._set(line=line, writes_until=until)

    def compiles(self, line):
        return self._set(line=line, inside="torch._dynamo.convert_frame._compile")

    def holds_gil(self, line, code=""):
        return self._set(line=line, code=code, status={"state": "gil_held"})

    def hides_its_stack(self):
        """As without ptrace. Its last heartbeat was at line 2."""
        return self._set(has_stack=False)

    def dies_of(self, exception, line):
        frames = [{"function": "train", "file": SCRIPT, "line": line}]
        raised = {"text": exception, "frames": frames, "time": EPOCH}
        return self._set(status={"state": "exited", "exit_status": 1, "exit_time": EPOCH, "exception": raised})

    def is_stopped(self, line):
        return self._set(line=line, status={"state": "stopped"})

    def is_at_breakpoint(self, line):
        return self._set(line=line, status={"state": "paused", "paused": "breakpoint", "idle": 0.0})

    def is_exiting(self):
        return self._set(status={"state": "exiting"})

    def exits(self, status=0):
        return self._set(status={"state": "exited", "exit_status": status, "exit_time": EPOCH})

    def falls_silent(self):
        return self._set(status={"state": "unreachable"})

    def never_starts(self):
        return self._set(status={"state": "missing"})

    def has_paused_before(self, seconds, line):
        for rank in self._ranks:
            rank.pauses.append({"seconds": seconds, "places": [(SCRIPT, "train", line)], "ended_at": 1})
        return self

    def _set(self, **changes):
        for rank in self._ranks:
            vars(rank).update(changes)
        return self


class Scenario:
    name, is_live = "story", True
    host = ""  # Of all ranks. By default each has its own.

    def __init__(self, ranks, backend="gloo", timeout=600, environment="/venv"):
        self._timeout, self._library = timeout, f"{environment}/lib/python3.11"
        self.clock = MadeUpClock()
        self.job = Job(self, 10, self.clock)
        self._backend, self._step_s = backend, None
        self._ranks = [_Rank() for _ in range(ranks)]
        self._groups = {"default": list(range(ranks))}

    def rank(self, rank):
        return self.ranks(rank)

    def ranks(self, *ranks):
        return Some(self, ranks)

    def group(self, name, *members):
        """`tp/0` and `tp/1` are siblings, both described as tp."""
        self._groups[name] = list(members)
        return self.ranks(*members).issue("all_reduce", name)

    def all_reduce(self, times=1):
        for _ in range(times):
            self.ranks(*range(len(self._ranks))).issue("all_reduce")

    def keeps_stepping(self, every, late=None):
        """An all_reduce in each step, for ever. `late` has, by rank, the seconds by which it comes late."""
        self._step_s = every
        for rank, delay in (late or {}).items():
            self._ranks[rank].delay = delay

    def after(self, seconds):
        self.clock.sleep(seconds)
        return self

    def verdict(self):
        verdict = self.job.diagnose()
        line = verdict.where[0]["line"] if verdict.where else None
        return Outcome(verdict.state, verdict.cause, verdict.culprits, line, verdict.suspects, verdict.summary)

    def ask(self, query, ranks, timeout, progress=None):
        """As a source."""
        if look_params(query) is None:
            raise DbgextError(f"A scenario has no {query.name}.")
        if self._step_s:
            self.all_reduce(times=int(self.clock.now / self._step_s) - len(self._ranks[0].calls))
        run = Run(list(self._groups.values()), {number: rank.calls for number, rank in enumerate(self._ranks)})
        dumps = run.dumps(ahead=0 if self._backend == "gloo" else 1000, backend=self._backend)
        replies = Replies(world_size=len(self._ranks), selected=ranks and set(ranks))
        for number in ranks or range(len(self._ranks)):
            state = self._ranks[number].status.get("state")
            if state in ("unreachable", "exited", "missing"):
                replies.failures[number] = Failure(Code.SILENT, f"it is {state}")
                replies.unheard += state == "unreachable"
            if state != "missing":
                body = checked(self._look(number, dumps[number]["entries"], query.params), query.reply)
                replies.answers.append(Answer(number, self.host or f"node{number}", 100 + number, body))
        return replies

    def _look(self, number, entries, params):
        rank, now = self._ranks[number], EPOCH + self.clock.now
        state = rank.status.get("state", "running")
        if state in ("unreachable", "exited"):
            return {"status": rank.status}
        for entry in entries:
            index = entry["record_id"]
            created = (index * self._step_s + rank.delay) if self._step_s else (index - len(entries)) * _CALL_S
            entry["time_created_ns"] = int((EPOCH + created) * 1e9)
            entry["frames"] = [{"name": "train", "filename": SCRIPT, "line": rank.lines[index]}]
            entry["thread_id"], entry["timeout_ms"] = str(_MAIN_THREAD), self._timeout * 1000
        idle = now - max((entry["time_created_ns"] / 1e9 for entry in entries), default=EPOCH)
        status = {"state": state, "time": now, "idle": idle, "issued": len(entries), "pauses": rank.pauses}
        status["silent"] = 0.0 if state in ("running", "paused") else idle
        status |= {"cuda": self._backend == "nccl", "place": (SCRIPT, "train", 2)}
        if rank.writes_until is not None:
            ago = max(self.clock.now - rank.writes_until, 0)
            status["file_work"] = {"path": "/data/step.pt", "size": 12_000_000, "ago": ago}
        body = {"status": status | rank.status, "problems": {}}
        body |= {"stacks": self._stacks(rank, entries)} if rank.has_stack else {}
        if state in ("running", "paused"):
            return body | {"communication": self._communication(number, entries, now, params.get("last"))}
        return body | {"problems": {"communication": f"it is {state}"}}

    def _stacks(self, rank, entries):
        thread = {"name": "MainThread", "id": _MAIN_THREAD, "main": True, "kernel_wait": rank.kernel_wait}
        thread["holds_gil"] = rank.status.get("state") == "gil_held"
        thread |= rank.concerns
        if rank.outside:
            thread["waits_on"] = rank.outside | {"seconds": self.clock.now, "rested": self.clock.now * (not rank.works)}
        frames = [{"function": "train", "file": SCRIPT, "line": rank.line, "code": rank.code}]
        if self._backend == "gloo" and entries and not entries[-1]["retired"] and not rank.inside:
            thread |= {"awaits_handle": True, "kernel_wait": "futex_wait"}
            frames[0]["line"] = rank.lines[len(entries) - 1]
            frames.append(self._frame_of(f"torch.distributed.distributed_c10d.{rank.calls[len(entries) - 1].op}"))
        elif rank.inside:
            frames.append(self._frame_of(rank.inside))
        return {"threads": [thread | {"frames": frames}], "source": "agent", "notes": []}

    def _frame_of(self, name):
        *modules, function = name.split(".")
        folder = f"{self._library}/site-packages" if modules[0] == "torch" else self._library
        return {"function": function, "file": f"{folder}/{'/'.join(modules)}.py", "line": 100}

    def _communication(self, number, entries, now, last):
        calls = self._ranks[number].calls[: len(entries)]
        groups = [
            {
                "name": str(index),
                "desc": name.partition("/")[0] if index else "default_pg",
                "members": pack_members(members),
            }
            | {"backend": self._backend, "created": 0.0}
            | {"issued": sum(call.group == index and call.peer is None for call in calls)}
            for index, (name, members) in enumerate(self._groups.items())
            if number in members
        ]
        # gloo's recorder has no sends and receives. The agent notes them.
        unrecorded = [entry for entry in entries if entry["is_p2p"] and self._backend == "gloo"]
        recorded = [entry for entry in entries if entry not in unrecorded]
        posted = Counter((call.op, call.peer) for call in calls if call.peer is not None)
        return {
            "time": now,
            "init": {"started": EPOCH - 2, "finished": EPOCH - 1},
            "groups": groups,
            "timeouts": {group["name"]: self._timeout for group in groups},
            "transfers": [_transfer(entry, calls[: entry["record_id"] + 1]) for entry in unrecorded],
            "transfer_counts": [("0", *link, count) for link, count in posted.items()] if unrecorded else [],
            "recorders": [recorder.compact({"entries": recorded}, last)],
        }


def _transfer(entry, calls):
    call, created = calls[-1], entry["time_created_ns"] / 1e9
    described = {"group": "0", "op": call.op, "peer": call.peer, "tag": 0, "ordinal": calls.count(call)}
    times = {"created": created, "waited": created, "finished": created if entry["retired"] else None}
    return described | times | {"shape": [call.size], "dtype": "torch.float32", "waiter": _MAIN_THREAD}
