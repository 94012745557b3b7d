"""Turns the lines of one file into events, and keeps the state of the messages that take several lines."""

import re

from dbgext.protocol.log_lines import Cues, Line
from dbgext.protocol.places import Stack, is_in_torch
from dbgext.tables.logs import beginnings, cluster_messages, launcher_messages, summaries, torch_messages
from dbgext.tables.logs.events import (
    Error,
    Event,
    Exit,
    Introduction,
    LastOutput,
    Log,
    Quote,
    SlurmJob,
    Standing,
    Stood,
    StoodBy,
    Stop,
    Termination,
    Timeout,
    Who,
)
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
# How mp.spawn and Ray Train head a worker's traceback.
_QUOTING = ("terminated with the following error", " Error Snippet]")
_QUOTED_RANKS = re.compile(r"-- Process (\d{1,4}) terminated|\[Rank (\d{1,7}(?:,\d{1,7}){0,99}) Error Snippet")
_OTHER_THREAD = "Thread 0x0000"
_STACK_DUMPS = ("Stack trace of the failed collective:", "Current thread 0x", _OTHER_THREAD)
CUES = Cues(
    all=(*_FORMS, HEADER, _TAGGED_HEADER, *_FOREWORDS, *_QUOTING, *_STACK_DUMPS, *summaries.CUES),
    hints=(*_FOREWORDS, _OTHER_THREAD, *(cue for cue, forms in _FORMS.items() if all(form.is_hint for form in forms))),
    heading=HEADER,
)

_SIGNS = (
    *("torch.distributed", "torch/distributed", "torchrun", "NCCL ", "ProcessGroup", "c10d", "gloo/"),
    *("[Gloo]", "]<stderr>:", "]<stdout>:", "DeepSpeed info", "accelerate launch", "slurmstepd", "srun: "),
)
_RANK_TAGS = re.compile(r"\[rank(\d{1,7})\]:(?!\[rank)")
_OF_ONE_RANK = re.compile(r"attempt_(\d{1,6})/(\d{1,4})/std(?:out|err)\.log")
_OF_SLURM_JOB = re.compile(r"(?:^|/)slurm-(\d{1,12})\.(?:out|err)")
_PATIENCE = 100  # Lines of others after which a traceback is taken to have been cut off.
_FOREWORD_REACH = 50  # Lines.
_QUOTED = 320  # Characters.
_BEFORE_A_CUE = 200
_LAST_LINES = 3


