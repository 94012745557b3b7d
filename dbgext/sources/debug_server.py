"""A job that only runs torch's own debug server, and one of which only the store can be reached."""

import contextlib
import functools
import itertools
import json
import time
from collections.abc import Callable, Iterable
from urllib.parse import quote, urlencode, urlsplit

from dbgext.protocol import addresses, handlers, recorder, store
from dbgext.protocol.collector import without_collector
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.failures import INTERRUPTED, Code, Failure, Failures
from dbgext.protocol.fanout import Progress, Request, Response, fan_out
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.messages.code import CallParams, ValueReply
from dbgext.protocol.messages.looks import LookParams, LookReply, Pause
from dbgext.protocol.messages.measurements import CountersReply
from dbgext.protocol.messages.network import StoreParams, StoreReply
from dbgext.protocol.messages.peers import Kinds
from dbgext.protocol.ranksets import pack_members, select_ranks
from dbgext.protocol.replies import Answer, Replies
from dbgext.protocol.wire import format_message
from dbgext.sources import debug_recorders
from dbgext.sources.base import replies_to
from dbgext.sources.checking import checked
from dbgext.sources.debug_stacks import Outcomes, read_stacks, text_of, why_not

NEEDS_AGENT = "That needs dbgext's agent in the ranks. Start the job with `dbgext run`."
_NOT_STARTED = Failure(Code.NOT_REGISTERED, "it has not started torch's debug server")
_MIN_PAUSE_S = 0.9
_STATUS_PACE_S = 0.25  # A status costs each rank a dump.
ReadStore = Callable[[StoreParams, float], StoreReply]


