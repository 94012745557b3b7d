"""Stacks from outside, through py-spy, for what the agent cannot give."""

import json
import math
import os
import select
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypedDict

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.stacks import StackFrame, ThreadStack
from dbgext.protocol.text import one_line

_AGENT_THREADS = os.path.join("dbgext", "agent", "threads.py")


class _SpiedVariable(TypedDict):
    name: str
    repr: str | None


class _SpiedFrame(TypedDict):
    name: str
    filename: str
    line: int
    locals: list[_SpiedVariable] | None


class _SpiedThread(TypedDict):
    """As py-spy writes it."""

    thread_id: int
    thread_name: str | None
    os_thread_id: int | None
    owns_gil: bool
    frames: list[_SpiedFrame]


def as_stack_frame(function: str, file: str, line: int) -> StackFrame:
    """py-spy qualifies the names of methods, and the agent does not."""
    name = function.rpartition(".")[2] if file.endswith((".py", ">")) else function
    return {"function": name, "file": file, "line": line}


def is_agent_thread(frames: Iterable[StackFrame]) -> bool:
    """They have no names, but all begin in one function. The job's threads may call the others of its file."""
    return any(frame["function"] == "_run" and frame["file"].endswith(_AGENT_THREADS) for frame in frames)


class PySpy:
    def __init__(self, preferred_path: str) -> None:
        self._preferred_path = preferred_path
        self._running: set[subprocess.Popen[bytes]] = set()

    def threads(self, pid: int, timeout: float, native: bool = False, with_locals: bool = False) -> list[ThreadStack]:
        """The threads of a process, in the agent's format. Only native stacks pause it, for some milliseconds."""
        options = ["--native" if native else "--nonblocking", *["--locals"] * with_locals]
        text = self.run(["dump", "--json", "--full-filenames", "--pid", str(pid), *options], timeout)
        dump: list[_SpiedThread] = json.loads(text)
        threads = [_describe(thread, pid) for thread in dump]
        described = [thread for thread in threads if not is_agent_thread(thread["frames"])]
        if described and not any(thread["main"] for thread in described):
            described[-1]["main"] = True  # py-spy lists the oldest thread last.
        return sorted(described, key=lambda thread: not thread["main"])

    def record(self, options: list[str], seconds: float, timeout: float, stop: threading.Event) -> None:
        """py-spy's own --duration takes whole seconds and counts samples, so it overruns when it falls behind."""
        spare = (timeout - seconds) / 3

        def end_in_time(child: "subprocess.Popen[bytes]") -> None:
            assert child.stdout
            select.select([child.stdout], [], [], spare)  # It prints a line as it begins.
            # The first native sample reads torch's symbols, which can take seconds.
            deadline = time.monotonic() + seconds + spare * ("--native" in options)
            while child.poll() is None and time.monotonic() < deadline and not stop.wait(0.02):
                pass
            child.send_signal(signal.SIGINT)  # It writes what it has.

        self.run(["record", "--duration", str(math.ceil(seconds)), *options], spare, end_in_time)

    def run(
        self, arguments: list[str], timeout: float, steer: "Callable[[subprocess.Popen[bytes]], None] | None" = None
    ) -> bytes:
        program = self._preferred_path if os.access(self._preferred_path, os.X_OK) else shutil.which("py-spy")
        if not program:
            raise DbgextError("py-spy is not installed on its host. Run `pip install py-spy` in the job's environment")
        pipe = subprocess.PIPE
        with subprocess.Popen([program, *arguments], stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe) as child:
            self._running.add(child)
            try:
                if steer:
                    steer(child)
                output, errors = child.communicate(timeout=max(timeout, 0.1))
            except subprocess.TimeoutExpired:
                child.kill()
                raise DbgextError(f"py-spy did not finish in {timeout:.3g} s. Try a longer --timeout") from None
            finally:
                self._running.discard(child)
        if child.returncode == 0:
            return output
        message = errors.decode(errors="replace").partition("Stack backtrace")[0]
        if "permission" in message.lower() or "not permitted" in message.lower():
            raise DbgextError(
                "py-spy may not use ptrace on it. Give the container SYS_PTRACE, or set kernel.yama.ptrace_scope to 1"
            )
        raise DbgextError(f"py-spy failed: {one_line(message)}")

    def end_all(self) -> None:
        for child in list(self._running):
            child.kill()


def _describe(thread: _SpiedThread, pid: int) -> ThreadStack:
    frames: list[StackFrame] = []
    for frame in reversed(thread["frames"]):
        frames.append(as_stack_frame(frame["name"], frame["filename"], frame["line"]))
        if frame["locals"]:
            shown = (each for each in frame["locals"] if not each["name"].startswith("__"))
            frames[-1]["locals"] = {each["name"]: each["repr"] or "?" for each in shown}
    return {
        "name": thread["thread_name"] or f"native-{thread['thread_id']:x}",
        "id": thread["thread_id"],
        "tid": thread["os_thread_id"] or (pid if thread["thread_name"] == "MainThread" else None),
        "main": thread["os_thread_id"] == pid or thread["thread_name"] == "MainThread",
        "holds_gil": thread["owns_gil"],
        "frames": frames,
    }
