"""A log may begin anywhere, as after `tail`. Its first lines show whether the job's end had begun before them."""

import re

from dbgext.tables.logs.events import Who
from dbgext.tables.logs.prefixes import messages_in

_OF_AN_END = re.compile(
    r"frame #\d|#\d+ \S+ from |Exception raised from |closing signal|failed \(exitcode: "
    r"|ProcessGroupNCCL\.cpp:\d+\] (?:\[PG [^\]]{0,200}\] (?!Watchdog caught)|Stack trace)"
)
_OF_A_TRACEBACK = re.compile(r'   File "|     +\S| [\w.]{0,200}(?:Error|Exception): ')


def open_tracebacks(text: str) -> list[Who]:
    """The ranks that are amid one that torch has tagged. Of any other, nothing would show whose it is."""
    first_messages: dict[Who, str] = {}
    for number, line in enumerate(text.lstrip("\r\n").split("\n")):
        tagged = [(speaker, message) for speaker, message in messages_in(line, "") if speaker.rank is not None]
        if not tagged and number:  # The very first may be half of a line.
            break
        for speaker, message in tagged:
            first_messages.setdefault(speaker, message)
    return [speaker for speaker, message in first_messages.items() if _OF_A_TRACEBACK.match(message)]


def is_within_an_end(text: str) -> bool:
    """A timeout or a traceback's header does not count: with those an end begins."""
    return bool(_OF_AN_END.search(text.lstrip().partition("\n")[0]))