class StoreSource:
    is_live = True

    def __init__(self, name: str, found: list[str], port: int) -> None:
        self.name, self._addresses, self._port = name, found, port

    def read(self, params: StoreParams, timeout: float) -> StoreReply:
        try:
            return store.read_all(self._addresses, self._port, timeout, params)
        except store.StoreError as error:
            old = " Listing its keys needs torch 2.10 or later." if error.how == "foreign" else ""
            raise DbgextError(f"The store at {self.name} cannot be read ({error.how}).{old}") from None

    def ask(
        self, query: Query[Reply], ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies[Reply]:
        if (params := handlers.STORE.params_in(query)) is None:
            raise DbgextError(
                f"{self.name} is a job's store, but names no debug server, so only `store` works. "
                "Start the job with `dbgext run`, or run `dbgext attach` on its hosts."
            )
        return replies_to(query, Replies([Answer(0, "", None, self.read(params, timeout))]))


class DebugServerSource:
    is_live = True

    def __init__(self, name: str, urls: dict[int, str], read_store: ReadStore | None) -> None:
        self.name, self._urls, self._read_store = name, urls, read_store
        try:
            self._endpoints = {
                rank: (url.hostname or "", url.port or 80)
                for rank, url in zip(urls, map(urlsplit, urls.values()), strict=True)
            }
        except ValueError as error:
            raise DbgextError(
                f"One of the ranks' URLs cannot be read: {error}. Write them like http://node1:41000."
            ) from None
        self._resolved: dict[str, list[str]] = {}
        self._last_moved: dict[int, tuple[int, float]] = {}
        self._recorders = debug_recorders.Recorders()

    def first_sidecar(self, timeout: float) -> tuple[str, int] | None:
        """The first URL's endpoint, if dbgext's sidecar is what listens there."""
        outcome = self._post([0], "ping", min(timeout, 1))[0]
        if outcome == INTERRUPTED:
            raise Interruption
        return self._endpoints[0] if isinstance(outcome, Response) and outcome.status == 401 else None

    @without_collector
    def ask(
        self, query: Query[Reply], ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies[Reply]:
        world_size = max(self._urls) + 1
        wanted = select_ranks(ranks, range(world_size), self.name)
        asked, began = sorted(wanted & self._urls.keys()), time.monotonic()
        if (of_store := handlers.STORE.params_in(query)) is not None:
            if not self._read_store:
                raise DbgextError("A list of URLs does not say where the store is. Connect to MASTER_ADDR:MASTER_PORT.")
            answer = Answer(0, "", None, self._read_store(of_store, timeout))
            return replies_to(query, Replies([answer], world_size=world_size))
        if (call := handlers.CALL.params_in(query)) is not None:
            replies = replies_to(query, self._call(asked, call, timeout, progress))
        elif query.name == handlers.COUNTERS.name:
            replies = replies_to(query, self._counters(asked, timeout))
        elif (look := handlers.look_params(query)) is not None and not look.get("locals"):
            replies = replies_to(query, self._look(query.name, look, asked, timeout, progress))
        else:
            raise DbgextError(NEEDS_AGENT)
        replies.failures |= dict.fromkeys(wanted - self._urls.keys(), _NOT_STARTED)
        replies.world_size, replies.selected = world_size, None if ranks is None else wanted
        replies.span = time.monotonic() - began
        replies.interrupted = INTERRUPTED in replies.failures.values()
        return replies

    def _answers(self, bodies: dict[int, Reply]) -> list[Answer[Reply]]:
        return [Answer(rank, self._endpoints[rank][0], None, body) for rank, body in bodies.items()]

    def _post(self, ranks: Iterable[int], handler: str, timeout: float, progress: Progress | None = None) -> Outcomes:
        endpoints = {rank: self._endpoints[rank] for rank in sorted(ranks)}
        self._resolved |= addresses.resolve(
            {host for host, _ in endpoints.values() if not self._resolved.get(host)}, timeout
        )
        message = format_message(f"POST /handler/{handler} HTTP/1.1", {"Host": "rank"}, b"")
        requests = [Request(self._resolved[host], port, lambda: message) for host, port in endpoints.values()]
        outcomes = zip(endpoints.items(), fan_out(requests, timeout, progress), strict=True)
        return {
            rank: outcome
            if self._resolved[host]
            else Failure(Code.UNREACHABLE, f"its host name {host!r} does not resolve here")
            for (rank, (host, _)), outcome in outcomes
        }

    def _call(
        self, ranks: list[int], params: CallParams, timeout: float, progress: Progress | None
    ) -> Replies[ValueReply]:
        if params["name"] == "torch_profile" and not params.get("unsafe"):
            raise DbgextError("torch's profiler handler can crash the job. To take that risk, add --unsafe.")
        bodies: dict[int, ValueReply] = {}
        failures: Failures = {}
        path = f"{quote(params['name'])}?{urlencode(params['arguments'])}"
        for rank, outcome in self._post(ranks, path, timeout, progress).items():
            if (text := text_of(outcome)) is None:
                failures[rank] = why_not(outcome)
                continue
            bodies[rank] = {"value": text}
            with contextlib.suppress(ValueError, RecursionError):
                bodies[rank] = {"value": json.loads(text)}
        return Replies(self._answers(bodies), failures)

    def _look(
        self, handler: str, params: LookParams, ranks: list[int], timeout: float, progress: Progress | None
    ) -> Replies[LookReply]:
        is_poll = handler == handlers.STATUS.name and bool(self._last_moved)
        if is_poll:
            time.sleep(_STATUS_PACE_S)
        bodies: dict[int, LookReply] = {rank: {"status": {"state": "running"}, "problems": {}} for rank in ranks}
        silent: dict[int, Failure] = {}
        if handler != handlers.STACKS.name:
            silent = self._add_all_recorders(bodies, params, timeout, progress, is_poll)
        if handler in (handlers.STACKS.name, handlers.LOOK.name):
            urls = {rank: self._urls[rank] for rank in ranks if rank not in silent}
            post = functools.partial(self._post, progress=progress)
            stacks, holding, more_silent = read_stacks(
                post, urls, params, timeout, with_ids=handler == handlers.LOOK.name
            )
            silent |= more_silent
            for rank, part in stacks.items():
                if isinstance(part, str):
                    bodies[rank]["problems"]["stacks"] = part
                else:
                    bodies[rank]["stacks"] = part
            for rank in holding:
                bodies[rank]["status"]["state"] = "gil_held"
        for rank, why in silent.items():
            bodies[rank] = {"status": {"state": "not_asked" if why == INTERRUPTED else "unreachable"}}
        likeness = self._merge_alike(bodies) if handler == handlers.STACKS.name else {}
        return Replies(self._answers(bodies), dict(silent.items()), unheard=len(silent), likeness=likeness)

    def _add_all_recorders(
        self, bodies: dict[int, LookReply], params: LookParams, timeout: float, progress: Progress | None, is_poll: bool
    ) -> dict[int, Failure]:
        """The recorder's handler needs no GIL, so it also tells who is silent altogether."""
        first = self._post(bodies, debug_recorders.DEFAULT, timeout, progress)
        silent = {rank: why_not(outcome) for rank, outcome in first.items() if getattr(outcome, "status", 0) != 200}
        there = {rank: outcome for rank, outcome in first.items() if rank not in silent}
        for rank, found in self._recorders.read(self._post, there, timeout, is_poll).items():
            self._add_recorders(rank, bodies[rank], found, params)
        return silent

    def _add_recorders(self, rank: int, body: LookReply, found: debug_recorders.RankDumps, params: LookParams) -> None:
        try:
            if found.is_unreadable:
                raise ValueError
            dumps = found.dumps
            times = sorted(entry["time_created_ns"] / 1e9 for dump in dumps for entry in dump.get("entries", []))
            recorders = [recorder.compact(dump, params.get("last"), bool(params.get("raw"))) for dump in dumps]
        except debug_recorders.UNREADABLE:
            body["problems"]["communication"] = "its reply is no recorder dump"
            return
        if found.lacks_entries:
            times = []  # The other recorders' alone would show pauses that are none.
        issued = sum(max(counters[0], 0) for recorded in recorders for counters in recorded["pg_status"].values())
        if self._last_moved.get(rank, (None,))[0] != issued:
            self._last_moved[rank] = issued, time.monotonic()
        # The server does not tell its time. Unless it is this machine's, we only know how long we have watched.
        idle = time.monotonic() - self._last_moved[rank][1]
        is_local = any(map(addresses.is_loopback, self._resolved[self._endpoints[rank][0]]))
        now = times[-1] + idle if times and not is_local else time.time()
        gaps = [
            (later - earlier, issued - len(times) + index + 2)
            for index, (earlier, later) in enumerate(itertools.pairwise(times))
        ]
        pauses: list[Pause] = [
            {"seconds": gap, "places": [], "ended_at": at} for gap, at in gaps if gap >= _MIN_PAUSE_S
        ]
        body["communication"] = {"recorders": recorders}
        body["status"] |= {
            "time": now,
            "issued": issued,
            "idle": now - times[-1] if times else idle,
            "pauses": pauses,
            "clock_known": is_local,
        }

    def _counters(self, ranks: list[int], timeout: float) -> Replies[CountersReply]:
        bodies: dict[int, CountersReply] = {}
        failures: Failures = {}
        for rank, outcome in self._post(ranks, "wait_counter_values", timeout).items():
            try:
                unchecked: CountersReply = {
                    "counters": json.loads(text_of(outcome) or "") or {},
                    "time": time.monotonic(),
                }
                bodies[rank] = checked(unchecked, CountersReply)
            except (ValueError, RecursionError):
                failures[rank] = why_not(outcome)
        return Replies(self._answers(bodies), failures)

    def _merge_alike(self, bodies: dict[int, LookReply]) -> Kinds:
        """Keep the first of each kind of stacks."""
        kinds: dict[int, list[int]] = {}
        for rank, body in bodies.items():
            if "stacks" in body:
                kinds.setdefault(id(body["stacks"]), []).append(rank)
        for rank in (rank for ranks in kinds.values() for rank in ranks[1:]):
            del bodies[rank]
        world_size = max(self._urls) + 1
        return {
            "like": [(first, pack_members(others)) for first, *others in kinds.values() if others],
            "hosts": [self._endpoints.get(rank, ("", 0))[0] for rank in range(world_size)],
            "pids": [None] * world_size,
        }