class LogReader:
    def __init__(self, name: str, path: str) -> None:
        self.log = Log(name)
        self.wants_next = False
        self._line, self._order = Line(0, "", ()), 0
        self._local: int | None = None
        self._open: dict[Who, Traceback | StackDump] = {}
        self._in_a_message: Who | None = None  # Whose exception has just come. Its message may go on.
        self._patience = self._series_lasts_to = 0
        self._forewords: dict[Who, tuple[int, Foreword]] = {}
        self._last_error: dict[Who, Error] = {}
        self._summaries = summaries.Summaries()
        self._stacks: dict[Stack, Stack] = {}  # Thousands of ranks have the same.
        if found := _OF_ONE_RANK.search(path):
            self.log.folder, self.log.attempt, self._local = path[: found.start()], int(found[1]), int(found[2])
            self.log.events.append(Introduction(self._quote(Who()), Who(local=self._local)))
        if found := _OF_SLURM_JOB.search(path):
            self.log.events.append(SlurmJob(self._quote(Who()), int(found[1])))

    def read(self, line: Line) -> None:
        self._line = line
        self._patience -= 1
        for speaker, message in messages_in(line.text, line.opening):
            self._order += 1
            if self._in_a_message not in (None, speaker):
                self._end_message()
            if line.cues:
                self._read_message(speaker, message)
            elif speaker in self._open:
                self._continue(speaker, message)
        if self._patience <= 0:
            self._open.clear()
        self.wants_next = bool(self._open)

    def begin_with(self, text: str) -> None:
        """`text` is the start of the file, before any line of it is read."""
        self._open = {speaker: Traceback.without_header(speaker) for speaker in beginnings.open_tracebacks(text)}
        self._patience, self.wants_next = _PATIENCE, bool(self._open)
        self.log.begins_late = bool(self._open) or beginnings.is_within_an_end(text)

    def glance_at(self, text: str) -> None:
        """A part of the file, for what any of its lines may show: that it is of a distributed job, and which ranks."""
        ranks = sorted(set(map(int, _RANK_TAGS.findall(text))))
        self.log.is_distributed |= bool(ranks) or any(sign in text for sign in _SIGNS)
        self.log.events += [Introduction(self._quote(Who(rank=rank)), Who(rank=rank)) for rank in ranks]

    def end_with(self, text: str, line_feeds: int) -> None:
        """`text` is the end of the file, which has so many line feeds."""
        self.log.cut_line = None if text.endswith("\n") else line_feeds + 1
        for number, shown in _last_lines(text, line_feeds + 1):
            self.log.last_lines.append(Quote(self.log.name, number, self._order + 1, shown, Who(), time_in(shown)))

    def _end_message(self) -> None:
        """Another's line has come between."""
        speaker, self._in_a_message = self._in_a_message, None
        if speaker and isinstance(passage := self._open.get(speaker), Traceback) and not passage.awaits_an_error:
            del self._open[speaker]

    def _read_message(self, speaker: Who, message: str) -> None:
        if HEADER in message:
            self._begin_traceback(speaker, message)
        elif speaker in self._open:
            self._continue(speaker, message)
        for cue in filter(message.__contains__, dict.fromkeys(self._line.cues)):
            if cue in _FORMS:
                self._read_forms(cue, speaker, message)
            elif cue in _FOREWORDS:
                self._forewords[speaker] = self._line.number, _FOREWORDS[cue]
            elif cue in _QUOTING:
                self._note_quoted_ranks(speaker, message)
            elif cue in _STACK_DUMPS:
                self._begin_stack_dump(speaker, message)
            elif cue in summaries.CUES and (entry := self._summaries.read(self._quote(speaker), message)):
                self.log.events.append(entry)
                self.log.is_distributed = True

    def _read_forms(self, cue: str, speaker: Who, message: str) -> None:
        for form in _FORMS[cue]:
            if found := form.pattern.search(message):
                meant = form.meaning(self._quote(author(speaker, message)), found)
                told = meant if isinstance(meant, list) else [meant]
                self._note_last_output(told)
                self.log.events += told
                self.log.is_distributed |= form.is_sign

    def _note_last_output(self, told: list[Event]) -> None:
        """Only before the first of a series of such messages."""
        if not any(isinstance(event, Stop | Exit | Termination | Timeout) for event in told):
            return
        if self._line.number > self._series_lasts_to:
            lines = _last_lines(self._line.before, self._line.number)
            self.log.events += [LastOutput(told[0].at, lines)] if lines else []
        self._series_lasts_to = self._line.number + _PATIENCE

    def _begin_traceback(self, speaker: Who, message: str) -> None:
        self._patience = _PATIENCE
        traceback = self._open.get(speaker)
        if not (isinstance(traceback, Traceback) and traceback.awaits_an_error and speaker.rank is None):
            foreword = self._foreword_to(speaker, message)
            traceback = self._open[speaker] = Traceback.begin(speaker, message, foreword, self._last_error.get(speaker))
        traceback.headers += message.count(HEADER)
        traceback.read_frames(self._line.indented)

    def _foreword_to(self, speaker: Who, header: str) -> Foreword:
        line, foreword = self._forewords.pop(speaker, (0, Foreword()))
        if "traceback : " in header and (worker := self._summaries.latest_worker(speaker)):
            return Foreword(raisers=(worker,))
        return foreword if self._line.number - line <= _FOREWORD_REACH else Foreword()

    def _note_quoted_ranks(self, speaker: Who, message: str) -> None:
        if not (found := _QUOTED_RANKS.search(message)):
            return
        of_ray = tuple(Who(rank=int(rank)) for rank in (found[2] or "").split(",") if rank)
        raisers = of_ray or (speaker._replace(local=int(found[1])),)
        self._forewords[speaker] = self._line.number, Foreword(raisers=raisers)
        self._open.pop(speaker, None)
        self.log.is_distributed = True

    def _begin_stack_dump(self, speaker: Who, message: str) -> None:
        """torch writes the frames in one piece with the heading, so that only the heading has its tag."""
        kind = StoodBy if _OTHER_THREAD in message else Stood
        stood = kind(self._quote(author(speaker, message)), ())
        self.log.events.append(stood)
        is_tagged_by_torch = stood.at.speaker.rank is not None
        self._open[speaker._replace(rank=None) if is_tagged_by_torch else speaker] = StackDump(stood)
        self._patience = _PATIENCE

    def _continue(self, speaker: Who, message: str) -> None:
        passage = self._open[speaker]
        if isinstance(passage, StackDump):
            passage.read(message)
        else:
            for error in passage.read(message, self._quote):
                self._note_error(speaker, error)
        if "File " in message:
            self._patience = _PATIENCE + len(self._open)
        if passage.is_over:
            del self._open[speaker]

    def _note_error(self, speaker: Who, error: Error) -> None:
        error.who, error.stack = self._in_this_file(error.who), self._stacks.setdefault(error.stack, error.stack)
        self._last_error[speaker], self._in_a_message = error, speaker
        self.log.events.append(error)
        if not self.log.is_distributed:
            is_in_a_group = any(is_in_torch(frame.file, "torch.distributed") for frame in error.stack)
            self.log.is_distributed = is_in_a_group or speaker.rank is not None

    def _in_this_file(self, who: Who) -> Who:
        return who if self._local is None else who._replace(local=self._local)

    def _quote(self, speaker: Who) -> Quote:
        """Of a long line, the part about its cue."""
        text, cues = self._line.text, self._line.cues
        start = max(text.find(cues[0]) - _BEFORE_A_CUE, 0) if cues and len(text) > _QUOTED else 0
        shown = f"{'…' * bool(start)}{text[start : start + _QUOTED]}"
        return Quote(self.log.name, self._line.number, self._order, shown, self._in_this_file(speaker), time_in(text))


def _last_lines(text: str, last_number: int) -> list[tuple[int, str]]:
    """With their numbers, each as a terminal would leave it. C++ frames say nothing to whoever reads a verdict."""
    lines = text.split("\n")
    shown = (line.rstrip().rpartition("\r")[2][:_QUOTED] for line in lines)
    numbered = enumerate(shown, last_number + 1 - len(lines))
    return [(number, line) for number, line in numbered if line.strip() and "frame #" not in line][-_LAST_LINES:]
