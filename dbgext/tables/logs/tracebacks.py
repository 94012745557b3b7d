"""Python's tracebacks, which take many lines, and which the lines of other ranks interrupt."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from dbgext.protocol.places import Frame, Stack
from dbgext.tables.logs.events import Error, Quote, Standing, Stood, Who
from dbgext.tables.logs.prefixes import author

HEADER = "Traceback (most recent call last)"
_MOST_FRAMES = 200  # The innermost are kept.
_MOST_TEXT = 1000
_MORE_LINES = 3  # Of an exception's message.
_FRAME = re.compile(
    r'File "([^"]{1,500})", line (\d{1,9})(?:,? in ([^\s^]{1,200}))?'
)  # A syntax error has no function.
_RICH_FRAME = re.compile(r"│ (\S{1,500}):(\d{1,9}) in (\S{1,200})")
_TORCH_FRAME = re.compile(r"#\d{1,4} (\S{1,200}) from (\S{1,500}):(\d{1,9})")
_ANY_TYPE = re.compile(r"[A-Za-z_][\w.<>]{0,200}(?:\(\w{1,80}\))?(?::|$)")
# Among lines with no prefix, a type must look like one: `Epoch: 3` does not.
_PLAIN_TYPE = re.compile(
    r"(?:[\w.<>]{0,200}(?:Error|Exception|Interrupt|Exit|Iteration|Timeout)\w{0,40}(?:\(\w{1,80}\))?"
    r"|(?:[a-z_][\w<>]{0,40}\.){1,9}(?:[A-Z]\w{1,80}|\w{0,9}error|timeout)) ?(?::|$)"
)
_TYPE_TWICE = re.compile(r"^([\w.]{1,100})\1+(?:: )*(?=: |$)")
# Ray puts a remote traceback, with no header, in the message of this one.
_OF_A_RAY_TASK = re.compile(r"ray\.exceptions\.RayTaskError.{0,300}?\(pid=(\d{1,9})")
# torch.distributed.checkpoint has every rank raise, and quote the tracebacks of those that failed.
_OF_A_CHECKPOINT = re.compile(r"call last\): \(RANK (\d{1,7})\)")
_WARNS = re.compile(r"(?i:warn)|\b(?:INFO|DEBUG)\b|(?:^|\[)[WIV]\d{4} ")
_CERTAIN = (Standing.SURVIVED, Standing.FATAL)
_NUMBER = re.compile(r"\d+")
_OF_A_GROUP = "  + Exception Group "  # Before its header. Its other lines have a bar there.
_GOES_ON = ("nccl", " ", "CUDA ", "For debugging", "Last error:")


def _frames_in(text: str) -> Stack:
    found = _RICH_FRAME.findall(text) if "│" in text else _FRAME.findall(text)
    return tuple(Frame(function or "<module>", file, int(line)) for file, line, function in found)


_alike_frames_in = functools.lru_cache(maxsize=16)(_frames_in)  # Thousands of ranks print the same.


@functools.lru_cache(maxsize=16)
def _any_numbers_in(lead: str) -> re.Pattern[str]:
    return re.compile(r"\d{1,20}".join(map(re.escape, lead.split("0"))))


@dataclass(frozen=True)
class Foreword:
    """What the lines before a traceback have said of it."""

    standing: Standing | None = None
    raisers: tuple[Who, ...] = ()  # Where a launcher quotes it.
    is_chained: bool = False


@dataclass
class Traceback:
    """Ranks with no prefix share one, so it ends after as many exceptions as it had headers."""

    writer: Who
    raisers: tuple[Who, ...]
    lead: str  # What stood before the header. A logger repeats it before each line.
    standing: Standing | None  # None until its frames show it.
    origin: Error | None = None
    supersedes: Error | None = None  # Its own error will stand for that one too.
    headers: int = 0
    errors: list[Error] = field(default_factory=list)
    _ended: int = 0
    _frames: list[Frame] = field(default_factory=list)
    _starts_at_top: bool = False
    _lines_left: int = _MORE_LINES

    @classmethod
    def begin(cls, speaker: Who, message: str, foreword: Foreword, previous: Error | None) -> "Traceback":
        lead = message[: message.index(HEADER)]
        writer = author(speaker, message)
        is_nested = lead.endswith("Original ")  # A DataLoader worker's, inside the message of the rank's own.
        if previous and (foreword.is_chained or is_nested):
            standing = previous.standing if is_nested or previous.standing in _CERTAIN else None
            return cls(
                writer, (previous.who,), lead.removesuffix("Original "), standing, previous.origin or previous, previous
            )
        if previous and (failed := _OF_A_CHECKPOINT.search(message)):
            raiser, relay = Who(rank=int(failed[1])), previous if "CheckpointException" in previous.text else None
            return cls(writer, (raiser,), lead, previous.standing, supersedes=relay, _frames=list(previous.stack))
        if foreword.raisers:
            return cls(writer, foreword.raisers, lead.partition("traceback : ")[0], Standing.FATAL)
        standing = Standing.SURVIVED if _WARNS.search(lead) else foreword.standing
        if lead in (" ", f" {_OF_A_GROUP}") and speaker.rank is not None:
            standing = Standing.FATAL  # Only torch's hook for uncaught exceptions writes the tag and a space.
        return cls(writer, (writer,), lead.replace(_OF_A_GROUP, "  | "), standing)

    @classmethod
    def without_header(cls, speaker: Who) -> "Traceback":
        """An uncaught one, of which the log has only the rest."""
        return cls(speaker, (speaker,), " ", Standing.FATAL, headers=1)

    @property
    def awaits_an_error(self) -> bool:
        return self._ended < self.headers

    @property
    def is_over(self) -> bool:
        return self._lines_left <= 0

    def read_frames(self, lines: str) -> None:
        self._add(_alike_frames_in(lines))

    def read(self, message: str, quote_of: Callable[[Who], Quote]) -> list[Error]:
        """The error of each raiser, when its line has come."""
        if not self.awaits_an_error:
            self._continue_message(self._without_lead(message))
        elif ("File " in message or "│" in message) and (frames := self._frames_of_line(message)):
            self._add(frames[:1])
        elif (text := self._error_text(message)).startswith(" "):
            pass  # Source, or its underline.
        elif task := _OF_A_RAY_TASK.match(text):
            self.raisers = (Who(pid=int(task[1])),)
            self.standing = Standing.FATAL if self._starts_at_top else self.standing
        elif (_ANY_TYPE if self.lead == " " and self.standing == Standing.FATAL else _PLAIN_TYPE).match(text):
            self._ended += 1
            by_frames = Standing.LIKELY if self._starts_at_top else Standing.PRINTED
            standing = by_frames if self.standing is None else self.standing
            at, stack = quote_of(self.writer), tuple(self._frames)
            self.errors = [Error(at, who, text, standing, stack, self.origin) for who in self.raisers]
            if standing == Standing.SURVIVED and not self.awaits_an_error:
                self._lines_left = 0
            if self.supersedes:
                self.supersedes.standing = Standing.SURVIVED
            return self.errors
        return []

    def _frames_of_line(self, message: str) -> Stack:
        """An exception's message may quote a frame."""
        is_an_error = not message.lstrip().startswith("File ") and _PLAIN_TYPE.match(self._without_lead(message))
        return () if is_an_error else _frames_in(message)

    def _add(self, frames: Stack) -> None:
        """A traceback begins where its exception was caught."""
        if frames and not self._frames:
            is_process = frames[0].function == "_bootstrap" and frames[0].file.endswith("process.py")
            self._starts_at_top = is_process or frames[0].function in ("<module>", "_run_module_as_main")
        self._frames += frames
        del self._frames[:-_MOST_FRAMES]

    def _error_text(self, message: str) -> str:
        """Python writes a type, its colon and each caret of an underline apart, so those of two ranks mix."""
        text = self._without_lead(message)[:_MOST_TEXT]
        return _TYPE_TWICE.sub(r"\1", text.replace("^", "").strip()) if self.headers > 1 else text

    def _without_lead(self, message: str) -> str:
        """Its times and line numbers differ from line to line."""
        if message.startswith(self.lead):
            return message[len(self.lead) :]
        repeated = _any_numbers_in(_NUMBER.sub("0", self.lead)).match(message)
        return message[repeated.end() :] if repeated else message

    def _continue_message(self, text: str) -> None:
        """With no prefix, the next line may be anybody's. Only a message that is seen to go on takes it."""
        self._lines_left -= 1
        for error in self.errors:
            goes_on = error.text.rstrip().endswith(":") or text.startswith(_GOES_ON)
            if goes_on or self.lead == " ":
                error.text = f"{error.text}\n{text}"[:_MOST_TEXT]


@dataclass
class StackDump:
    """A stack with its innermost frame first: faulthandler's, or that of a collective which has failed."""

    event: Stood
    is_over: bool = False

    def read(self, message: str) -> None:
        if frames := _frames_in(message):
            frame = frames[0]
        elif found := _TORCH_FRAME.search(message):
            frame = Frame(found[1], found[2], int(found[3]))
        else:
            self.is_over = True
            return
        self.event.stack = (frame, *self.event.stack)
        self.is_over = len(self.event.stack) >= _MOST_FRAMES
