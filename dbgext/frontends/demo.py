"""The `demo` verb, and its tour in a terminal."""

import contextlib
import time
from collections.abc import Callable
from typing import Annotated, Generic, TypeVar

from dbgext.frontends.options import Option
from dbgext.frontends.verbs import Verbs
from dbgext.launching import demo
from dbgext.protocol.errors import DbgextError

Connected = TypeVar("Connected", bound=Verbs)
_SCENARIO = Option("the fault to show", choices=tuple(demo.SCENARIOS), is_positional=True)


class Demo(Generic[Connected]):
    def __init__(self, connect: Callable[[str], Connected]) -> None:
        self._connect = connect

    def start(
        self,
        scenario: Annotated[str, _SCENARIO] = "mismatch",
        *,
        stop: Annotated[bool, Option("end the demo that this notebook or program started")] = False,
    ) -> Connected | None:
        """Start a real 4-rank job with a fault, to try dbgext on."""
        if scenario not in demo.SCENARIOS:
            raise DbgextError(f"There is no demo {scenario!r}. Choose from {', '.join(demo.SCENARIOS)}.")
        demo.stop()
        if stop:
            return None
        return self._connect(demo.start(scenario, self._find_cause))

    def _find_cause(self, name: str) -> str | None:
        verdict = self._connect(name).diagnose()
        return "breakpoint" if len(verdict.judgement.at_breakpoint) == demo.RANKS else verdict.cause

    def tour(self, scenario: str, keep: bool) -> None:
        """Start it, show what dbgext finds, and end it."""
        job = self.start(scenario)
        assert job
        try:
            (_show_divergence if scenario == "branch" else show_findings)(job)
            if keep:
                with contextlib.suppress(KeyboardInterrupt):
                    print(
                        f"\nThe job {job.name} runs until Ctrl-C. Try dbgext on it from another terminal.", flush=True
                    )
                    time.sleep(86400)
            else:
                print("\nThe demo ends now. With --keep it stays, for you to try the verbs on.")
        finally:
            demo.stop()


def _show_divergence(job: Verbs) -> None:
    from dbgext.frontends.terminal_console import run_script
    from dbgext.results.values import Transcript

    print("\n$ dbgext pdb --ranks all")
    with job.console("all") as console:
        print(Transcript(console.ranks, run_script(console, ["diverge", "diverge"])), flush=True)


def show_findings(job: Verbs) -> None:
    verdict = job.diagnose()
    verdict.for_the_terminal("")
    by = "lag" if verdict.state == "slow" else "mismatch"
    if verdict.cause == "drift":
        evidence = {"history": job.history(), "compare model": job.compare("model")}
    elif verdict.cause == "nonfinite":
        evidence = {"history": job.history(), "stacks": job.stacks()}
    else:
        evidence = {"stacks": job.stacks(), "collectives": job.collectives(), f"heatmap --by {by}": job.heatmap(by=by)}
    for command, result in (evidence | {"diagnose": verdict}).items():
        print(f"\n$ dbgext {command}\n{result}", flush=True)
