"""A job that only runs torch's own debug server, and one of which only the store can be reached."""

import contextlib
import functools
import itertools
import json
import time
from collections.abc import Callable, Iterable
from urllib.parse import quote, urlencode, urlsplit

from dbgext.protocol import addresses, recorder, store
from dbgext.protocol.collector import paused_collector
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.fanout import INTERRUPTED, Progress, Request, Response, fan_out
from dbgext.protocol.ranksets import pack_members
from dbgext.protocol.replies import Answer, Json, Replies
from dbgext.protocol.wire import format_message
from dbgext.sources.base import select_ranks
from dbgext.sources.debug_stacks import Outcomes, read_stacks, text_of, why_not

NEEDS_AGENT = "That needs dbgext's agent in the ranks. Start the job with `dbgext run`."
_MIN_PAUSE_S = 0.9
_STATUS_PACE_S = 0.25  # A status costs each rank a dump.
ReadStore = Callable[[Json, float], Json]


class StoreSource:
    is_live = True

    def __init__(self, name: str, found: list[str], port: int) -> None:
        self.name, self._addresses, self._port = name, found, port

    def read(self, params: Json, timeout: float) -> Json:
        try:
            return store.read_all(
                self._addresses, self._port, timeout, params.get("filter", ""), params.get("most", store.MAX_VALUES)
            )
        except store.StoreError as error:
            old = " Listing its keys needs torch 2.10 or later." if error.how == "foreign" else ""
            raise DbgextError(f"The store at {self.name} cannot be read ({error.how}).{old}") from None

    def ask(
        self, handler: str, params: Json, ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies:
        if handler != "store":
            raise DbgextError(
                f"{self.name} is a job's store, but names no debug server, so only `store` works. "
                "Start the job with `dbgext run`, or run `dbgext attach` on its hosts."
            )
        return Replies([Answer(0, "", None, self.read(params, timeout))])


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
        self._has_nccl = True

    def first_sidecar(self, timeout: float) -> tuple[str, int] | None:
        """The first URL's endpoint, if dbgext's sidecar is what listens there."""
        outcome = self._post([0], "ping", min(timeout, 1))[0]
        return self._endpoints[0] if isinstance(outcome, Response) and outcome.status == 401 else None

    @paused_collector()
    def ask(
        self, handler: str, params: Json, ranks: list[int] | None, timeout: float, progress: Progress | None = None
    ) -> Replies:
        world_size = max(self._urls) + 1
        wanted = select_ranks(ranks, range(world_size), self.name)
        replies = Replies(world_size=world_size, selected=None if ranks is None else wanted)
        replies.failures = dict.fromkeys(wanted - self._urls.keys(), "it has not started torch's debug server")
        asked, began = sorted(wanted & self._urls.keys()), time.monotonic()
        if handler == "store":
            if not self._read_store:
                raise DbgextError("A list of URLs does not say where the store is. Connect to MASTER_ADDR:MASTER_PORT.")
            return Replies([Answer(0, "", None, self._read_store(params, timeout))], world_size=world_size)
        if handler == "call":
            bodies = self._call(asked, params, timeout, replies, progress)
        elif handler == "counters":
            bodies = self._counters(asked, timeout, replies)
        elif handler in ("status", "stacks", "collectives", "look") and not params.get("locals"):
            bodies = self._look(handler, params, asked, timeout, replies, progress)
        else:
            raise DbgextError(NEEDS_AGENT)
        replies.answers = [Answer(rank, self._endpoints[rank][0], None, body) for rank, body in bodies.items()]
        replies.span, replies.interrupted = time.monotonic() - began, INTERRUPTED in replies.failures.values()
        return replies

    def _post(self, ranks: Iterable[int], handler: str, timeout: float, progress: Progress | None = None) -> Outcomes:
        endpoints = {rank: self._endpoints[rank] for rank in sorted(ranks)}
        self._resolved |= addresses.resolve(
            {host for host, _ in endpoints.values() if not self._resolved.get(host)}, timeout
        )
        message = format_message(f"POST /handler/{handler} HTTP/1.1", {"Host": "rank"}, b"")
        requests = [Request(self._resolved[host], port, lambda: message) for host, port in endpoints.values()]
        outcomes = zip(endpoints.items(), fan_out(requests, timeout, progress), strict=True)
        return {
            rank: outcome if self._resolved[host] else f"its host name {host!r} does not resolve here"
            for (rank, (host, _)), outcome in outcomes
        }

    def _call(
        self, ranks: list[int], params: Json, timeout: float, replies: Replies, progress: Progress | None
    ) -> dict[int, Json]:
        if params["name"] == "torch_profile" and not params.get("unsafe"):
            raise DbgextError("torch's profiler handler can crash the job. To take that risk, add --unsafe.")
        bodies: dict[int, Json] = {}
        path = f"{quote(params['name'])}?{urlencode(params['arguments'])}"
        for rank, outcome in self._post(ranks, path, timeout, progress).items():
            if (text := text_of(outcome)) is None:
                replies.failures[rank] = why_not(outcome)
                continue
            bodies[rank] = {"value": text}
            with contextlib.suppress(ValueError, RecursionError):
                bodies[rank] = {"value": json.loads(text)}
        return bodies

    def _look(
        self, handler: str, params: Json, ranks: list[int], timeout: float, replies: Replies, progress: Progress | None
    ) -> dict[int, Json]:
        if handler == "status" and self._last_moved:
            time.sleep(_STATUS_PACE_S)
        bodies: dict[int, Json] = {rank: {"status": {"state": "running"}, "problems": {}} for rank in ranks}
        silent = {} if handler == "stacks" else self._add_all_recorders(bodies, params, timeout, progress)
        if handler in ("stacks", "look"):
            urls = {rank: self._urls[rank] for rank in ranks if rank not in silent}
            post = functools.partial(self._post, progress=progress)
            stacks, holding, more_silent = read_stacks(post, urls, params, timeout, with_ids=handler == "look")
            silent |= more_silent
            for rank, part in stacks.items():
                (bodies[rank]["problems"] if isinstance(part, str) else bodies[rank])["stacks"] = part
            for rank in holding:
                bodies[rank]["status"]["state"] = "gil_held"
        for rank, why in silent.items():
            state = "not_asked" if why == INTERRUPTED else "unreachable"
            replies.failures[rank], bodies[rank] = why, {"status": {"state": state}}
        if handler == "stacks":
            self._merge_alike(bodies, replies)
        return bodies

    def _add_all_recorders(
        self, bodies: dict[int, Json], params: Json, timeout: float, progress: Progress | None
    ) -> dict[int, str]:
        """The recorder's handler needs no GIL, so it also tells who is silent altogether."""
        first = self._post(bodies, "fr_trace_json", timeout, progress)
        silent = {rank: why_not(outcome) for rank, outcome in first.items() if getattr(outcome, "status", 0) != 200}
        there = [rank for rank in bodies if rank not in silent]
        on_device = self._post(there, "dump_nccl_trace_json", timeout) if self._has_nccl else {}
        self._has_nccl &= not on_device or any(getattr(outcome, "status", 0) != 404 for outcome in on_device.values())
        for rank in there:
            self._add_recorders(rank, bodies[rank], [first[rank], on_device.get(rank, "")], params)
        return silent

    def _add_recorders(self, rank: int, body: Json, outcomes: list[Response | str], params: Json) -> None:
        try:
            dumps = [json.loads(text) for text in map(text_of, outcomes) if text]
            recorders = [recorder.compact(dump, params.get("last"), bool(params.get("raw"))) for dump in dumps]
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            body["problems"]["communication"] = "its reply is no recorder dump"
            return
        times = sorted(entry["time_created_ns"] / 1e9 for dump in dumps for entry in dump.get("entries", []))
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
        pauses = [{"seconds": gap, "places": [], "ended_at": at} for gap, at in gaps if gap >= _MIN_PAUSE_S]
        body["communication"] = {"recorders": recorders}
        body["status"] |= {
            "time": now,
            "issued": issued,
            "idle": now - times[-1] if times else idle,
            "pauses": pauses,
            "clock_known": is_local,
        }

    def _counters(self, ranks: list[int], timeout: float, replies: Replies) -> dict[int, Json]:
        bodies = {}
        for rank, outcome in self._post(ranks, "wait_counter_values", timeout).items():
            try:
                counters = dict(json.loads(text_of(outcome) or "") or {})
                bodies[rank] = {"counters": counters, "time": time.monotonic()}
            except (TypeError, ValueError, RecursionError):
                replies.failures[rank] = why_not(outcome)
        return bodies

    def _merge_alike(self, bodies: dict[int, Json], replies: Replies) -> None:
        """Keep the first of each kind of stacks."""
        kinds: dict[int, list[int]] = {}
        for rank, body in bodies.items():
            if "stacks" in body:
                kinds.setdefault(id(body["stacks"]), []).append(rank)
        for rank in (rank for ranks in kinds.values() for rank in ranks[1:]):
            del bodies[rank]
        replies.likeness = {
            "like": [[first, pack_members(others)] for first, *others in kinds.values() if others],
            "hosts": [self._endpoints.get(rank, [""])[0] for rank in range(replies.world_size)],
            "pids": [None] * replies.world_size,
        }
