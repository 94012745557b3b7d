"""The facade. Each verb is a method here, and from that also a magic and a command.

`%load_ext` and `--help` need only the signatures, so each method imports what it works with, and pandas with that.
"""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

from dbgext.frontends.options import (
    DurationOption,
    ExpressionOption,
    FrameOption,
    Option,
    OutputOption,
    RanksOption,
    ReportOption,
    TimeoutOption,
    TraceOption,
    check_expression,
    keyword_arguments,
    megabytes,
    seconds,
)
from dbgext.frontends.registering import verb
from dbgext.gathering import plan
from dbgext.gathering.clock import Clock
from dbgext.protocol import handlers
from dbgext.protocol.collector import without_collector
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.handlers import Query, Reply
from dbgext.protocol.limits import FETCH_LIMIT_MB, checked_duration, checked_rate
from dbgext.protocol.ranksets import Ranks, parse_ranks, select_ranks
from dbgext.protocol.replies import Replies
from dbgext.protocol.text import one_line
from dbgext.views.surroundings import in_kernel

if TYPE_CHECKING:
    from dbgext.gathering.asking import Asker
    from dbgext.gathering.console import Console
    from dbgext.gathering.monitor import Monitor
    from dbgext.results.base import Result, Table
    from dbgext.results.cluster import Reachability, StoreContents
    from dbgext.results.comparison import Comparison
    from dbgext.results.events import Events
    from dbgext.results.heatmap import Heatmap
    from dbgext.results.history import History
    from dbgext.results.profile import Profile
    from dbgext.results.samples import Samples
    from dbgext.results.saved import Saved
    from dbgext.results.stacks import Stacks
    from dbgext.results.verdict import Verdict
    from dbgext.sources.base import Source
    from dbgext.sources.discovery import Target


