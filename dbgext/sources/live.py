"""The ranks of a job that runs under dbgext."""

import itertools
import math
import signal
import time
from collections.abc import Callable

from dbgext.protocol import handlers
from dbgext.protocol.attempts import current_processes
from dbgext.protocol.client import not_understood
from dbgext.protocol.collector import without_collector
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import INTERRUPTED, Code, Failure
from dbgext.protocol.fanout import Progress
from dbgext.protocol.handlers import Other, Query, Reply
from dbgext.protocol.messages.history import HistoryReply
from dbgext.protocol.messages.looks import LookParams, LookReply
from dbgext.protocol.messages.network import NetworkReply
from dbgext.protocol.process import Process, process_from
from dbgext.protocol.ranksets import select_ranks
from dbgext.protocol.registry import Registry
from dbgext.protocol.relaying import Router, most_direct
from dbgext.protocol.replies import Answer, Replies
from dbgext.protocol.survivors import without_killed_runs
from dbgext.protocol.text import duration, one_line
from dbgext.sources import survey
from dbgext.sources.base import replies_to
from dbgext.sources.black_boxes import Remains
from dbgext.sources.checking import checked, checking_client

NOT_REGISTERED = Failure(
    Code.NOT_REGISTERED, "it has not registered: it has not started, runs without dbgext, or uses another DBGEXT_DIR"
)
_ON_LOOPBACK = "it listens on loopback. Run dbgext on {host}, or start the job with `dbgext run --bind 0.0.0.0`"
_SURVEYED = (handlers.STACKS.name, handlers.COLLECTIVES.name, handlers.LOOK.name)
_ENTRIES = 256
_MOST_LISTED_ANEW = 1024
_REUSE = 30  # Times as long as listing took.
_LONGEST_REUSE_S = 60.0
_MEET_TIMEOUT_S = 2.0
_MOST_PROBERS = 1024
_NOTING_S = 2.0


