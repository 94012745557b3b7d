"""The ranks of a job that runs under dbgext."""

import itertools
import signal
import time
from collections.abc import Callable

from dbgext.protocol.client import Client
from dbgext.protocol.collector import paused_collector
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.fanout import INTERRUPTED, Progress
from dbgext.protocol.registry import Process, Registry, current_processes, process_from
from dbgext.protocol.relaying import Router, most_direct
from dbgext.protocol.replies import Answer, Json, Replies
from dbgext.protocol.secret import load_secret
from dbgext.protocol.text import duration, one_line
from dbgext.sources import survey
from dbgext.sources.base import select_ranks

NOT_REGISTERED = "it has not registered: it has not started, runs without dbgext, or uses another DBGEXT_DIR"
_ON_LOOPBACK = "it listens on loopback. Run dbgext on {host}, or start the job with `dbgext run --bind 0.0.0.0`"
_LOOKS = ("status", "stacks", "collectives", "look", "network")
_SURVEYED = ("stacks", "collectives", "look")
_UNLIKE = ("locals", "raw")  # With these, no two ranks answer alike.
_ENTRIES = 256
_MOST_LISTED_ANEW = 1024
_REUSE = 30  # Times as long as listing took.
_LONGEST_REUSE_S = 60.0
_MEET_TIMEOUT_S = 2.0
_MOST_PROBERS = 1024


class LiveSource:
    is_live = True

    def __init__(self, name: str, list_processes: Callable[[], list[Process]], router: Router) -> None:
        self.name, self._list_processes, self._router = name, list_processes, router
        self._listed: list[Process] = []
        self._listed_until = 0.0

    @classmethod
    def from_registry(cls, registry: Registry, name: str) -> "LiveSource":
        client = Client(load_secret(registry.folder))

        def list_processes() -> list[Process]:
            noted = registry.processes(name)
            alive = list(itertools.islice(filter(Process.may_be_alive, noted), 1))
            if not alive or len(noted) >= alive[0].world_size or registry.is_shared(name):
                return noted
            # The other hosts may have folders of their own.
            answers = client.ask(alive, "meet", {"wants_all": True, "may_ask": True}, _MEET_TIMEOUT_S).answers
            return current_processes([*(process_from(r) for a in answers for r in a.body["processes"]), *noted])

        return cls(name, list_processes, Router(client))

    def ask(
        self, handler: str, params: Json, ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies:
        with paused_collector():
            if not (processes := self._processes()):
                raise DbgextError(f"The job {self.name} is no longer registered. `dbgext jobs` lists the live ones.")
            world_size = max(process.world_size for process in processes)
            wanted = select_ranks(ranks, {*range(world_size), *(p.rank for p in processes)}, f"The job {self.name}")
            asked = processes if ranks is None else [process for process in processes if process.rank in wanted]
            replies = self._ask_alive([p for p in asked if p.may_be_alive()], handler, params, timeout, progress)
            replies.world_size, replies.selected = world_size, None if ranks is None else wanted
            self._account_for_the_rest(asked, replies, handler in _LOOKS)
            replies.failures.update(dict.fromkeys(wanted - {process.rank for process in asked}, NOT_REGISTERED))
            return replies

    def _processes(self, anew: bool = False) -> list[Process]:
        """Ranks join, exit and restart, so the list is read again, unless that would take much of the time."""
        began = time.monotonic()
        if anew or began > self._listed_until:
            self._listed = self._list_processes()
            is_large = len(self._listed) > _MOST_LISTED_ANEW
            self._listed_until = began + (min(_REUSE * (time.monotonic() - began), _LONGEST_REUSE_S) if is_large else 0)
        return self._listed

    def _ask_alive(
        self, alive: list[Process], handler: str, params: Json, timeout: float, progress: Progress | None
    ) -> Replies:
        if handler == "network" and params.get("probe"):  # One rank probes for its whole host.
            by_host = {process.host_key: process.rank for process in reversed(alive)}
            params = {"probers": sorted(by_host.values())[:_MOST_PROBERS]}
        is_surveyed = handler in _SURVEYED and len(alive) > most_direct() and not any(map(params.get, _UNLIKE))
        by_rank = {process.rank: process for process in alive} if is_surveyed else {}
        if not is_surveyed or len(by_rank) < len(alive):  # Digests go by rank, and two may claim one.
            return self._router.ask(alive, handler, params, timeout, progress)

        def ask(name: str, values: Json, some: list[int] | None) -> Replies:
            chosen = alive if some is None else [by_rank[rank] for rank in some if rank in by_rank]
            return self._router.ask(chosen, name, values, timeout, progress)

        replies = survey.stacks(ask, params) if handler == "stacks" else survey.look(ask, {"last": _ENTRIES} | params)
        in_order = [by_rank.get(rank) for rank in range(max(by_rank) + 1)]
        replies.likeness |= {"hosts": [p and p.host for p in in_order], "pids": [p and p.pid for p in in_order]}
        return replies

    def _account_for_the_rest(self, asked: list[Process], replies: Replies, with_stand_ins: bool) -> None:
        answered = {(answer.host, answer.pid) for answer in replies.answers}
        digested = set(replies.digested) - replies.failures.keys()
        if not (silent := [p for p in asked if p.rank not in digested and (p.host, p.pid) not in answered]):
            return
        # One may have exited just now.
        is_news = not replies.interrupted and any(process.may_be_alive() for process in silent)
        latest = {(process.host, process.pid): process for process in self._processes(anew=is_news)}
        for process in (latest.get((each.host, each.pid), each) for each in silent):
            if not process.may_be_alive():
                replies.failures[process.rank] = describe_exit(process)
            elif process.is_out_of_reach():
                replies.failures[process.rank] = _ON_LOOPBACK.format(host=process.host)
            if with_stand_ins:
                is_unasked = replies.failures.get(process.rank) in (INTERRUPTED, survey.NO_DETAIL)
                body = {"status": {"state": "not_asked"}} if is_unasked else _stand_in(process)
                replies.answers.append(Answer(process.rank, process.host, process.pid, body))


def _stand_in(process: Process) -> Json:
    """What the registry knows of a process that does not answer."""
    if process.may_be_alive():
        return {"status": {"state": "unreachable"}, "network": process.trouble}
    noted = process.exit or {}
    status = {"exit_status": noted.get("status"), "exit_time": noted.get("time"), "exception": noted.get("exception")}
    return {"status": {"state": "exited", **status}, **{part: noted.get(part) for part in ("communication", "network")}}


def describe_exit(process: Process) -> str:
    if process.exit is None:
        return "it exited without a note: its sidecar was killed too"
    status, how = process.exit["status"], ""
    if exception := process.exit["exception"]:
        how = f" after raising {one_line(exception['text'])}"
    elif status is not None and status < 0:
        how = f" on signal {-status} ({signal.strsignal(-status)})"
    elif status is not None:
        how = f" with status {status}"
    return f"it exited {duration(time.time() - process.exit['time'])} ago{how}"
