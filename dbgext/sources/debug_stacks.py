"""Stacks from torch's debug server, whose plain stack handler hangs while the GIL is held."""

import contextlib
import functools
import json
import re
import time
from collections.abc import Callable, Iterable

from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.fanout import Response
from dbgext.protocol.messages.looks import LookParams
from dbgext.protocol.messages.stacks import RankStacks
from dbgext.protocol.secret import make_private, state_folder
from dbgext.protocol.text import one_line
from dbgext.sources import stack_text

Outcomes = dict[int, Response | Failure]
Post = Callable[[Iterable[int], str, float], Outcomes]

_PING_S = 2.0
_RETRY_STUCK_S = 3600
_THREAD_ID = re.compile(r"hread 0x[0-9a-f]+")


def text_of(outcome: Response | Failure, any_status: bool = False) -> str | None:
    is_usable = isinstance(outcome, Response) and (any_status or outcome.status == 200)
    return outcome.body.decode(errors="replace") if isinstance(outcome, Response) and is_usable else None


def why_not(outcome: Response | Failure) -> Failure:
    if isinstance(outcome, Failure):
        return outcome
    text = one_line(outcome.body[:400].decode(errors="replace"), 120)
    return Failure(Code.NO_HANDLER if outcome.status == 404 else Code.UNABLE, f"HTTP {outcome.status} {text}")


def read_stacks(
    post: Post, urls: dict[int, str], params: LookParams, timeout: float, with_ids: bool
) -> tuple[dict[int, RankStacks | str], set[int], dict[int, Failure]]:
    """Each rank's stacks or why there are none, the ranks that hold the GIL, and why the others are silent.

    Without thread ids, alike ranks get one object.
    """
    notes = ("children need `dbgext run` or `dbgext attach`",) * bool(params.get("children"))
    found: dict[int, RankStacks | str] = {}
    silent: dict[int, Failure] = {}

    @functools.cache
    def parse(text: str, source: str, *more_notes: str) -> RankStacks | None:
        threads = (stack_text.from_py_spy if source == "py-spy" else stack_text.from_faulthandler)(text)
        return {"threads": threads, "source": source, "notes": [*notes, *more_notes]} if threads else None

    no_native: dict[int, list[str]] = {}
    for rank, outcome in post(urls if params.get("native") else [], "pyspy_dump?native=1", timeout).items():
        if part := parse(text_of(outcome, any_status=True) or "", "py-spy"):
            found[rank] = part
        else:
            no_native[rank] = [f"no native frames: py-spy on its host: {why_not(outcome)}"]

    # A request that waits for the GIL uses up one of the server's 32 threads for good, so it is not repeated.
    stuck = _StuckRanks()
    held = [rank for rank, url in urls.items() if url in stuck and rank not in found]
    for rank, outcome in post(urls.keys() - found.keys() - set(held), "dump_traceback", timeout).items():
        if isinstance(outcome, Failure):
            silent[rank] = outcome
            continue
        text = text_of(outcome) or ""
        part = parse(text if with_ids else _THREAD_ID.sub("hread 0x0", text), "faulthandler", *no_native.get(rank, []))
        found[rank] = part or f"its reply holds no stacks: {why_not(outcome)}"
    late = [rank for rank, why in silent.items() if why.code == Code.SILENT]
    held += [rank for rank, outcome in post(late, "ping", min(timeout / 4, _PING_S)).items() if text_of(outcome)]

    holding = set()
    for rank, outcome in post(held, "pyspy_dump?nonblocking=1", timeout).items():
        part = parse(
            text_of(outcome, any_status=True) or "", "py-spy", "stacks are from py-spy, since the GIL was held"
        )
        if isinstance(outcome, Failure) and rank not in silent:
            silent[rank] = outcome
            continue
        silent.pop(rank, None)
        found[rank] = part or f"its GIL is held, and py-spy on its host failed: {why_not(outcome)}"
        # py-spy cannot always see who has the GIL. It has been released if the rank is elsewhere now.
        place = str([thread["frames"][-1] for thread in part["threads"] if thread["main"]]) if part else ""
        if stuck.setdefault(urls[rank], place) == place:
            holding.add(rank)
        else:
            del stuck[urls[rank]]
    stuck.save()
    return found, holding, silent


class _StuckRanks(dict[str, str]):
    """By URL, where a rank was when its stack handler hung. Kept in a file, since each command is a new process."""

    def __init__(self) -> None:
        self._path = state_folder() / "jobs" / ".stuck.json"
        with contextlib.suppress(OSError, ValueError, TypeError):
            if time.time() - self._path.stat().st_mtime < _RETRY_STUCK_S:
                self.update(json.loads(self._path.read_text()))
        self._saved = dict(self)

    def save(self) -> None:
        with contextlib.suppress(OSError):
            if self != self._saved:
                make_private(state_folder())
                self._path.parent.mkdir(mode=0o700, exist_ok=True)
                self._path.write_text(json.dumps(self))
