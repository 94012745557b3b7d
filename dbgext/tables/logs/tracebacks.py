"""Python's tracebacks, which take many lines, and which the lines of other ranks interrupt."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from dbgext.protocol.places import Frame
from dbgext.tables.logs.events import Error, Quote, Standing, Stood, Who
from dbgext.tables.logs.prefixes import author

HEADER = "Traceback (most recent call last)"
_MOST_FRAMES = 200  # The innermost are kept.
_MOST_TEXT = 1000
_MORE_LINES = 3  # Of an exception's message.
_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9}),? in ([^\s^]{1,200})')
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
_WARNS = re.compile(r"(?i:warn)|\b(?:INFO|DEBUG)\b|(?:^|\[)[WIV]\d{4} ")
_CERTAIN = (Standing.SURVIVED, Standing.FATAL)
_DIGITS = str.maketrans("", "", "0123456789")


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
            return cls(writer, (previous.who,), lead.removesuffix("Original "), standing, previous.origin or previous)
        if foreword.raisers:
            return cls(writer, foreword.raisers, lead.partition("traceback : ")[0], Standing.FATAL)
        standing = Standing.SURVIVED if _WARNS.search(lead) else foreword.standing
        if lead == " " and speaker.rank is not None:
            standing = Standing.FATAL  # Only torch's hook for uncaught exceptions writes the tag and a space.
        return cls(writer, (writer,), lead, standing)

    @property
    def awaits_an_error(self) -> bool:
        return self._ended < self.headers

    @property
    def is_over(self) -> bool:
        return self._lines_left <= 0

    def read(self, message: str, quote_of: Callable[[Who], Quote]) -> list[Error]:
        """The error of each raiser, when its line has come."""
        if not self.awaits_an_error:
            self._continue_message(self._without_lead(message))
        elif found := _FRAME.search(message) or ("│" in message and _RICH_FRAME.search(message)):
            self._add(Frame(found[3], found[1], int(found[2])))
        elif task := _OF_A_RAY_TASK.match(text := self._error_text(message)):
            self.raisers = (Who(pid=int(task[1])),)
            self.standing = Standing.FATAL if self._starts_at_top else self.standing
        elif (_ANY_TYPE if self.lead == " " and self.standing == Standing.FATAL else _PLAIN_TYPE).match(text):
            self._ended += 1
            by_frames = Standing.LIKELY if self._starts_at_top else Standing.PRINTED
            standing = by_frames if self.standing is None else self.standing
            at, stack = quote_of(self.writer), tuple(self._frames)
            self.errors = [Error(at, who, text, standing, stack, self.origin) for who in self.raisers]
            return self.errors
        return []

    def _add(self, frame: Frame) -> None:
        """A traceback begins where its exception was caught."""
        if not self._frames:
            is_process = frame.function == "_bootstrap" and frame.file.endswith("process.py")
            self._starts_at_top = is_process or frame.function in ("<module>", "_run_module_as_main")
        self._frames.append(frame)
        del self._frames[:-_MOST_FRAMES]

    def _error_text(self, message: str) -> str:
        """Python writes a type, its colon and each caret of an underline apart, so those of two ranks mix."""
        text = self._without_lead(message)[:_MOST_TEXT]
        return _TYPE_TWICE.sub(r"\1", text.replace("^", "").strip()) if self.headers > 1 else text

    def _without_lead(self, message: str) -> str:
        start, rest = message[: len(self.lead)], message[len(self.lead) :]
        is_repeated = start == self.lead or start.translate(_DIGITS) == self.lead.translate(_DIGITS)
        return rest if is_repeated else message

    def _continue_message(self, text: str) -> None:
        """With no prefix, the next line may be anybody's. Only a message that is seen to go on takes it."""
        self._lines_left -= 1
        for error in self.errors:
            goes_on = error.text.rstrip().endswith(":") or text.startswith(("nccl", " ", "CUDA ", "For debugging"))
            if goes_on or self.lead == " ":
                error.text = f"{error.text}\n{text}"[:_MOST_TEXT]


@dataclass
class StackDump:
    """A stack with its innermost frame first: faulthandler's, or that of a collective which has failed."""

    event: Stood
    is_over: bool = False

    def read(self, message: str) -> None:
        if found := _FRAME.search(message):
            frame = Frame(found[3], found[1], int(found[2]))
        elif found := _TORCH_FRAME.match(message):
            frame = Frame(found[1], found[2], int(found[3]))
        else:
            self.is_over = True
            return
        self.event.stack = (frame, *self.event.stack)
        self.is_over = len(self.event.stack) >= _MOST_FRAMES