class Job:
    """A live job, or the logs, dumps, traces and snapshots that one left. Get one from `dbgext.connect`."""

    def __init__(self, source: "Source", timeout: float, clock: Clock = time) -> None:
        self._source, self.timeout, self._clock = source, seconds(timeout), clock

    @classmethod
    def connect(cls, target: "Target" = None, timeout: float = 10.0, *, via: str | None = None) -> "Job":
        from dbgext.sources.discovery import open_target

        return cls(open_target(target, seconds(timeout), via), timeout)

    @property
    def name(self) -> str:
        return self._source.name

    def __repr__(self) -> str:
        from dbgext.sources.files import FileSource
        from dbgext.sources.snapshot import SnapshotSource

        if isinstance(self._source, SnapshotSource):
            saved = self._source.file.manifest
            return one_line(f"<dbgext snapshot {self.name} of {saved.job}, saved {saved.saved}>", 400)
        if isinstance(self._source, FileSource):
            return one_line(f"<dbgext {self._source.contents} in {self.name}>", 400)
        return f"<dbgext job {self.name}>"

    @staticmethod
    def jobs(ended: Annotated[bool, Option("also the jobs that have ended", flags=("--all",))] = False) -> "Table":
        """List this user's live jobs."""
        from dbgext.gathering import readings
        from dbgext.results.jobs import jobs_result

        return jobs_result([job for job in readings.read_jobs() if ended or job.state == "live"])

    @verb
    def ranks(self, ranks: RanksOption = None, timeout: TimeoutOption = None) -> "Table":
        """List each rank's host, pid, process state and progress."""
        from dbgext.gathering import devices
        from dbgext.results.ranks import ranks_result
        from dbgext.tables.ranks import lacking
        from dbgext.tables.reading import read_look

        replies = self._ask(handlers.STATUS({"last": 1}), ranks, timeout)
        look = read_look(replies, self._source.is_live)
        known = devices.read_listed_devices(self._asker(timeout), look, replies)
        return ranks_result(look, lacking(replies, world_size=look.size), known)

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
    ) -> "Stacks":
        """Show the ranks' stacks, merged into one tree."""
        from dbgext.gathering import readings
        from dbgext.results.stacks import Stacks

        replies = self._ask(handlers.STACKS({"native": native, "children": children, "locals": locals}), ranks, timeout)
        return Stacks(readings.not_ended(replies), all_threads, native)

    @verb
    def collectives(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        raw: Annotated[bool, Option("the entries as the recorder wrote them")] = False,
    ) -> "Result":
        """Show the FlightRecorder's entries, aligned across ranks."""
        from dbgext.gathering import readings
        from dbgext.results.collectives import Collectives, raw_result
        from dbgext.tables.last_looks import read_last_look
        from dbgext.tables.ranks import lacking
        from dbgext.tables.reading import raw_entry_table

        replies = readings.with_recorders(self._ask(handlers.COLLECTIVES({"raw": raw}), ranks, timeout))
        look = read_last_look(replies, self._source.is_live)
        missing = lacking(replies, "communication", look.size)
        return raw_result(raw_entry_table(replies), missing) if raw else Collectives(look, missing)

    @verb
    def heatmap(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        by: Annotated[str, Option("what the colour shows", choices=("mismatch", "lag"))] = "mismatch",
        group: Annotated[str | None, Option("only this process group, by name or description", "GROUP")] = None,
        output: OutputOption = None,
    ) -> "Heatmap":
        """Draw ranks against operations, at the place of the fault."""
        from dbgext.analysis.heatmap.build import build_grid
        from dbgext.analysis.heatmap.families import is_description
        from dbgext.analysis.verdict import judge
        from dbgext.gathering import diagnosis, readings
        from dbgext.results.heatmap import Heatmap
        from dbgext.tables.ranks import lacking

        if by not in ("mismatch", "lag"):
            raise DbgextError(f"A heatmap cannot be by {by!r}. Choose mismatch or lag.")
        if output is not None:
            Heatmap.formats.choose(output)
        wanted = _optional_ranks(ranks)
        # All ranks are asked: the majority and the verdict do not depend on which rows are drawn.
        evidence, replies = diagnosis.gather(self._asker(timeout), None, with_reason=False)
        if group is not None and evidence.look.crowd and not is_description(evidence.look, str(group)):
            evidence, replies = diagnosis.gather(self._asker(timeout), None, with_reason=False, may_fold=False)
        readings.with_recorders(replies)
        look, judgement = evidence.look, diagnosis.as_far_as_seen(judge(evidence), replies.interrupted)
        shown = wanted and sorted(select_ranks(wanted, range(look.size) if look.crowd else look.rank, self.name))
        grid = build_grid(evidence, judgement, shown, None if group is None else str(group), by == "lag")
        live_job = self.name if self._asker(timeout).is_running else None
        result = Heatmap(grid, judgement.summary, lacking(replies, "communication", look.size), live_job)
        if output is not None:
            result.save(output)
        return result

    @verb
    def diagnose(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        output: ReportOption = None,
    ) -> "Verdict":
        """Say whether the job is hung, slow or healthy, and name the rank, the cause and the line."""
        from dbgext.gathering import plugins
        from dbgext.gathering.file_diagnosis import FileDiagnosis
        from dbgext.results.verdict import REPORT_FORMATS, write_report
        from dbgext.sources.files import FileSource

        if output is not None:
            REPORT_FORMATS.choose(output)
        wanted = _optional_ranks(ranks)
        if isinstance(self._source, FileSource):
            files = FileDiagnosis(self._source, self._timeout(timeout), wanted)
            verdict: Verdict = files.verdict(partial(plugins.extra_findings, self))
        else:
            verdict = self._diagnose_job(wanted, timeout)
        if output is not None and not verdict.is_interrupted:
            write_report(output, self.name, verdict, lambda: self._report_sections(verdict, ranks, timeout))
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
        output: TraceOption = None,
        perfetto_url: Annotated[str | None, Option("the Perfetto UI that the button opens", "URL")] = None,
    ) -> "Profile":
        """Run torch's profiler on the ranks at the same time, or read trace files, and compare the ranks."""
        from dbgext.gathering.traces import record
        from dbgext.results.profile import Profile, perfetto_address

        if output is not None:
            Profile.formats.choose(output)
        address = perfetto_address(perfetto_url)
        query = handlers.PROFILE(
            {"duration": checked_duration(duration), "shapes": shapes, "memory": memory, "stacks": stacks}
        )
        result = Profile(record(self._asker(timeout), query, _optional_ranks(ranks), all_steps), self.name, address)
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
        output: OutputOption = None,
    ) -> "Samples":
        """Sample the ranks' stacks with py-spy, and draw the slow ranks against the rest."""
        from dbgext.gathering import windows
        from dbgext.results.samples import Samples

        if output is not None:
            Samples.formats.choose(output)
        per_second = (20 if native else 100) if rate is None else checked_rate(rate)
        query = handlers.SAMPLE({"duration": checked_duration(duration), "rate": per_second, "native": native})
        chosen = _optional_ranks(slow)
        result = Samples(windows.measure(self._asker(timeout), query, _optional_ranks(ranks)), chosen, all_threads)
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
    ) -> "Table":
        """Show torch's wait counters: what is active now, and their rates between two looks."""
        from dbgext.gathering import readings

        return readings.read_counters(self._asker(timeout), _optional_ranks(ranks), checked_duration(interval))

    @verb
    def history(
        self, ranks: RanksOption = None, timeout: TimeoutOption = None, *, output: OutputOption = None
    ) -> "History":
        """Draw the ranks' step times, memory and loss over time."""
        from dbgext.gathering import history
        from dbgext.results.history import History
        from dbgext.sources.live import LiveSource

        if output is not None:
            History.formats.choose(output)
        replies = history.read_whole(self._asker(timeout), _optional_ranks(ranks))
        is_sample = ranks is None and len(replies.answers) + len(replies.failures) < replies.world_size
        result = History(replies, is_sample, isinstance(self._source, LiveSource) and self._source.has_ended())
        if output is not None:
            result.save(output)
        return result

    @verb
    def compare(
        self,
        expression: ExpressionOption,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        frame: FrameOption = None,
    ) -> "Comparison":
        """Compare a tensor, module, optimizer or container across the ranks, at one step. It pauses them briefly."""
        from dbgext.gathering import comparing
        from dbgext.results.comparison import Comparison

        self._require_live("compare")
        check_expression(expression)
        return Comparison(
            expression, comparing.read_digests(self._asker(timeout), expression, frame, _optional_ranks(ranks))
        )

    @verb
    def eval(
        self,
        expression: ExpressionOption,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        frame: FrameOption = None,
        device_values: Annotated[bool, Option("read tensors on devices, which blocks on a hung stream")] = False,
        fetch: Annotated[bool, Option("bring the values here, tensors as numpy arrays")] = False,
        limit: Annotated[float, Option("for --fetch, of all ranks together (default: 256)", "MB", megabytes)] = (
            FETCH_LIMIT_MB
        ),
    ) -> "Table":
        """Evaluate an expression on every rank, and group equal values."""
        from dbgext.gathering import fetching
        from dbgext.gathering.console_opening import who_am_i
        from dbgext.results.fetched import Fetched
        from dbgext.results.values import values_result

        check_expression(expression)
        if fetch:
            self._require_live("eval --fetch")
            most = megabytes(limit) * 1e6
            return Fetched(fetching.fetch(self._asker(timeout), expression, frame, _optional_ranks(ranks), most))
        query = handlers.EVAL(
            {"expression": expression, "frame": frame, "device_values": device_values, "user": who_am_i()}
        )
        return values_result(self._ask(query, ranks, timeout))

    @verb
    def store(
        self,
        timeout: TimeoutOption = None,
        *,
        filter: Annotated[str, Option("only the keys that contain this", "TEXT")] = "",  # noqa: A002
    ) -> "StoreContents":
        """List the keys and values of the job's TCPStore, and who has joined. It only reads."""
        from dbgext.gathering import readings

        return readings.read_store(self._asker(timeout), filter)

    @verb
    def env(
        self,
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        show_all: Annotated[bool, Option("also what is the same everywhere", flags=("--all",))] = False,
    ) -> "Table":
        """Show where the ranks' versions, variables, interfaces, devices and scripts differ."""
        from dbgext.results.cluster import settings_result

        replies = self._ask(handlers.ENV({}), ranks, timeout)
        return settings_result(replies, show_all)

    @verb
    def net(self, ranks: RanksOption = None, timeout: TimeoutOption = None) -> "Reachability":
        """Probe which of the job's hosts reach each other and the store, and list stuck connections."""
        from dbgext.analysis.hangs.network import Network
        from dbgext.results.cluster import Reachability
        from dbgext.tables.network import network_tables

        replies = self._ask(handlers.PROBES({}), ranks, timeout)
        return Reachability(Network(*network_tables(replies)), replies.failures)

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
    ) -> "Table":
        """Call a handler on every rank: one of your own, or any that the ranks have."""
        from dbgext.results.values import values_result

        query = handlers.CALL({"name": handler, "arguments": keyword_arguments(arguments, keywords), "unsafe": unsafe})
        return values_result(self._ask(query, ranks, timeout), spread=True)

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
        ranks: Annotated[Ranks | None, Option("debug these ranks as one, like 0-3,7 or all", "RANKS")] = None,
    ) -> object:
        """Open pdb on one rank, or on several as one: a widget in a notebook, and stdin and stdout elsewhere."""
        from dbgext.frontends import terminal_console
        from dbgext.gathering.console_opening import rank_or_ranks
        from dbgext.results.values import Transcript

        chosen = rank_or_ranks(rank, ranks)
        open_console = partial(self.console, timeout=timeout, take_over=take_over)
        if command is not None:
            with open_console(chosen) as console:
                commands = [command] if isinstance(command, str) else command
                return Transcript(console.ranks, terminal_console.run_script(console, commands))
        if in_kernel():
            from dbgext.frontends.notebook_console import NotebookConsole

            return NotebookConsole(self.name, open_console, chosen).widget
        terminal_console.interact(open_console(chosen))
        return None

    @verb
    def save(
        self,
        file: Annotated[str | os.PathLike[str], Option("the zip to write", "FILE", is_positional=True)],
        ranks: RanksOption = None,
        timeout: TimeoutOption = None,
        *,
        locals: Annotated[bool, Option("the variables of your own frames too")] = False,  # noqa: A002
    ) -> "Saved":
        """Write a snapshot: one file that the reading verbs take as --job, on any machine and without torch."""
        from dbgext.gathering import saving
        from dbgext.sources.files import snapshot_in

        if snapshot := snapshot_in(self._source):
            raise DbgextError(f"{snapshot.name} is a snapshot already. Copy the file.")
        wanted = _optional_ranks(ranks)
        return saving.save(file, self._asker(timeout), wanted, locals)

    @verb
    def watch(
        self,
        timeout: TimeoutOption = None,
        *,
        on_hang: Annotated[str | None, Option(plan.ON_HANG_HELP, "COMMAND")] = None,
        output: Annotated[str | os.PathLike[str], Option(plan.OUTPUT_HELP, "FOLDER")] = ".",
        after: Annotated[float | None, Option(plan.AFTER_HELP, "S", seconds)] = None,
        stop: Annotated[bool, Option("end this notebook's watch of the job")] = False,
    ) -> "Events | None":
        """Wait for a hang, then show the verdict and save a snapshot. In a notebook, it does so in the background."""
        from dbgext.frontends import watch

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
    ) -> object:
        """Show the verdict and the ranks live: a widget with tabs in a notebook, and a screen of text elsewhere."""
        from dbgext.frontends import screen

        self._require_live("dashboard")
        if in_kernel():
            from dbgext.frontends.dashboard import Dashboard

            return Dashboard(self, self._timeout(timeout), seconds(interval)).widget
        return screen.show(self, self._timeout(timeout), seconds(interval))

    def monitor(self, timeout: float | None, patience: float, routine: float) -> "Monitor":
        """A verdict that is kept current: diagnose after a stall of `patience` seconds, and every `routine` seconds."""
        from dbgext.gathering.monitor import Monitor

        return Monitor(self._asker(timeout), lambda limit: self.diagnose(None, limit), patience, routine)

    def console(
        self, rank: Ranks = 0, timeout: float | None = None, *, take_over: bool = False, ranks: Ranks | None = None
    ) -> "Console":
        """A pdb console for programs, on one rank or several: `with job.console("0-3") as pdb: pdb.run("p loss")`."""
        from dbgext.gathering.console import Console
        from dbgext.gathering.console_opening import rank_or_ranks

        return Console(self._source, rank_or_ranks(rank, ranks), self._timeout(timeout), take_over)

    def notice_of_end(self) -> str:
        """If this job has ended and another is live, their names and how to switch. Otherwise it is empty."""
        from dbgext.gathering.successors import succession_of

        succession = succession_of(self._source)
        return succession.notice if succession else ""

    def notice_of_choice(self) -> str:
        """Which of the target's files were left out, and how to read them. Mostly it is empty."""
        from dbgext.sources.files import FileSource

        return " ".join(self._source.notes) if isinstance(self._source, FileSource) else ""

    @without_collector
    def _diagnose_job(self, ranks: list[int] | None, timeout: float | None) -> "Verdict":
        from dbgext.analysis.verdict import judge
        from dbgext.gathering import diagnosis, plugins
        from dbgext.gathering.successors import succession_of
        from dbgext.results.verdict import Verdict
        from dbgext.tables.ranks import lacking

        evidence, replies = diagnosis.gather(self._asker(timeout), ranks)
        judgement = diagnosis.as_far_as_seen(judge(evidence), replies.interrupted)
        if succession := succession_of(self._source):
            judgement.summary += f" {succession.names}"
        missing = lacking(replies, world_size=evidence.look.size)
        if not replies.interrupted:
            judgement.findings += plugins.extra_findings(self, Verdict(judgement, missing))
        return Verdict(judgement, missing)

    def _report_sections(self, verdict: "Verdict", ranks: Ranks | None, timeout: float | None) -> "dict[str, Result]":
        """A verb that the source lacks, as dumps lack stacks, gets no section."""
        from dbgext.results.file_verdict import FileVerdict

        verbs: dict[str, Callable[[], Result]] = {
            "Stacks": lambda: self.stacks(ranks, timeout),
            "Heatmap": lambda: self.heatmap(ranks, timeout, by="lag" if verdict.state == "slow" else "mismatch"),
            "Collectives": lambda: self.collectives(ranks, timeout),
            "History": lambda: self.history(ranks, timeout),
            "Ranks": lambda: self.ranks(ranks, timeout),
            "Set-up": lambda: self.env(ranks, timeout, show_all=True),
        }
        sections: dict[str, Result] = {}
        for title, run_verb in verbs.items():
            with contextlib.suppress(DbgextError):
                sections[title] = run_verb()
                if sections[title].is_interrupted:
                    raise Interruption
        if isinstance(verdict, FileVerdict) and verdict.profile:
            sections["Profile"] = verdict.profile
        return sections

    def _require_live(self, verb_name: str) -> None:
        if not self._asker(None).is_running:
            raise DbgextError(f"`{verb_name}` needs a live job, and {self.name} is a record of one. Try `diagnose`.")

    def _timeout(self, timeout: float | None) -> float:
        return self.timeout if timeout is None else seconds(timeout)

    def _asker(self, timeout: float | None) -> "Asker":
        from dbgext.gathering.asking import Asker

        return Asker(self._source, self._timeout(timeout), self._clock)

    def _ask(self, query: Query[Reply], ranks: Ranks | None, timeout: float | None) -> Replies[Reply]:
        return self._asker(timeout)(query, _optional_ranks(ranks))


def _optional_ranks(ranks: Ranks | None) -> list[int] | None:
    return None if ranks is None else parse_ranks(ranks)
