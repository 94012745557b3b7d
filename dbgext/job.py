"""The facade. Each verb is a method here, and from that also a magic and a command."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from dbgext.analysis.differences import heatmap
from dbgext.analysis.explain.stacks_alone import StackAssessment
from dbgext.analysis.verdict import Assessment
from dbgext.frontends import screen, terminal_console, watch
from dbgext.frontends.options import (
    DurationOption,
    Option,
    RanksOption,
    TimeoutOption,
    keyword_arguments,
    seconds,
    verb,
)
from dbgext.gathering import diagnosis, plan, plugins, saving, windows
from dbgext.gathering.console import Console, who_am_i
from dbgext.gathering.monitor import Monitor
from dbgext.gathering.traces import read_recording
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.limits import checked_duration, checked_rate
from dbgext.protocol.ranksets import Ranks, name_ranks, parse_ranks
from dbgext.protocol.replies import Failures, Json, Replies
from dbgext.protocol.text import one_line
from dbgext.results import report
from dbgext.results.base import Result, Table
from dbgext.results.cluster import Reachability, StoreContents, read_store, settings_result
from dbgext.results.collectives import Collectives, raw_result
from dbgext.results.counters import counters_result
from dbgext.results.events import Events
from dbgext.results.heatmap import Heatmap
from dbgext.results.profile import Profile, perfetto_address
from dbgext.results.ranks import jobs_result, ranks_result
from dbgext.results.samples import Samples
from dbgext.results.saved import Saved
from dbgext.results.stacks import Stacks
from dbgext.results.values import Transcript, values_result
from dbgext.results.verdict import Verdict
from dbgext.sources.base import Source, select_ranks
from dbgext.sources.discovery import Target, list_jobs, open_target
from dbgext.sources.snapshot import SnapshotSource
from dbgext.tables.look import Look
from dbgext.tables.ranks import failures
from dbgext.tables.reading import raw_entry_table
from dbgext.views.progress_bar import showing_progress
from dbgext.views.surroundings import in_kernel


class Job:
    """A live job, or the dumps or the snapshot that one left. Get one from `dbgext.connect`."""

    def __init__(self, source: Source, timeout: float) -> None:
        self._source, self.timeout = source, seconds(timeout)

    @classmethod
    def connect(cls, target: Target = None, timeout: float = 10.0, *, via: str | None = None) -> "Job":
        return cls(open_target(target, seconds(timeout), via), timeout)

    @property
    def name(self) -> str:
        return self._source.name

    def __repr__(self) -> str:
        if isinstance(self._source, SnapshotSource):
            saved = self._source.file.manifest
            return one_line(f"<dbgext snapshot {self.name} of {saved.job}, saved {saved.saved}>", 400)
        return f"<dbgext {'job' if self._source.is_live else 'dumps in'} {self.name}>"

    @staticmethod
    def jobs(ended: Annotated[bool, Option("also the jobs that have ended", flags=("--all",))] = False) -> Table:
        """List this user's live jobs."""
        return jobs_result([listing for listing in list_jobs() if ended or listing.state == "live"])

    @verb
    def ranks(self, ranks: RanksOption = None, timeout: TimeoutOption = None) -> Table:
        """List each rank's host, pid, process state and progress."""
        replies = self._ask("status", {"last": 1}, ranks, timeout)
        look = diagnosis.to_look(replies, self._source.is_live)
        return ranks_result(look, self._failures(replies, look))

    @verb
    def stacks(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        native: Annotated[bool, Option("C++ frames too, from py-spy")] = False,
        children: Annotated[bool, Option("child processes too, such as DataLoader workers")] = False,
        locals: Annotated[bool, Option("the variables of your own frames")] = False,  # noqa: A002
        all_threads: Annotated[bool, Option("every thread, not only those that train")] = False,
    ) -> Stacks:
        """Show the ranks' stacks, merged into one tree."""
        replies = self._ask("stacks", {"native": native, "children": children, "locals": locals}, ranks, timeout)
        return Stacks(_some_answer(replies), all_threads, native)

    @verb
    def collectives(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        raw: Annotated[bool, Option("the entries as the recorder wrote them")] = False,
    ) -> Result:
        """Show the FlightRecorder's entries, aligned across ranks."""
        replies = _with_recorders(self._ask("collectives", {"raw": raw}, ranks, timeout))
        look = diagnosis.to_look(replies, self._source.is_live)
        missing = self._failures(replies, look, "communication")
        return raw_result(raw_entry_table(replies), missing) if raw else Collectives(look, missing)

    @verb
    def heatmap(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        by: Annotated[str, Option("what the colour shows", choices=("mismatch", "lag"))] = "mismatch",
        group: Annotated[str | None, Option("only this process group, by name or description", "GROUP")] = None,
        output: Annotated[str | os.PathLike[str] | None, Option("also write an HTML page", "FILE")] = None,
    ) -> Heatmap:
        """Draw ranks against collectives, around the first disagreement."""
        if by not in ("mismatch", "lag"):
            raise DbgextError(f"A heatmap cannot be by {by!r}. Choose mismatch or lag.")
        wanted = _optional_ranks(ranks)
        # All ranks are asked: the majority and the verdict do not depend on which rows are drawn.
        assessment, replies = self._assess(None, timeout, with_reason=False)
        _with_recorders(replies)
        look, judgement = assessment.look, assessment.judge()
        shown = sorted(select_ranks(wanted, look.rank, self.name))
        groups = heatmap.select_groups(look, None if group is None else str(group))
        centre = next((finding.position for finding in judgement.findings if finding.position), None)
        grid = heatmap.build_grid(look, shown, groups, set(judgement.culprits), centre, by == "lag")
        result = Heatmap(grid, judgement.summary, self._failures(replies, look, "communication"))
        if output is not None:
            result.save(output)
        return result

    @verb
    def diagnose(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        output: Annotated[str | os.PathLike[str] | None, Option("also write a report: .html or .md", "FILE")] = None,
    ) -> Verdict:
        """Say whether the job is hung, slow or healthy, and name the rank, the cause and the line."""
        if output is not None:
            report.check_name(output)
        wanted = _optional_ranks(ranks)
        assessment, replies = self._assess(wanted, timeout)
        judgement, missing = assessment.judge(), self._failures(replies, assessment.look)
        judgement.findings += plugins.extra_findings(self, Verdict(judgement, missing))
        verdict = Verdict(judgement, missing)
        if output is not None:
            by = "lag" if verdict.state == "slow" else "mismatch"
            verbs: dict[str, Callable[[], Result]] = {
                "Stacks": lambda: self.stacks(ranks, timeout),
                "Heatmap": lambda: self.heatmap(ranks, timeout, by=by),
                "Collectives": lambda: self.collectives(ranks, timeout),
                "Ranks": lambda: self.ranks(ranks, timeout),
                "Set-up": lambda: self.env(ranks, timeout, show_all=True),
            }
            report.write(output, self.name, verdict, verbs)
        return verdict

    @verb
    def profile(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        duration: DurationOption = 3.0,
        shapes: Annotated[bool, Option("record the shapes of operators' inputs")] = False,
        memory: Annotated[bool, Option("record allocations")] = False,
        stacks: Annotated[bool, Option("record Python calls, which slows the job most")] = False,
        all_steps: Annotated[bool, Option("count the kernels of a trace's last ProfilerStep too")] = False,
        output: Annotated[str | os.PathLike[str] | None, Option("also write the merged trace", "FILE")] = None,
        perfetto_url: Annotated[str | None, Option("the Perfetto UI that the button opens", "URL")] = None,
    ) -> Profile:
        """Run torch's profiler on the ranks at the same time, or read trace files, and compare the ranks."""
        address = perfetto_address(perfetto_url)
        params = {"duration": checked_duration(duration), "shapes": shapes, "memory": memory, "stacks": stacks}
        replies = self._measure("profile", params, ranks, timeout)
        with showing_progress("traces") as progress:
            result = Profile(read_recording(replies, self._source.is_live, all_steps, progress), self.name, address)
        if output is not None:
            result.save(output)
        return result

    @verb
    def sample(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        duration: DurationOption = 3.0,
        rate: Annotated[int | None, Option("samples a second (default: 100, or 20 native)", "HZ", checked_rate)] = None,
        native: Annotated[bool, Option("C++ frames too, which pauses the rank for each sample")] = False,
        all_threads: Annotated[bool, Option("draw every thread, not only the main one")] = False,
        slow: Annotated[Ranks | None, Option("compare these with the rest (default: who waits least)", "RANKS")] = None,
        output: Annotated[str | os.PathLike[str] | None, Option("also write an HTML page", "FILE")] = None,
    ) -> Samples:
        """Sample the ranks' stacks with py-spy, and draw the slow ranks against the rest."""
        per_second = (20 if native else 100) if rate is None else checked_rate(rate)
        params = {"duration": checked_duration(duration), "rate": per_second, "native": native}
        chosen = _optional_ranks(slow)
        result = Samples(self._measure("sample", params, ranks, timeout), chosen, all_threads)
        if output is not None:
            result.save(output)
        return result

    @verb
    def counters(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        interval: Annotated[float, Option("seconds between the two looks (default: 1)", "S", checked_duration)] = 1.0,
    ) -> Table:
        """Show torch's wait counters: what is active now, and their rates between two looks."""
        pause = checked_duration(interval)
        first = self._ask("counters", {"earlier": True}, ranks, timeout)
        if first.interrupted or not first.answers:
            return counters_result(first, first)
        time.sleep(0 if self._is_saved else pause)
        second = self._ask("counters", {}, [answer.rank for answer in first.answers], timeout)
        return counters_result(first, second)

    @verb
    def eval(
        self,
        expression: Annotated[str, Option("a Python expression", "EXPR", is_positional=True)],
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        frame: Annotated[str | None, Option("in this function, not your innermost one", "FUNCTION")] = None,
        device_values: Annotated[bool, Option("read tensors on devices, which blocks on a hung stream")] = False,
    ) -> Table:
        """Evaluate an expression on every rank, and group equal values."""
        try:
            compile(expression.strip(), "<expression>", "eval")
        except (SyntaxError, ValueError) as error:
            raise DbgextError(f"SyntaxError in {expression!r}: {error.args[0]}. Statements need pdb.") from None
        params = {"expression": expression, "frame": frame, "device_values": device_values, "user": who_am_i()}
        return values_result(self._ask("eval", params, ranks, timeout))

    @verb
    def store(
        self,
        timeout: TimeoutOption = None,
        *,
        filter: Annotated[str, Option("only the keys that contain this", "TEXT")] = "",  # noqa: A002
    ) -> StoreContents:
        """List the keys and values of the job's TCPStore, and who has joined. It only reads."""
        return read_store(self._asker(timeout), filter)

    @verb
    def env(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        show_all: Annotated[bool, Option("also what is the same everywhere", flags=("--all",))] = False,
    ) -> Table:
        """Show where the ranks' versions, variables, interfaces, devices and scripts differ."""
        replies = self._ask("env", {}, ranks, timeout)
        return settings_result(replies, failures(replies), show_all)

    @verb
    def net(self, ranks: RanksOption = None, timeout: TimeoutOption = None) -> Reachability:
        """Probe which of the job's hosts reach each other and the store, and list stuck connections."""
        network, replies = diagnosis.read_network(self._asker(timeout), _optional_ranks(ranks))
        return Reachability(network, failures(replies))

    @verb
    def call(
        self,
        handler: Annotated[str, Option("its name", "HANDLER", is_positional=True)],
        arguments: Annotated[
            Sequence[str], Option("Python literals, or else text", "KEY=VALUE", is_positional=True, repeats=True)
        ] = (),
        /,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        unsafe: Annotated[bool, Option("allow torch's own profiler handler, which can crash the job")] = False,
        **keywords: object,
    ) -> Table:
        """Call a handler on every rank: one of your own, or any that the ranks have."""
        params = {"name": handler, "arguments": keyword_arguments(arguments, keywords), "unsafe": unsafe}
        return values_result(self._ask("call", params, ranks, timeout), spread=True)

    @verb
    def pdb(
        self,
        rank: Annotated[int, Option("the rank to debug (default: 0)", "N", int)] = 0,
        timeout: TimeoutOption = None,
        *,
        command: Annotated[
            Sequence[str] | str | None,
            Option(
                "run this and leave; may be given several times", "COMMAND", repeats=True, flags=("-c", "--command")
            ),
        ] = None,
        take_over: Annotated[bool, Option("take the console from whoever has it")] = False,
    ) -> Any:
        """Open pdb on one rank: a widget in a notebook, and stdin and stdout elsewhere."""
        if command is not None:
            with self.console(rank, timeout, take_over=take_over) as console:
                return Transcript(
                    rank, terminal_console.run_script(console, [command] if isinstance(command, str) else command)
                )
        if in_kernel():
            from dbgext.frontends.notebook_console import NotebookConsole

            return NotebookConsole(
                self.name, lambda rank: self.console(rank, timeout, take_over=take_over), rank
            ).widget
        return terminal_console.interact(self.console(rank, timeout, take_over=take_over))

    @verb
    def save(
        self,
        file: Annotated[str | os.PathLike[str], Option("the zip to write", "FILE", is_positional=True)],
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        locals: Annotated[bool, Option("the variables of your own frames too")] = False,  # noqa: A002
    ) -> Saved:
        """Write a snapshot: one file that the reading verbs take as --job, on any machine and without torch."""
        if self._is_saved:
            raise DbgextError(f"{self.name} is a snapshot already. Copy the file.")
        wanted = _optional_ranks(ranks)
        return saving.save(file, self._asker(timeout), self._source, wanted, locals)

    @verb
    def watch(
        self,
        timeout: TimeoutOption = None,
        *,
        on_hang: Annotated[str | None, Option(plan.ON_HANG_HELP, "COMMAND")] = None,
        output: Annotated[str | os.PathLike[str], Option(plan.OUTPUT_HELP, "FOLDER")] = ".",
        after: Annotated[float | None, Option(plan.AFTER_HELP, "S", seconds)] = None,
        stop: Annotated[bool, Option("end this notebook's watch of the job")] = False,
    ) -> Events | None:
        """Wait for a hang, then show the verdict and save a snapshot. In a notebook, it does so in the background."""
        self._require_live("watch")
        if stop:
            watch.stop(self.name)
            return None
        shortest = None if after is None else seconds(after)
        return watch.start(self, plan.Plan(on_hang, os.fspath(output), shortest, self._timeout(timeout)).checked())

    @verb
    def dashboard(
        self,
        timeout: TimeoutOption = None,
        *,
        interval: Annotated[float, Option("seconds between refreshes (default: 2)", "S", seconds)] = 2.0,
    ) -> Any:
        """Show the verdict and the ranks live: a widget with tabs in a notebook, and a screen of text elsewhere."""
        self._require_live("dashboard")
        if in_kernel():
            from dbgext.frontends.dashboard import Dashboard

            return Dashboard(self, self._timeout(timeout), seconds(interval)).widget
        return screen.show(self, self._timeout(timeout), seconds(interval))

    def monitor(self, timeout: float | None, patience: float, routine: float) -> Monitor:
        """A verdict that is kept current: diagnose after a stall of `patience` seconds, and every `routine` seconds."""
        return Monitor(self._ask, lambda limit: self.diagnose(None, limit), self._timeout(timeout), patience, routine)

    def console(self, rank: int, timeout: float | None = None, *, take_over: bool = False) -> Console:
        """A pdb console for programs: `with job.console(2) as pdb: pdb.run("p loss")`."""
        return Console(self._source, parse_ranks(rank)[0], self._timeout(timeout), take_over)

    @property
    def _is_saved(self) -> bool:
        return isinstance(self._source, SnapshotSource)

    def _run(self, verb_call: Callable[[], Any]) -> Any:
        """A snapshot may be sound as a zip and as JSON, and yet hold what no rank would say."""
        if not isinstance(self._source, SnapshotSource):
            return verb_call()
        try:
            result = verb_call()
            repr(result)  # Results are drawn late.
        except DbgextError:
            raise
        except Exception as error:
            raise self._source.file.damaged(error) from None
        return result

    def _assess(
        self, ranks: list[int] | None, timeout: float | None, with_reason: bool = True
    ) -> tuple[Assessment | StackAssessment, Replies]:
        return diagnosis.assess(self._asker(timeout), ranks, self._source.is_live, with_reason, self._is_saved)

    def _require_live(self, verb_name: str) -> None:
        if self._is_saved or not self._source.is_live:
            raise DbgextError(f"`{verb_name}` needs a live job, and {self.name} is a record of one. Try `diagnose`.")

    def _measure(self, handler: str, params: Json, ranks: Ranks | None, timeout: float | None) -> Replies:
        if self._is_saved or not self._source.is_live:
            return self._ask(handler, params, ranks, timeout)
        wanted = _optional_ranks(ranks)
        return windows.measure(self._ask, handler, params, wanted, self._timeout(timeout))

    def _timeout(self, timeout: float | None) -> float:
        return self.timeout if timeout is None else seconds(timeout)

    def _asker(self, timeout: float | None) -> diagnosis.Ask:
        return lambda handler, params, ranks: self._ask(handler, params, ranks, timeout)

    def _ask(self, handler: str, params: Json, ranks: Ranks | None, timeout: float | None) -> Replies:
        wanted = _optional_ranks(ranks)
        with showing_progress("ranks" if self._source.is_live else "files") as progress:
            replies = self._source.ask(handler, params, wanted, self._timeout(timeout), progress)
        # A few silent ranks are rows. If the whole job is silent, the fault is more likely on the way there.
        states = {answer.body.get("status", {}).get("state") for answer in replies.answers}
        is_silent = states <= {"unreachable"} and not replies.interrupted
        if is_silent and (replies.refusals or (wanted is None and handler not in ("eval", "call"))):
            raise _no_answer(replies)
        return replies

    def _failures(self, replies: Replies, look: Look, *parts: str) -> Failures:
        return failures(replies, *parts, world_size=len(look.rank))


def _optional_ranks(ranks: Ranks | None) -> list[int] | None:
    return None if ranks is None else parse_ranks(ranks)


def _with_recorders(replies: Replies) -> Replies:
    if all(answer.body["status"].get("attached") for answer in replies.answers):
        raise DbgextError(
            "Ranks that were attached to have no agent to read the recorder. Start the job with `dbgext run`."
        )
    return _some_answer(replies)


def _some_answer(replies: Replies) -> Replies:
    """A job that has ended has nothing to show but how it ended."""
    if replies.selected is None and all(answer.body["status"]["state"] == "exited" for answer in replies.answers):
        rank, reason = next(iter(sorted(replies.failures.items())))
        raise DbgextError(f"The job has ended (rank {rank}: {reason}). `diagnose` tells what is known of its end.")
    return replies


def _no_answer(replies: Replies) -> DbgextError:
    reason = Counter(replies.failures.values()).most_common(1)[0][0]
    ranks = [rank for rank, why in replies.failures.items() if why == reason and isinstance(rank, int)]
    hint = "" if ". " in reason else ". Check that the job still runs, and that this host can reach it"
    return DbgextError(f"No rank answered. {name_ranks(ranks).capitalize()}: {reason}{hint}.")
