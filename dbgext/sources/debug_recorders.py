"""The recorders of torch's debug server: gloo's, NCCL's, and in later releases one for each other backend."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from dbgext.protocol.failures import Failure
from dbgext.protocol.fanout import Response
from dbgext.protocol.recorder import TorchDump
from dbgext.sources.debug_stacks import Outcomes, Post, text_of

DEFAULT = "fr_trace_json"
UNREADABLE = (AttributeError, LookupError, TypeError, ValueError, RecursionError)
_NCCL = "dump_nccl_trace_json"
_NCCL_COUNTERS = f"{_NCCL}?includecollectives=false"
_HOOKED_BACKENDS = ("nccl", "nccl2", "nccl-lazy", "xccl")  # The server does not list those in use.


@dataclass
class RankDumps:
    dumps: list[TorchDump] = field(default_factory=list)
    is_unreadable: bool = False
    lacks_entries: bool = False  # NCCL's were left out, since the rank moves.

    def add(self, outcome: Response | Failure) -> TorchDump | None:
        if not (text := text_of(outcome)):
            return None
        try:
            self.dumps.append(json.loads(text))
        except UNREADABLE:
            self.is_unreadable = True
            return None
        return self.dumps[-1]


class Recorders:
    """It remembers which handlers this job's torch lacks, and asks for those only once."""

    def __init__(self) -> None:
        self._has_nccl = True
        self._has_one_for_each_backend = True
        self._nccl_counters: dict[int, object] = {}

    def read(self, post: Post, defaults: Outcomes, timeout: float, is_poll: bool) -> dict[int, RankDumps]:
        """All dumps of the ranks that have given the default one."""
        found = {rank: RankDumps() for rank in defaults}
        for rank, outcome in defaults.items():
            found[rank].add(outcome)
        if self._has_nccl:
            self._add_nccl(post, found, timeout, is_poll)
        for backend in _HOOKED_BACKENDS:
            if self._has_one_for_each_backend:
                self._add_hooked(post(found, f"{DEFAULT}?backend={backend}", timeout), found)
        return found

    def _add_nccl(self, post: Post, found: dict[int, RankDumps], timeout: float, is_poll: bool) -> None:
        """Dumping entries queries CUDA events on torch's own thread, which would abort a graph capture.

        A capture begins with a synchronisation, and the watchdog then retires all entries within 0.1 s. So a rank
        whose counters have stood still since the last poll is safe, and a poll asks the others for counters alone.
        """
        polled = post(found, _NCCL_COUNTERS, timeout) if is_poll else {}
        moving = {rank for rank, outcome in polled.items() if self._has_moved(rank, outcome)}
        outcomes = polled | post(found.keys() - moving, _NCCL, timeout)
        self._has_nccl = not _are_all_unknown(outcomes.values())
        for rank, outcome in outcomes.items():
            self._nccl_counters[rank] = _counters_of(found[rank].add(outcome))
            found[rank].lacks_entries = rank in moving

    def _has_moved(self, rank: int, outcome: Response | Failure) -> bool:
        return _counters_of(RankDumps().add(outcome)) != self._nccl_counters.get(rank)

    def _add_hooked(self, outcomes: Outcomes, found: dict[int, RankDumps]) -> None:
        for rank, outcome in outcomes.items():
            try:
                dump: TorchDump = json.loads(text_of(outcome) or "{}")
                if _is_the_default(dump, found[rank].dumps[:1]):
                    self._has_one_for_each_backend = False
                elif dump.get("entries"):
                    found[rank].dumps.append(dump)
            except UNREADABLE:
                found[rank].is_unreadable = True


def _are_all_unknown(outcomes: Iterable[Response | Failure]) -> bool:
    return {getattr(outcome, "status", 0) for outcome in outcomes} == {404}


def _counters_of(dump: TorchDump | None) -> object:
    return dump.get("pg_status") if isinstance(dump, dict) else None


def _is_the_default(dump: TorchDump, defaults: list[TorchDump]) -> bool:
    """An older torch ignores `backend`, and gives the default recorder again, which may have grown meanwhile."""
    entries = dump.get("entries") or []
    if any(entry["profiling_name"].startswith("gloo:") for entry in entries):
        return True
    known = {entry["time_created_ns"] for default in defaults for entry in default.get("entries") or []}
    return any(entry["time_created_ns"] in known for entry in entries)
