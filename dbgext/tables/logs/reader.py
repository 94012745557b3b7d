"""Turns the lines of one file into events, and keeps the state of the messages that take several lines."""

import re
from dataclasses import replace

from dbgext.protocol.log_lines import Line
from dbgext.protocol.places import Stack, is_in_torch
from dbgext.tables.logs import cluster_messages, launcher_messages, torch_messages
from dbgext.tables.logs.events import Error, Exit, Introduction, Log, Quote, SlurmJob, Standing, Stood, Who
from dbgext.tables.logs.launcher_messages import exit_code, worker_of
from dbgext.tables.logs.prefixes import author, messages_in, time_in
from dbgext.tables.logs.tracebacks import HEADER, Foreword, StackDump, Traceback

_FORMS = torch_messages.forms.by_cue | launcher_messages.forms.by_cue | cluster_messages.forms.by_cue
_TAGGED_HEADER = f"]: {HEADER}"  # A cue of its own, so that a flood of caught tracebacks hides no uncaught one.
_FOREWORDS = {
    "Exception ignored ": Foreword(Standing.SURVIVED),
    "--- Logging error ---": Foreword(Standing.SURVIVED),
    "During handling of the above exception": Foreword(is_chained=True),
    "was the direct cause of the following": Foreword(is_chained=True),
}
_NAMES_ITS_RANK = ("terminated with the following error", " Error Snippet]")
_NAMED_RANK = re.compile(r"-- Process (\d{1,4}) terminated|\[Rank (\d{1,7}) Error Snippet")
_STACK_DUMPS = ("Stack trace of the failed collective", "Current thread 0x")
_SUMMARY_CUES = ("host      :", "(local_rank: ", "exitcode  :")
_SUMMARY = re.compile(
    r"host +: (?P<host>\S{1,200})"
    r"|rank *: (?P<rank>\d{1,7}) \(local_rank: (?P<local>\d{1,4})\)"
    r"|exitcode *: (?P<code>-?\d{1,4}) \(pid: (?P<pid>\d{1,9})\)"
)
_OWN_CUES = (HEADER, _TAGGED_HEADER, *_FOREWORDS, *_NAMES_ITS_RANK, *_STACK_DUMPS, *_SUMMARY_CUES)
CUES = (*_FORMS, *_OWN_CUES)
HINTS = tuple(cue for cue, forms in _FORMS.items() if all(form.is_hint for form in forms))

_SIGN = re.compile(
    r"\[rank\d+\]:|torch[./]distributed|torchrun|NCCL (INFO|WARN|version)|ProcessGroup|\[c10d\]|slurmstepd"
)
_RANK_TAGS = re.compile(r"\[rank(\d{1,7})\]:(?!\[rank)")
_OF_ONE_RANK = re.compile(r"attempt_(\d{1,6})/(\d{1,4})/(?:std(?:out|err)\.log|error\.json)")
_OF_SLURM_JOB = re.compile(r"(?:^|/)slurm-(\d{1,12})\.(?:out|err)")
_PATIENCE = 100  # Lines of others after which a traceback is taken to have been cut off.
_FOREWORD_REACH = 50  # Lines.
_QUOTED = 500
_LAST_LINES = 3