class LiveSource:
    is_live = True

    def __init__(
        self, name: str, list_processes: Callable[[], list[Process]], router: Router, remains: Remains | None = None
    ) -> None:
        self.name, self._list_processes, self._router, self._remains = name, list_processes, router, remains
        self._listed: list[Process] = []
        self._listed_until = 0.0
        self._is_pinned = False

    @property
    def is_through_one_port(self) -> bool:
        return self._router.via is not None

    def pinned(self, ranks: list[int]) -> "LiveSource":
        """For many requests to these ranks. They are listed again only if one fails to answer."""
        wanted = set(ranks)

        def list_processes() -> list[Process]:
            listed = self._processes(anew=bool(source._listed))
            return [process for process in listed if process.rank in wanted] or listed

        source = LiveSource(self.name, list_processes, self._router)
        source._is_pinned = True
        return source

    @classmethod
    def from_registry(cls, registry: Registry, name: str, as_of: float = math.inf) -> "LiveSource":
        """With `as_of`, it stays with the attempt of that time."""
        client = checking_client(registry)

        def list_processes() -> list[Process]:
            return without_killed_runs(client, all_noted(), _MEET_TIMEOUT_S)

        def all_noted() -> list[Process]:
            noted = _once_noted(lambda: registry.processes(name, as_of))
            alive = list(itertools.islice(filter(Process.may_be_alive, noted), 1))
            if not alive or len(noted) >= alive[0].world_size or registry.is_shared(name):
                return noted
            # The other hosts may have folders of their own.
            answers = client.ask(alive, handlers.MEET({"wants_all": True, "may_ask": True}), _MEET_TIMEOUT_S).answers
            return current_processes([*(process_from(r) for a in answers for r in a.body["processes"]), *noted])

        return cls(name, list_processes, Router(client), Remains(registry, name))

    @without_collector
    def ask(
        self, query: Query[Reply], ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies[Reply]:
        if not (processes := self._processes()):
            raise DbgextError(f"The job {self.name} is no longer registered. `dbgext jobs` lists the live ones.")
        world_size = max(process.world_size for process in processes)
        strays = [process.rank for process in processes if process.rank >= world_size]
        known = {*range(world_size), *strays} if strays else range(world_size)
        wanted = select_ranks(ranks, known, f"The job {self.name}")
        asked = processes if ranks is None else [process for process in processes if process.rank in wanted]
        replies = self._ask_alive([process for process in asked if process.may_be_alive()], query, timeout, progress)
        replies.world_size, replies.selected = world_size, None if ranks is None else wanted
        self._account_for_the_rest(asked, replies, query.reply)
        replies.failures.update(dict.fromkeys(wanted - {process.rank for process in asked}, NOT_REGISTERED))
        if query.reply is LookReply:
            self._add_remains(replies_to(handlers.LOOK({}), replies), query.name)
        elif query.reply is HistoryReply and self._remains and not replies.interrupted:
            silent = [process for process in asked if process.rank in replies.failures]
            self._remains.add_histories(replies_to(handlers.HISTORY({}), replies), silent)
        return replies

    def _add_remains(self, replies: Replies[LookReply], handler: str) -> None:
        """Beside ranks that answer, an old look would pass for the present. Only a timeout makes it the better one."""
        stand_ins = {each.rank for each in replies.answers if each.body["status"]["state"] in ("exited", "unreachable")}
        if not self._remains or not stand_ins or replies.interrupted:
            return
        silent = [process for process in self._listed if process.rank in stand_ins]
        exited = [process for process in silent if not process.may_be_alive()]
        # A verdict on some ranks must not take them for the whole job.
        is_of_the_whole = handler in (handlers.LOOK.name, handlers.STATUS.name) or bool(exited)
        is_all_silent = (
            len(silent) == len(self._listed if is_of_the_whole else replies.answers) and not replies.digested
        )
        is_all_silent &= not any(process.is_local and process.may_be_alive() for process in silent)
        has_ended = not any(process.may_be_alive() for process in self._listed)
        if is_all_silent or has_ended or (handler == handlers.LOOK.name and self._remains.has_timed_out(exited)):
            self._remains.add_to(replies, silent, handler)

    def has_ended(self) -> bool:
        """Asks nobody while a process that was listed may be alive."""
        if any(process.may_be_alive() for process in self._listed):
            return False
        try:
            processes = self._processes()
        except DbgextError:  # Out of reach is not ended.
            return False
        return bool(processes) and not any(process.may_be_alive() for process in processes)

    def _processes(self, anew: bool = False) -> list[Process]:
        """Ranks join, exit and restart, so the list is read again, unless that would take much of the time."""
        began = time.monotonic()
        if anew or (began > self._listed_until and not (self._is_pinned and self._listed)):
            self._listed = self._list_processes()
            is_large = len(self._listed) > _MOST_LISTED_ANEW
            self._listed_until = began + (min(_REUSE * (time.monotonic() - began), _LONGEST_REUSE_S) if is_large else 0)
        return self._listed

    def _ask_alive(
        self, alive: list[Process], query: Query[Reply], timeout: float, progress: Progress | None
    ) -> Replies[Reply]:
        if query.variant == handlers.PROBES.variant:  # One rank probes for its whole host.
            by_host = {process.host_key: process.rank for process in reversed(alive)}
            probes = handlers.PROBES({"probers": sorted(by_host.values())[:_MOST_PROBERS]})
            return replies_to(query, self._router.ask(alive, probes, timeout, progress))
        params = handlers.look_params(query) or {}
        can_be_alike = query.name in _SURVEYED and not (params.get("locals") or params.get("raw"))
        by_rank = {process.rank: process for process in alive} if can_be_alike and len(alive) > most_direct() else {}
        if not by_rank or len(by_rank) < len(alive):  # Digests go by rank, and two may claim one.
            return self._router.ask(alive, query, timeout, progress)

        def ask(part: Query[Other], some: list[int] | None) -> Replies[Other]:
            chosen = alive if some is None else [by_rank[rank] for rank in some if rank in by_rank]
            return self._router.ask(chosen, part, timeout, progress)

        is_of_stacks = query.name == handlers.STACKS.name
        options: LookParams = {"last": _ENTRIES, "names": query.name == handlers.COLLECTIVES.name, **params}
        replies = survey.stacks(ask, params) if is_of_stacks else survey.look(ask, options)
        in_order = [by_rank.get(rank) for rank in range(max(by_rank) + 1)]
        replies.likeness["hosts"] = [process.host if process else None for process in in_order]
        replies.likeness["pids"] = [process.pid if process else None for process in in_order]
        return replies_to(query, replies)

    def _account_for_the_rest(self, asked: list[Process], replies: Replies[Reply], kind: type[Reply]) -> None:
        answered = {(answer.host, answer.pid) for answer in replies.answers}
        digested = set(replies.digested_ranks()) - replies.failures.keys()
        if not (silent := [p for p in asked if p.rank not in digested and (p.host, p.pid) not in answered]):
            return
        # One may have exited just now.
        is_news = not replies.interrupted and (self._is_pinned or any(process.may_be_alive() for process in silent))
        latest = {(process.host, process.pid): process for process in self._processes(anew=is_news)}
        for process in (latest.get((each.host, each.pid), each) for each in silent):
            if not process.may_be_alive():
                replies.failures[process.rank] = Failure(Code.EXITED, describe_exit(process))
            elif process.is_out_of_reach():
                replies.failures[process.rank] = Failure(Code.UNREACHABLE, _ON_LOOPBACK.format(host=process.host))
            if kind in (LookReply, NetworkReply):
                _add_stand_in(replies, process, kind)


def _once_noted(read: Callable[[], list[Process]]) -> list[Process]:
    """A rank that has just gone would pass for one that was killed with its sidecar."""
    deadline = time.monotonic() + _NOTING_S
    while any(map(Process.is_being_noted, noted := read())) and time.monotonic() < deadline:
        time.sleep(_NOTING_S / 100)
    return noted


def _add_stand_in(replies: Replies[Reply], process: Process, kind: type[Reply]) -> None:
    is_unasked = replies.failures.get(process.rank) in (INTERRUPTED, survey.NO_DETAIL)
    known: LookReply = {"status": {"state": "not_asked"}} if is_unasked else _from_registry(process)
    try:
        replies.answers.append(Answer(process.rank, process.host, process.pid, checked(known, kind)))
        replies.unheard += process.may_be_alive()
    except ValueError as problem:
        replies.failures[process.rank] = not_understood(problem)


def _from_registry(process: Process) -> LookReply:
    """What the registry knows of a process that does not answer."""
    if process.may_be_alive():
        return {"status": {"state": "unreachable"}, "network": process.trouble}
    if not (note := process.exit):
        return {"status": {"state": "exited"}}
    return {
        "status": {
            "state": "exited",
            "exit_status": note["status"],
            "exit_time": note["time"],
            "exception": note["exception"],
        },
        "communication": note.get("communication"),
        "network": note.get("network"),
    }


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
