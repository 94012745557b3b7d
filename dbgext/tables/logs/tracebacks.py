"""Python's tracebacks, which take many lines, and which the lines of other ranks interrupt."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from dbgext.protocol.places import Frame, Stack
from dbgext.tables.logs.events import Error, Quote, Standing, Stood, Who
from dbgext.tables.logs.prefixes import author

HEADER = "Traceback (most recent call last)"
_MOST_FRAMES = 200  # The innermost are kept.
_MOST_TEXT = 1500
_MORE_LINES = 3  # Of an exception's message.
_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9}),? in (\S{1,200})')
_RICH_FRAME = re.compile(r"│ (\S{1,500}):(\d{1,9}) in (\S{1,200})")
_TORCH_FRAME = re.compile(r"#\d{1,4} (\S{1,200}) from (\S{1,500}):(\d{1,9})")
_ANY_TYPE = re.compile(r"[A-Za-z_][\w.<>]{0,200}(?:\(\w{1,80}\))?(?::|$)")
# Among lines with no prefix, a type must look like one: `Epoch: 3` is not.
_PLAIN_TYPE = re.compile(
    r"(?:[\w.<>]{0,200}(?:Error|Exception|Interrupt|Exit|Iteration|Warning|Timeout)\w{0,40}(?:\(\w{1,80}\))?"
    r"|(?:[a-z_][\w<>]{0,40}\.){1,9}(?:[A-Z]\w{1,80}|\w{0,9}error|timeout))(?::|$)"
)
_WARNS = re.compile(r"(?i:warn)|\b(?:INFO|DEBUG)\b|(?:^|\[)[WIV]\d{4} ")
_TOP_FUNCTIONS = ("<module>", "_run_module_as_main")
_CERTAIN = (Standing.SURVIVED, Standing.FATAL)
_DIGITS = str.maketrans("", "", "0123456789")

QuoteOf = Callable[[Who], Quote]


@dataclass
class Foreword:
    """What the lines before a traceback have said of it."""

    standing: Standing | None = None
    who: Who | None = None
    is_chained: bool = False


@dataclass
class Traceback:
    """Ranks with no prefix share one, so it ends after as many exceptions as it had headers."""

    who: Who
    lead: str  # What stood before the header. A logger repeats it before each line.
    standing: Standing | None
    origin: Error | None
    awaited: int = 1
    frames: list[Frame] = field(default_factory=list)
    starts_at_top: bool = False
    error: Error | None = None
    lines_left: int = _MORE_LINES

    @classmethod
    def begin(cls, speaker: Who, message: str, foreword: Foreword, previous: Error | None) -> "Traceback":
        lead = message[: message.index(HEADER)]
        is_nested = lead.endswith("Original ")  # A DataLoader worker's, inside the message of the rank's own.
        if previous and (foreword.is_chained or is_nested):
            standing = previous.standing if is_nested or previous.standing in _CERTAIN else None
            return cls(previous.who, lead.removesuffix("Original "), standing, previous.origin or previous)
        who, standing = foreword.who or author(speaker, message), foreword.standing
        if _WARNS.search(lead):
            standing = Standing.SURVIVED
        elif lead == " " and speaker.rank is not None:
            standing = Standing.FATAL  # Only torch's hook for uncaught exceptions writes the tag and a space.
        elif lead.endswith("traceback : "):
            lead = lead.partition("traceback")[0]
        return cls(who, lead, standing, None)

    @property
    def is_over(self) -> bool:
        return not self.awaited and self.lines_left <= 0

    def read(self, message: str, quote_of: QuoteOf, alike: Callable[[Stack], Stack]) -> Error | None:
        """The error, when its line has come."""
        if not self.awaited:
            self._continue_message(self._without_lead(message))
        elif found := _FRAME.search(message) or _RICH_FRAME.search(message):
            self.starts_at_top |= not self.frames and found[3] in _TOP_FUNCTIONS
            self.frames.append(Frame(found[3], found[1], int(found[2])))
            del self.frames[:-_MOST_FRAMES]
        elif self._names_a_type(text := self._without_lead(message)):
            self.awaited -= 1
            standing = self.standing
            if standing is None:
                standing = Standing.LIKELY if self.starts_at_top else Standing.PRINTED
            stack = alike(tuple(self.frames))
            self.error = Error(quote_of(self.who), self.who, text[:_MOST_TEXT], standing, stack, self.origin)
            return self.error
        return None

    def _names_a_type(self, text: str) -> bool:
        is_alone = self.who.rank is not None and self.lead == " "
        return bool((_ANY_TYPE if is_alone else _PLAIN_TYPE).match(text))

    def _without_lead(self, message: str) -> str:
        start, rest = message[: len(self.lead)], message[len(self.lead) :]
        is_repeated = start == self.lead or start.translate(_DIGITS) == self.lead.translate(_DIGITS)
        return rest if is_repeated else message

    def _continue_message(self, text: str) -> None:
        """With no prefix, the next line may be anybody's. Only a message that is seen to go on takes it."""
        self.lines_left -= 1
        if not self.error:
            return
        goes_on = self.error.text.rstrip().endswith(":") or text.startswith("nccl")
        if goes_on or self.who.rank is not None:
            self.error.text = f"{self.error.text}\n{text}"[:_MOST_TEXT]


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
