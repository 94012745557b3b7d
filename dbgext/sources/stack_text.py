"""Stacks from the text that torch's debug server returns: faulthandler's, and py-spy's."""

import re

from dbgext.protocol.messages.stacks import ThreadStack

MAX_THREADS = 4096
MAX_FRAMES = 1000  # The innermost are kept.
_MAX_LINE = 4000
_THREAD = re.compile(r"(?:Current thread|Thread) 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')
_SPY_THREAD = re.compile(r'Thread (\w+) ?(?:\(([^)]*)\))?(?:: "(.*)")?')
_SPY_FRAME = re.compile(r"(.*) \(([^()]*?)(?::(\d{1,9}))?\)")


def _thread(name: str, ident: int, holds_gil: bool = False) -> ThreadStack:
    return {"name": name, "id": ident, "main": False, "holds_gil": holds_gil, "frames": []}


def _add_frame(thread: ThreadStack, function: str, file: str, line: int) -> None:
    if len(thread["frames"]) < MAX_FRAMES:
        thread["frames"].insert(0, {"function": function, "file": file, "line": line})


def from_faulthandler(text: str) -> list[ThreadStack]:
    threads: list[ThreadStack] = []
    for line in text.splitlines():
        if match := _THREAD.match(line):
            del threads[MAX_THREADS - 1 :]  # The last is the main thread.
            threads.append(_thread(f"thread-{len(threads)}", int(match[1][-15:], 16)))
        elif threads and (match := _FRAME.fullmatch(line[:_MAX_LINE])):
            number = int(match[2][:9]) if match[2].isdecimal() else 0
            _add_frame(threads[-1], match[3], match[1], number)
    if threads:  # It has no names, and lists the oldest thread last.
        threads[-1] |= {"name": "MainThread", "main": True}
    return [thread for thread in reversed(threads) if thread["frames"]]


def from_py_spy(text: str) -> list[ThreadStack]:
    threads: list[ThreadStack] = []
    for line in text.splitlines():
        if match := _SPY_THREAD.match(line[:_MAX_LINE]):
            del threads[MAX_THREADS - 1 :]
            threads.append(_thread(match[3] or f"thread-{len(threads)}", 0, "gil" in (match[2] or "")))
            threads[-1]["main"] = match[3] == "MainThread"
        elif threads and line.startswith("    ") and (match := _SPY_FRAME.fullmatch(line.strip()[-_MAX_LINE:])):
            name = match[1].rpartition(".")[2] if match[2].endswith(".py") else match[1]
            _add_frame(threads[-1], name, match[2], int(match[3] or 0))
    return [thread for thread in threads if thread["frames"]]
