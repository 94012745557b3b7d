"""A console on stdin and stdout: with history and completion at a terminal, and line by line from a pipe."""

import codeop
import contextlib
import io
import os
import select
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator

from dbgext.gathering.console import Console
from dbgext.gathering.console_lines import QUITS
from dbgext.protocol.consoles import Mode

LAST_STOP_WAIT_S = 5.0  # For a stop that only the end of the input follows.
_BLOCK_STARTS = ("if ", "for ", "while ", "with ", "def ", "class ", "try:", "@")


def interact(console: Console) -> None:
    with console:
        if sys.stdin.isatty() and sys.stdout.isatty():
            _at_terminal(console)
        else:
            _from_pipe(console)
    print(console.read(), end="", flush=True)


def _is_unfinished(text: str) -> bool:
    if not text.startswith(_BLOCK_STARTS) and sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
        return False
    with contextlib.suppress(SyntaxError, ValueError, OverflowError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # A block on one line is whole: nobody expects to need an empty line after `if x: y`.
        return codeop.compile_command(text if "\n" in text else text + "\n", symbol="single") is None
    return False


def _wait_for_prompt(console: Console, gives_up: Callable[[], bool] = lambda: False) -> bool:
    """Print output as it comes. Ctrl-C ends the command, or breaks into the rank. False if there is no prompt."""
    while True:
        try:
            is_over = console.wait(0.05)
            print(console.read(), end="", flush=True)
            if is_over or gives_up():
                return is_over and console.mode != Mode.CLOSED
        except KeyboardInterrupt:
            console.interrupt()


def _at_terminal(console: Console) -> None:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import CompleteEvent, Completer, Completion
    from prompt_toolkit.document import Document
    from prompt_toolkit.patch_stdout import patch_stdout

    class RemoteCompleter(Completer):
        def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
            start, matches = console.complete(document.text_before_cursor)
            return [Completion(match, start - len(document.text_before_cursor)) for match in matches]

    session: PromptSession[str] = PromptSession(completer=RemoteCompleter(), complete_while_typing=False)
    while _wait_for_prompt(console):
        try:
            # A blocked call may return, or the rank may die, while the user thinks.
            console.on_change = lambda: print(console.read(), end="")
            with patch_stdout():
                session.bottom_toolbar = (lambda: console.warning) if console.warning else None
                text = session.prompt(console.prompt, refresh_interval=1, in_thread=True)
                while _is_unfinished(text):
                    text += "\n" + session.prompt("...   ", in_thread=True).rstrip()
        except KeyboardInterrupt:
            if console.has_running_ranks:  # The prompt of a group does not wait for all.
                console.interrupt()
            continue
        except EOFError:
            return
        finally:
            console.on_change = lambda: None
        if console.mode != Mode.CLOSED:
            console.send(text)


def _from_pipe(console: Console) -> None:
    lines = _Lines()
    warned = False
    while _wait_for_prompt(console, _patience(console, lines)):
        if console.warning and not warned:
            print(console.warning)
            warned = True
        print(console.prompt, end="", flush=True)
        block = list(_read_block(lines, console))
        print("\n...   ".join(block), flush=True)
        if not block or console.mode == Mode.CLOSED:
            return
        console.send("\n".join(block))


def _patience(console: Console, lines: "_Lines") -> Callable[[], bool]:
    """Input waits for the next stop. But leaving must not wait for one that may never come."""
    began = time.monotonic()

    def gives_up() -> bool:
        if console.mode != Mode.RUNNING or console.is_walking or not lines.has_next(0):
            return False
        is_leaving = (upcoming := lines.peek()) is None or upcoming.strip() in QUITS
        return is_leaving and (not console.expects_stop or time.monotonic() - began > LAST_STOP_WAIT_S)

    return gives_up


def _read_block(lines: "_Lines", console: Console) -> Iterator[str]:
    text = ""
    while True:
        while not lines.has_next(0.1) and console.mode != Mode.CLOSED:
            print(console.read(), end="", flush=True)
        if console.mode == Mode.CLOSED or (line := lines.peek()) is None:
            return
        is_dedented = line[:1].strip() and not line.startswith(("else", "elif", "except", "finally", ")", "]", "}"))
        if "\n" in text and text.startswith(_BLOCK_STARTS) and is_dedented and not _is_unfinished(text + "\n"):
            return  # A script need not end its block with an empty line.
        yield lines.take()
        text = f"{text}\n{line}" if text else line
        if not _is_unfinished(text):
            return


class _Lines:
    """stdin, with a look at the next line that does not block."""

    def __init__(self) -> None:
        self._buffer, self._has_ended = b"", False

    def has_next(self, wait: float) -> bool:
        """Whether a line, or the end, is there."""
        if b"\n" not in self._buffer and not self._has_ended:
            try:
                descriptor = sys.stdin.fileno()
                if not select.select([descriptor], [], [], wait)[0]:
                    return False
                chunk = os.read(descriptor, 65536)
            except (io.UnsupportedOperation, OSError):  # Not a real file, or a pipe on Windows.
                chunk = sys.stdin.readline().encode()
            self._buffer, self._has_ended = self._buffer + chunk, not chunk
        return b"\n" in self._buffer or self._has_ended

    def peek(self) -> str | None:
        return self._buffer.partition(b"\n")[0].decode("utf-8-sig", "replace").rstrip("\r") if self._buffer else None

    def take(self) -> str:
        line, self._buffer = self.peek() or "", self._buffer.partition(b"\n")[2]
        return line


def run_script(console: Console, commands: Iterable[str]) -> list[tuple[str, str]]:
    """Each command and its output, after what the console says on opening."""
    console.wait()
    exchanges = [("", console.read() + (console.warning and console.warning + "\n"))]
    for command in commands:
        if console.mode != Mode.CLOSED:
            console.send(command)
            while not console.wait(0.05) and (console.mode != Mode.RUNNING or console.expects_stop):
                pass
            exchanges.append((command, console.read()))
    return exchanges
