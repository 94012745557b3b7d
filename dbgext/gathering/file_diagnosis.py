"""`diagnose` on files: each kind is judged alone, and `analysis.accounts` makes one verdict of those."""

from collections.abc import Callable
from dataclasses import replace

from dbgext.analysis.accounts.account import Account, Witness
from dbgext.analysis.accounts.merging import combine
from dbgext.analysis.explain.findings import Finding
from dbgext.analysis.verdict import judge
from dbgext.gathering import diagnosis
from dbgext.gathering.asking import Asker
from dbgext.gathering.traces import record
from dbgext.protocol import handlers
from dbgext.protocol.errors import DbgextError, Interruption, SeveralRunsError
from dbgext.protocol.failures import Code, Failure, Failures
from dbgext.results.file_verdict import FileVerdict
from dbgext.results.profile import Profile, perfetto_address
from dbgext.results.trace_verdict import judge_traces
from dbgext.results.verdict import Verdict
from dbgext.sources.dumps import DumpSource, last_issue_time
from dbgext.sources.file_kinds import Kind
from dbgext.sources.files import FileSource
from dbgext.sources.snapshot import SnapshotSource
from dbgext.tables.groups import DEFAULT_DESC
from dbgext.tables.look import Look
from dbgext.tables.ranks import lacking


class _OnlyStrayError(DbgextError):
    """Nothing is wrong with the files, but they are not a job's."""


class FileDiagnosis:
    def __init__(self, source: FileSource, timeout: float, ranks: list[int] | None) -> None:
        self._source, self._timeout, self._ranks = source, timeout, ranks
        self._accounts: dict[Account, Failures] = {}
        self._errors: dict[Witness, DbgextError] = {}
        self._notes = list(source.notes)
        self._profile: Profile | None = None
        self._is_interrupted = False

    def verdict(self, plug_ins: Callable[[Verdict], list[Finding]]) -> FileVerdict:
        """One kind of file that cannot be read is a row among the failures. It is an error only if none can be."""
        source = self._source
        if snapshot := source.snapshot:
            self._hear("snapshot", lambda: self._judge_record("snapshot", snapshot))
        if (dumps := source.dumps) and source.files[Kind.DUMP]:
            self._hear("dumps", lambda: self._judge_record("dumps", dumps))
        has_record = bool(self._accounts)
        if source.logs:
            self._hear("log", self._judge_logs)
        if dumps and source.files[Kind.TRACE]:
            self._hear("traces", lambda: self._judge_traces(dumps))
        if not self._accounts:
            raise self._no_account()
        combined = combine(list(self._accounts))
        combined = replace(combined, notes=self._notes + combined.notes)
        failures = self._all_failures(combined.rests_on)
        if has_record and not self._is_interrupted:  # Plug-ins ask the job's other verbs.
            combined.judgement.findings += plug_ins(Verdict(combined.judgement, failures))
        return FileVerdict(combined, failures, self._profile)

    def _hear(self, witness: Witness, read: Callable[[], tuple[Account, Failures]]) -> None:
        if self._is_interrupted:
            return
        try:
            account, failures = read()
        except SeveralRunsError:
            raise
        except DbgextError as error:
            self._errors[witness] = error
        else:
            self._accounts[account] = failures

    def _judge_record(self, witness: Witness, source: SnapshotSource | DumpSource) -> tuple[Account, Failures]:
        evidence, replies = diagnosis.gather(Asker(source, self._timeout), self._ranks)
        look, self._is_interrupted = evidence.look, replies.interrupted
        judgement = diagnosis.as_far_as_seen(judge(evidence), replies.interrupted)
        # gloo's dumps do not say how large the job is.
        is_size_known = look.is_live or any(g.members_known and g.desc == DEFAULT_DESC for g in look.group.values())
        moment = _latest_time(evidence.ended or look) or last_issue_time(replies)
        account = Account(
            witness,
            judgement,
            files=(source.name,) if witness == "snapshot" else tuple(look.ranks["path"].dropna()),
            fewest_ranks=look.size,
            world_size=look.size if is_size_known else None,
            span=(moment, moment) if moment else None,
            is_of_running_job=look.is_live and not evidence.ended,
        )
        return account, lacking(replies, world_size=look.size)

    def _judge_logs(self) -> tuple[Account, Failures]:
        # Only now: the log reader would add a twentieth to the start of every command.
        from dbgext.gathering.log_account import read_logs
        from dbgext.gathering.logs import NotALogError

        near = next((account.span[1] for account in self._accounts if account.span), None)
        try:
            heard = read_logs(self._source, near)
        except NotALogError as error:
            raise _OnlyStrayError(str(error)) from None
        if self._ranks is not None:
            self._notes.append("A log is judged whole, whatever --ranks says.")
        return heard

    def _judge_traces(self, traces: DumpSource) -> tuple[Account, Failures]:
        recording = record(
            Asker(traces, self._timeout), handlers.PROFILE({"duration": 0}), self._ranks, all_steps=False
        )
        self._profile = profile = Profile(recording, traces.name, perfetto_address(None))
        if profile.is_interrupted:
            raise Interruption
        files = tuple(map(self._source.files.shown, self._source.files[Kind.TRACE]))
        return Account("traces", judge_traces(profile), files), recording.failures

    def _all_failures(self, counted: list[Account]) -> Failures:
        """Of a rank, the leading account's reason."""
        failures = dict(self._source.failures)
        for account in [*counted, *self._accounts]:
            for subject, failure in self._accounts[account].items():
                failures.setdefault(subject, failure)
        for witness, error in self._errors.items():
            if not isinstance(error, _OnlyStrayError):
                failures[witness] = Failure(Code.UNREADABLE, self._source.files.shown(error))
        return failures

    def _no_account(self) -> DbgextError:
        """Damage says more than a text file that is no log."""
        errors = sorted(self._errors.values(), key=lambda error: isinstance(error, _OnlyStrayError))
        reason = next(iter(self._source.failures.values()), errors[0])
        return DbgextError(self._source.files.shown(reason))


def _latest_time(look: Look) -> float:
    """On the ranks' own clocks, or 0. A snapshot of a job that has ended may be saved days later."""
    exits = look.ranks["exit_time"].dropna()
    return float(max(exits if len(exits) == look.size else look.ranks["time"].dropna(), default=0.0))