class LogReader:
    def __init__(self, name: str, path: str) -> None:
        self.log = Log(name)
        self._local: int | None = None
        if found := _OF_ONE_RANK.search(path):
            self.log.folder, self.log.attempt, self._local = path[: found.start()], int(found[1]), int(found[2])
        self._line, self._order = Line(0, "", ()), 0
        self._open: dict[Who, Traceback | StackDump] = {}
        self._patience = 0
        self._forewords: dict[Who, tuple[int, Foreword]] = {}
        self._last_error: dict[Who, Error] = {}
        self._entries: dict[Who, Exit] = {}  # Of torchrun's summaries, as far as they have been read.
        self._stacks: dict[Stack, Stack] = {}
        self.wants_next = False
        if found := _OF_SLURM_JOB.search(path):
            self.log.events.append(SlurmJob(self._quote(Who()), int(found[1])))
        if self._local is not None:
            self.log.events.append(Introduction(self._quote(Who()), Who(local=self._local)))

    def read(self, line: Line) -> None:
        self._line = line
        self._patience -= 1
        for speaker, message in messages_in(line.text, line.opening):
            self._order += 1
            if line.cues or speaker in self._open:
                self._read_message(speaker, message)
        if self._patience <= 0:
            self._open.clear()
        self.wants_next = bool(self._open)

    def glance_at(self, text: str, line: int) -> None:
        """A part of the file, for what any of its lines may show: that it is of a distributed job, and which ranks."""
        self.log.is_distributed |= bool(_SIGN.search(text))
        at = Quote(self.log.name, line, self._order, "", Who(), "")
        ranks = sorted(set(map(int, _RANK_TAGS.findall(text))))
        self.log.events += [Introduction(at, Who(rank=rank)) for rank in ranks]

    def end_with(self, text: str, line_feeds: int) -> None:
        """`text` is the end of the file, which has so many line feeds."""
        lines = text.split("\n")
        numbered = enumerate(lines, line_feeds + 2 - len(lines))
        for number, whole in [each for each in numbered if each[1].strip()][-_LAST_LINES:]:
            shown = whole.rstrip().rpartition("\r")[2][:_QUOTED]
            self.log.last_lines.append(Quote(self.log.name, number, self._order + 1, shown, Who(), time_in(shown)))

    def _read_message(self, speaker: Who, message: str) -> None:
        cues = [cue for cue in dict.fromkeys(self._line.cues) if cue in message or cue == _TAGGED_HEADER]
        if cues and HEADER in message:
            self._begin_traceback(speaker, message)
        elif speaker in self._open:
            self._continue(speaker, message)
        for cue in cues:
            if cue in _FORMS:
                self._read_forms(cue, speaker, message)
            elif cue in _FOREWORDS:
                self._forewords[speaker] = self._line.number, _FOREWORDS[cue]
            elif cue in _NAMES_ITS_RANK:
                self._note_named_rank(speaker, message)
            elif cue in _STACK_DUMPS:
                self._begin_stack_dump(speaker, message)
            elif cue in _SUMMARY_CUES:
                self._read_summary(speaker, message)

    def _read_forms(self, cue: str, speaker: Who, message: str) -> None:
        for form in _FORMS[cue]:
            if found := form.pattern.search(message):
                told = form.meaning(self._quote(author(speaker, message)), found)
                self.log.events += told if isinstance(told, list) else [told]
                self.log.is_distributed |= form.is_sign

    def _begin_traceback(self, speaker: Who, message: str) -> None:
        self._patience = _PATIENCE
        shared = self._open.get(speaker)
        if isinstance(shared, Traceback) and shared.awaited and speaker.rank is None:
            shared.awaited += message.count(HEADER)
            return
        line, foreword = self._forewords.pop(speaker, (0, Foreword()))
        if "traceback : " in message and speaker in self._entries:
            foreword = Foreword(Standing.FATAL, self._entries[speaker].who)
        elif self._line.number - line > _FOREWORD_REACH:
            foreword = Foreword()
        traceback = Traceback.begin(speaker, message, foreword, self._last_error.get(speaker))
        traceback.awaited = message.count(HEADER)
        self._open[speaker] = traceback

    def _begin_stack_dump(self, speaker: Who, message: str) -> None:
        """Torch writes the frames in one piece with the heading, so that only the heading has its tag."""
        stood = Stood(self._quote(author(speaker, message)), ())
        self.log.events.append(stood)
        is_tagged_by_torch = stood.at.speaker.rank is not None
        self._open[speaker._replace(rank=None) if is_tagged_by_torch else speaker] = StackDump(stood)
        self._patience = _PATIENCE

    def _continue(self, speaker: Who, message: str) -> None:
        passage = self._open[speaker]
        if isinstance(passage, StackDump):
            passage.read(message)
        elif error := passage.read(message, self._quote, lambda stack: self._stacks.setdefault(stack, stack)):
            self._note_error(speaker, error)
        if speaker.rank is not None or "File " in message:
            self._patience = _PATIENCE
        if passage.is_over:
            del self._open[speaker]

    def _note_error(self, speaker: Who, error: Error) -> None:
        error.who = self._in_this_file(error.who)
        if error.origin and (previous := self._last_error.get(speaker)):
            previous.standing = Standing.SURVIVED  # The new one stands for the whole chain.
        self._last_error[speaker] = error
        self.log.events.append(error)
        if not self.log.is_distributed:
            self.log.is_distributed = any(is_in_torch(frame.file, "torch.distributed") for frame in error.stack)

    def _note_named_rank(self, speaker: Who, message: str) -> None:
        if found := _NAMED_RANK.search(message):
            who = speaker._replace(local=int(found[1])) if found[1] else Who(rank=int(found[2]))
            self._forewords[speaker] = self._line.number, Foreword(Standing.FATAL, who)
            self._open.pop(speaker, None)
            self.log.is_distributed = True

    def _read_summary(self, speaker: Who, message: str) -> None:
        if not (found := _SUMMARY.search(message)):
            return
        at = self._quote(speaker)
        entry = self._entries.get(speaker) or Exit(at, worker_of(at), None)
        if found["host"]:
            entry = Exit(at, worker_of(at), None, host=found["host"])
        elif found["rank"]:
            entry = replace(entry, who=worker_of(at, int(found["rank"]), int(found["local"])))
        else:
            entry = replace(entry, at=at, who=entry.who._replace(pid=int(found["pid"])), code=exit_code(found["code"]))
            self.log.events.append(entry)
            self.log.is_distributed = True
        self._entries[speaker] = entry

    def _in_this_file(self, who: Who) -> Who:
        return who if self._local is None else who._replace(local=self._local)

    def _quote(self, speaker: Who) -> Quote:
        text = self._line.text
        who = self._in_this_file(speaker)
        return Quote(self.log.name, self._line.number, self._order, text[:_QUOTED], who, time_in(text))
