"""The verdict on a job that has just failed, in the few lines that a sidecar then puts on the job's stderr."""

import shlex
import sys
import time
from collections.abc import Callable

from dbgext.frontends.verbs import Verbs
from dbgext.protocol.registry import Registry
from dbgext.protocol.secret import state_folder
from dbgext.protocol.text import one_line
from dbgext.results.verdict import Verdict
from dbgext.sources.live import LiveSource

_PATIENCE_S = 3.0  # For the launcher to end the other ranks. Some never do.
_POLL_S = 0.05
_MOST_EVIDENCE = 3


def main(name: str, make_job: Callable[[LiveSource], Verbs]) -> None:
    """The sidecar writes the time to stdin once its rank has gone."""
    source = LiveSource.from_registry(Registry(state_folder()), name, as_of=float(sys.stdin.read()))
    deadline = time.monotonic() + _PATIENCE_S
    while not source.has_ended() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    sys.stdout.buffer.write("\n".join(in_few_lines(make_job(source).diagnose(), name)).encode())


def in_few_lines(verdict: Verdict, name: str) -> list[str]:
    """None where there is nothing to tell: the user knows of their own Ctrl-C."""
    if verdict.state not in ("hung", "failed") or (verdict.cause == "terminated" and not verdict.findings[0]["remedy"]):
        return []
    evidence = [f"  {one_line(line, 300)}" for line in verdict.findings[0]["evidence"][:_MOST_EVIDENCE]]
    return [one_line(verdict.summary, 600), *evidence, f"For more: dbgext diagnose --job {shlex.quote(name)}"]
